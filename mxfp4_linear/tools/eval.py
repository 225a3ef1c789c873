"""How far a quantized model's predictions are from its source's."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import assembly
from mxfp4_linear.integrations.transformers.assembly import Choices, Filler
from mxfp4_linear.integrations.transformers.fitting import Treatment
from mxfp4_linear.integrations.transformers.mapping import map_checkpoint
from mxfp4_linear.integrations.transformers.records import Text, describe
from mxfp4_linear.integrations.transformers.streaming import StreamedModel
from mxfp4_linear.integrations.transformers.text import Passage, read_passages, window_length
from weight_tools import provenance
from weight_tools.checkpoint.files import Location, OnHub
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.progress import Progress, silent

_BATCH_TOKENS = 8192  # each batch reads the weights again
_OBSERVED_TOKENS = 2048  # of a batch, for the error by layer
_LOGARITHMIC = ("perplexity", "reference_perplexity", "perplexity_ratio")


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
    scored_tokens: int  # of chats, only the assistant's count
    perplexity_ratio: float | None  # the model's over the reference's
    perplexity_ratio_se: float | None  # paired, so what makes a window hard cancels
    model: str
    model_revision: str | None  # the commit, of a model from the Hub
    reference: str | None
    reference_revision: str | None
    data: str
    data_sha256: str  # of the tokens
    version: str  # of this package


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
    revision: str | None = None,
    reference_revision: str | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Score `model`, through our layers and a block at a time, on the first windows of `text`.

    That is a text or JSONL file, or a list of texts or chats. A chat's answers are what is scored.
    A `model` that is not MXFP4 is quantized as an MI355X would, and is its own default `reference`.
    """
    target = usable_device(device)
    checkpoint = Checkpoint.open(OnHub.of(model, revision=revision))
    size = window_length(checkpoint, windows, window_size)
    passages = read_passages(text, checkpoint, windows, size)
    source = None
    if reference is None and reference_revision is not None:
        raise ValueError("a reference's revision needs a reference: name it too")
    if reference is not None:
        source = Checkpoint.open(OnHub.of(reference, revision=reference_revision))
    elif not checkpoint.scheme.has_mxfp4:
        source, reference = checkpoint, model
    if source and source.setting("vocab_size") != checkpoint.setting("vocab_size"):
        raise ValueError("the model and the reference have different vocabularies: name its source")
    models = _streamed(checkpoint, source, Choices(activations, rule, transform), target, progress)
    comparison = _Comparison(models, progress)
    comparison.run(passages)
    counts = torch.tensor([passage.scored.sum() for passage in passages], dtype=torch.float64)
    figures: dict[str, Any] = {}
    for key in *_LOGARITHMIC, "kl", "top1_agreement":
        values = [score[key] for score in comparison.scores if key in score]
        figures[key], figures[f"{key}_se"] = _summary(values, counts, key in _LOGARITHMIC)
    return Evaluation(
        **figures,
        error_by_layer=[torch.cat(each).nanmean().item() for each in comparison.errors.values()],
        windows=len(passages),
        window_size=size,
        scored_tokens=int(counts.sum()),
        activations=sorted(models[0].activations),
        model=os.fspath(model),
        model_revision=provenance.origin(checkpoint.files.folder).revision,
        reference=None if reference is None else os.fspath(reference),
        reference_revision=provenance.origin(source.files.folder).revision if source else None,
        data=describe(text),
        data_sha256=provenance.digest([passage.tokens.tolist() for passage in passages]),
        version=provenance.version(),
    )


def _streamed(
    checkpoint: Checkpoint,
    source: Checkpoint | None,
    choices: Choices,
    device: torch.device,
    progress: Progress,
) -> list[StreamedModel]:
    """The quantized model, and its reference if it has one."""
    # On a GPU, only 16-bit inputs take the kernels that serve.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    layout = map_checkpoint(checkpoint)
    treatment = assembly.fitted_treatment(layout, choices, True, device, progress)
    filler = Filler(assembly.choose_layers(layout), treatment, choices.rule)
    model = StreamedModel(layout, filler, dtype, device)
    if source is None:
        return [model]
    dense = Filler((), Treatment("bf16", False, "none"), choices.rule)
    if source is checkpoint and (sharing := model.with_blocks_from(dense)) is not None:
        return [model, sharing]
    return [model, StreamedModel(map_checkpoint(source), dense, dtype, device)]


class _Comparison:
    """Of a model, and its reference if `models` has one."""

    def __init__(self, models: Sequence[StreamedModel], progress: Progress) -> None:
        self._models, self._progress = models, progress
        self.scores: list[dict[str, float]] = []  # for each passage
        self.errors: dict[int, list[Tensor]] = {}  # for each block

    def run(self, passages: Sequence[Passage]) -> None:
        count = max(_BATCH_TOKENS // max(len(passage.tokens) for passage in passages), 1)
        batches = [passages[start : start + count] for start in range(0, len(passages), count)]
        self._done, self._total = 0, len(batches) * sum(map(len, self._models))
        for batch in batches:
            # The first model's hidden states wait on disk, or memory would grow with depth.
            with tempfile.TemporaryDirectory() as folder:
                logits = list(self._predict(batch, Path(folder)))
            for window, passage in enumerate(batch):
                self.scores.append(_score(passage, [of(window) for of in logits]))

    def _predict(self, batch: Sequence[Passage], folder: Path) -> Iterator[Callable[[int], Tensor]]:
        # Padding at the end changes nothing before it.
        tokens = nn.utils.rnn.pad_sequence([passage.tokens for passage in batch], batch_first=True)
        lengths = torch.tensor([len(passage.tokens) for passage in batch])
        real = (torch.arange(tokens.shape[1]) < lengths[:, None]).flatten().nonzero()[:, 0]
        observed = real[torch.linspace(0, len(real) - 1, min(len(real), _OBSERVED_TOKENS)).long()]
        can_compare = len(self._models) == 2 and len(self._models[0]) == len(self._models[1])

        def observe(index: int, hidden: Tensor) -> None:
            if can_compare and hidden.shape[:2] == tokens.shape:
                rows = hidden.reshape(tokens.numel(), -1)[observed.to(hidden.device)].cpu()
                self._compare(index, rows, folder / str(index))
            self._done += 1
            self._progress("Evaluating", self._done, self._total)

        return (model.run(tokens, observe) for model in self._models)

    def _compare(self, index: int, rows: Tensor, path: Path) -> None:
        if not path.exists():
            save_file({"rows": rows}, path)
        elif (got := load_file(path)["rows"]).shape == rows.shape:
            errors = (got.float() - rows).norm(dim=1) / rows.float().norm(dim=1)
            self.errors.setdefault(index, []).append(errors)


def _score(passage: Passage, logits: Sequence[Tensor]) -> dict[str, float]:
    scored = passage.scored.to(logits[0].device)
    following = passage.tokens[1:].to(scored.device)[scored]
    got, *wanted = (each[: len(scored)][scored].float().log_softmax(-1) for each in logits)
    score = {"perplexity": nn.functional.nll_loss(got, following).item()}
    for want in wanted:
        score["reference_perplexity"] = nn.functional.nll_loss(want, following).item()
        score["perplexity_ratio"] = score["perplexity"] - score["reference_perplexity"]
        score["top1_agreement"] = (got.argmax(-1) == want.argmax(-1)).float().mean().item()
        score["kl"] = got.neg_().add_(want).mul_(want.exp_()).sum(-1).mean().item()
    return score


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
