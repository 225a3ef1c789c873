"""Accounts for a checkpoint: each stored tensor is used once, and each parameter is filled."""

from collections.abc import Iterable, Mapping, Sequence

from weight_tools.checkpoint import cache_scales
from weight_tools.checkpoint.reader import Checkpoint


class Ledger:
    """A stored tensor is `left_over` until it fills a parameter or is entered with a reason."""

    def __init__(self, checkpoint: Checkpoint, parameters: Mapping[str, Sequence[int]]) -> None:
        self._scheme, self._shapes = checkpoint.scheme, parameters
        self._sources: dict[str, str] = {}
        self.left_over = dict(checkpoint.weights)
        self.missing = dict.fromkeys(parameters)
        self.carried: dict[str, str] = {}  # not for this model to run, but to be passed on
        self.dropped: dict[str, str] = {}
        self.cache_scales: list[str] = []

    def fill(self, parameter: str, shape: Sequence[int] | None, *keys: str) -> None:
        """The stored tensors `keys` give `parameter` a value. None is a checked `shape`."""
        if parameter not in self._shapes:
            raise unexplained(keys)
        if shape is not None:
            self.require_shape(keys[0], shape, self._shapes[parameter])
        if (other := self._sources.setdefault(parameter, keys[0])) != keys[0]:
            raise ValueError(f"the checkpoint holds {parameter} twice: as {other} and {keys[0]}")
        self.excuse([parameter])
        self.use(*keys)

    @staticmethod
    def require_shape(key: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(shape) != tuple(expected):
            raise ValueError(
                f"{key} is {list(shape)} in the checkpoint, but "
                f"config.json makes it {list(expected)}: the two belong to different models"
            )

    def use(self, *keys: str) -> None:
        for key in keys:
            self.left_over.pop(key, None)

    def excuse(self, parameters: Iterable[str]) -> None:
        """These need no tensor of their own."""
        for parameter in parameters:
            self.missing.pop(parameter, None)

    def carry(self, keys: Iterable[str], reason: str) -> None:
        for key in list(keys):
            self.carried[key] = reason
            self.use(key)

    def drop(self, keys: Iterable[str], reason: str) -> None:
        for key in list(keys):
            self.dropped[key] = reason
            self.use(key)

    def enter_quantizers_tensors(self) -> None:
        """Sort out what a quantization tool stored beside the model's own tensors."""
        self.cache_scales += [key for key in self.left_over if cache_scales.standard_names(key)]
        self.use(*self.cache_scales)
        bookkeeping = filter(self._scheme.is_bookkeeping, self.left_over)
        self.drop(bookkeeping, "only its writer's own runtime needs it")

    def require_balance(self) -> None:
        if self.missing:
            raise lacking(list(self.missing))
        if self.left_over:
            raise unexplained(list(self.left_over))


def lacking(parameters: Sequence[str]) -> ValueError:
    return ValueError(
        f"the checkpoint lacks {_some(parameters)}, which the model of its config.json needs: "
        "download both again"
    )


def unexplained(keys: Sequence[str]) -> ValueError:
    return ValueError(
        f"the checkpoint holds {_some(keys)}, for which the model of its config.json has no "
        "place: correct the config, or remove what does not belong"
    )


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"
