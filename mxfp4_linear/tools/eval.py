"""How far a quantized model's predictions are from its source's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers.loading import assemble, load_model
from mxfp4_linear.integrations.transformers.text import read_windows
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


def evaluate(
    model: Location,
    text: Location,
    *,
    reference: Location | None = None,
    activations: str = "auto",
    rule: str = "even",
    windows: int = 16,
    window_size: int | None = None,
    device: torch.device | str = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Score `model`, through `MXFP4Linear`, on the first windows of the file `text`.

    A `model` that is not MXFP4 is quantized as it loads, and is its own default `reference`.
    """
    target = usable_device(device)
    checkpoint = Checkpoint.open(model)
    tokens = read_windows(text, checkpoint, windows, window_size).to(target)
    source = None if reference is None else Checkpoint.open(reference)
    if not checkpoint.scheme.has_mxfp4:
        source = source or checkpoint
        activations = "mxfp4" if activations == "auto" else activations
    if source and source.setting("vocab_size") != checkpoint.setting("vocab_size"):
        raise ValueError("the model and the reference have different vocabularies: name its source")
    # On a GPU, only 16-bit inputs take the kernels that serve.
    dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    quantized: Any = load_model(
        model, target, activations, dtype=dtype, rule=rule, progress=progress
    )
    if not quantized.can_generate() or quantized.config.is_encoder_decoder:
        raise ValueError(f"{type(quantized).__name__} is not a causal language model")
    exact = assemble(source, {}, target, dtype) if source else None
    scores, errors = [], []
    for done, window in enumerate(tokens, 1):
        score, error = _score(quantized, exact, window)
        scores.append(score)
        errors.append(error)
        progress("Evaluating", done, len(tokens))
    figures: dict[str, Any] = {}
    for key in "perplexity", "reference_perplexity", "kl", "top1_agreement":
        values = [score[key] for score in scores if key in score]
        figures[key], figures[f"{key}_se"] = _summary(values, is_log=key.endswith("perplexity"))
    return Evaluation(
        **figures,
        error_by_layer=torch.tensor(errors).mean(0).tolist(),
        windows=tokens.shape[0],
        window_size=tokens.shape[1],
        activations=sorted(
            {m.activations for m in quantized.modules() if isinstance(m, MXFP4Linear)}
        ),
    )


@torch.no_grad()
def _score(
    model: nn.Module, reference: nn.Module | None, window: Tensor
) -> tuple[dict[str, float], list[float]]:
    got, states = _predict(model, window)
    score = {"perplexity": nn.functional.nll_loss(got, window[1:]).item()}
    if reference is None:
        return score, []
    want, exact_states = _predict(reference, window)
    score["reference_perplexity"] = nn.functional.nll_loss(want, window[1:]).item()
    score["top1_agreement"] = (got.argmax(-1) == want.argmax(-1)).float().mean().item()
    score["kl"] = got.neg_().add_(want).mul_(want.exp_()).sum(-1).mean().item()
    if [state.shape for state in states] != [state.shape for state in exact_states]:
        return score, []
    return score, [
        ((state - exact).float().norm(dim=-1) / exact.float().norm(dim=-1)).nanmean().item()
        for state, exact in zip(states, exact_states, strict=True)
    ]


def _predict(model: nn.Module, window: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    output = model(input_ids=window[None], use_cache=False, output_hidden_states=True)
    return output.logits[0, :-1].float().log_softmax(-1), output.hidden_states[1:]


def _summary(values: list[float], is_log: bool) -> tuple[float | None, float | None]:
    """The mean and its standard error. A perplexity is averaged as its logarithm."""
    if not values:
        return None, None
    samples = torch.tensor(values, dtype=torch.float64)
    mean = (samples.mean().exp() if is_log else samples.mean()).item()
    if len(values) == 1:
        return mean, None
    return mean, samples.std().item() / math.sqrt(len(values)) * (mean if is_log else 1)
