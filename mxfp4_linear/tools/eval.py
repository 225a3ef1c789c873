"""How far a quantized model's predictions are from its source's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers.fitting import Treatment
from mxfp4_linear.integrations.transformers.loading import Loader
from mxfp4_linear.integrations.transformers.mapping import map_checkpoint
from mxfp4_linear.integrations.transformers.records import Text
from mxfp4_linear.integrations.transformers.text import Passage, read_passages, window_length
from mxfp4_linear.linear import MXFP4Linear
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.progress import Progress, silent


@dataclass(frozen=True)
class Evaluation:
    """Each `_se` is a standard error over windows, None for a single window.

    Without a reference, all that compares is None.
    """

    perplexity: float
    perplexity_se: float | None
    reference_perplexity: float | None
    reference_perplexity_se: float | None
    kl: float | None  # mean KL(reference || model) in nats
    kl_se: float | None
    top1_agreement: float | None
    top1_agreement_se: float | None
    error_by_layer: list[float]  # relative, of the hidden state after each decoder layer
    windows: int
    window_size: int
    activations: list[str]
    scored_tokens: int = 0  # of chats, only the assistant's count


def evaluate(
    model: Location,
    text: Text,
    *,
    reference: Location | None = None,
    activations: str = "auto",
    rule: str = "even",
    transform: str = "auto",
    windows: int = 16,
    window_size: int | None = None,
    device: torch.device | str = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Score `model`, through `MXFP4Linear`, on the first windows of `text`.

    That is a text or JSONL file, or a list of texts or chats. A chat's answers are what is scored.
    A `model` that is not MXFP4 is quantized as an MI355X would, and is its own default `reference`.
    """
    target = usable_device(device)
    checkpoint = Checkpoint.open(model)
    size = window_length(checkpoint, windows, window_size)
    passages = read_passages(text, checkpoint, windows, size)
    counts = torch.tensor([passage.scored.sum() for passage in passages], dtype=torch.float64)
    source = None if reference is None else Checkpoint.open(reference)
    if not checkpoint.scheme.has_mxfp4:
        source = source or checkpoint
    if source and source.setting("vocab_size") != checkpoint.setting("vocab_size"):
        raise ValueError("the model and the reference have different vocabularies: name its source")
    # On a GPU, only 16-bit inputs take the kernels that serve.
    dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    layout = map_checkpoint(checkpoint)
    treatment = Treatment.choose(layout, activations, transform, scaled_cores=True)
    quantized: Any = Loader(layout, target, dtype, progress).quantized(treatment, rule)
    if not quantized.can_generate() or quantized.config.is_encoder_decoder:
        raise ValueError(f"{type(quantized).__name__} is not a causal language model")
    exact = Loader(map_checkpoint(source), target, dtype).unquantized() if source else None
    scores, errors = [], []
    for done, passage in enumerate(passages, 1):
        score, error = _score(quantized, exact, passage, target)
        scores.append(score)
        errors.append(error)
        progress("Evaluating", done, len(passages))
    figures: dict[str, Any] = {}
    for key in "perplexity", "reference_perplexity", "kl", "top1_agreement":
        values = [score[key] for score in scores if key in score]
        figures[key], figures[f"{key}_se"] = _summary(
            values, counts, is_log=key.endswith("perplexity")
        )
    return Evaluation(
        **figures,
        error_by_layer=torch.tensor(errors).mean(0).tolist(),
        windows=len(passages),
        window_size=size,
        scored_tokens=int(counts.sum()),
        activations=sorted(
            {m.activations for m in quantized.modules() if isinstance(m, MXFP4Linear)}
        ),
    )


@torch.no_grad()
def _score(
    model: nn.Module, reference: nn.Module | None, passage: Passage, device: torch.device
) -> tuple[dict[str, float], list[float]]:
    window, scored = passage.tokens.to(device), passage.scored.to(device)
    following = window[1:][scored]
    got, states = _predict(model, window, scored)
    score = {"perplexity": nn.functional.nll_loss(got, following).item()}
    if reference is None:
        return score, []
    want, exact_states = _predict(reference, window, scored)
    score["reference_perplexity"] = nn.functional.nll_loss(want, following).item()
    score["top1_agreement"] = (got.argmax(-1) == want.argmax(-1)).float().mean().item()
    score["kl"] = got.neg_().add_(want).mul_(want.exp_()).sum(-1).mean().item()
    if [state.shape for state in states] != [state.shape for state in exact_states]:
        return score, []
    return score, [
        ((state - exact).float().norm(dim=-1) / exact.float().norm(dim=-1)).nanmean().item()
        for state, exact in zip(states, exact_states, strict=True)
    ]


def _predict(model: nn.Module, window: Tensor, scored: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    output = model(input_ids=window[None], use_cache=False, output_hidden_states=True)
    return output.logits[0, :-1][scored].float().log_softmax(-1), output.hidden_states[1:]


def _summary(
    values: list[float], counts: Tensor, is_log: bool
) -> tuple[float | None, float | None]:
    """The mean over tokens and its standard error. A perplexity is averaged as its logarithm."""
    if not values:
        return None, None
    samples = torch.tensor(values, dtype=torch.float64)
    weights = counts / counts.sum()
    centre = weights @ samples
    mean = (centre.exp() if is_log else centre).item()
    if len(values) == 1:
        return mean, None
    error = (weights * (samples - centre)).norm().item() * (len(values) / (len(values) - 1)) ** 0.5
    return mean, error * (mean if is_log else 1)
