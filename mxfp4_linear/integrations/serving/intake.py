"""One rank's intake of a checkpoint: its map, the decisions, the fit and the way of each tensor."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from logging import Logger
from typing import Any, Protocol

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.decisions import Decisions, Keep, Recipe
from mxfp4_linear.integrations.serving.matching import Matcher
from mxfp4_linear.integrations.serving.options import Options
from mxfp4_linear.integrations.serving.server import Server
from mxfp4_linear.integrations.serving.source import served_map
from mxfp4_linear.integrations.serving.stream import Stream, Weights
from mxfp4_linear.integrations.serving.summary import Rank
from mxfp4_linear.integrations.transformers.fitting import Transforms, fit_checkpoint, stand_ins
from mxfp4_linear.ops import linear as linear_op
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model.entries import Entry

Taker = Callable[[str, Tensor], None]


class Group(Protocol):
    """The ranks that divide the same layers among them."""

    rank_in_group: int

    def broadcast_object(self, obj: Any) -> Any: ...


class Intake:
    def __init__(
        self,
        server: Server,
        checkpoint: Checkpoint,
        options: Options,
        device: torch.device,
        generates: bool,
        logger: Logger,
    ) -> None:
        self.device, self._logger = device, logger
        if options.table is not None:
            linear_op.use_table(options.table)
        if options.disable:
            linear_op.disable(*options.disable)
        with torch.device("cpu"):
            self.model = served_map(checkpoint, generates)
        if self.model.why_guessed:
            logger.info("%s tells layers by their names alone: %s", NAME, self.model.why_guessed)
        self.decisions = Decisions(self.model, options, backends.detect(device), server)
        self.matcher, self.stream = Matcher(self.model), Stream(self.model, device)
        self._takers: dict[str, Taker] = {}

    def fit(self, group: Callable[[], Group], is_dummy: bool) -> None:
        """Call this before the first layer is built. It fits transforms, if the model gets any."""
        self.decisions.fit(lambda: stand_ins(self.model) if is_dummy else self._fit(group()))
        if note := self.decisions.treatment.note:
            self._logger.warning("%s: %s", NAME, note)

    def _fit(self, group: Group) -> Transforms:
        """On one rank, so that all have the same matrices, whatever machines they are on."""
        started, outcome = time.monotonic(), None
        if group.rank_in_group == 0:
            try:
                outcome = fit_checkpoint(self.model, self.device), None
            except Exception as error:
                group.broadcast_object(({}, f"{type(error).__name__}: {error}"))
                raise
        transforms, failure = group.broadcast_object(outcome)
        if failure:
            raise ValueError(f"the first rank could not fit the transforms ({failure})")
        self._logger.info("%s: the transforms took %.1f s", NAME, time.monotonic() - started)
        return dict(transforms)

    def packed_parts(
        self, path: str, prefix: str, k: int, fused: Mapping[str, Sequence[str]], recipe: Recipe
    ) -> list[Entry]:
        """Of a built layer whose `recipe` went by its `prefix`, which not always is its `path`."""
        parts = self.matcher.linear(path, k, fused) or self.matcher.linear(prefix, k, fused)
        actual = self.decisions.linear(prefix, parts)
        if isinstance(actual, Keep) or vars(actual) != vars(recipe):
            raise ValueError(
                f"this model calls {path} {prefix}, and the checkpoint stores the two "
                "differently: convert it with one recipe for all layers"
            )
        return parts

    def divert(self, keys: Iterable[str], taker: Taker) -> None:
        """These tensors go to `taker`, and the model's loader never sees them."""
        self._takers |= dict.fromkeys(keys, taker)

    def deliver(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """The tensors for the model's own loader."""
        for key, tensor in self.stream(weights):
            if key in self._takers:
                self._takers[key](key, tensor)
            else:
                yield key, tensor

    def finish(self, rank: Rank, is_staged: bool) -> None:
        """Once all weights are in. `is_staged` says that a pipeline has other layers elsewhere."""
        rank.warm_up()
        self._logger.info("%s", rank.summary())
        for complaint in self.decisions.policy.ignore.complaints():
            self._logger.warning("%s: %s%s", NAME, complaint, " of this stage" if is_staged else "")
