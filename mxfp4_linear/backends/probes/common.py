"""What all probes share: drawing small integers, repeating them, and judging a result."""

import importlib.metadata
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from mxfp4_linear.backends.packed import Signature
from weight_tools import codec

_GUARD_ROWS = 32


class Dice:
    """The same draws every time, on the CPU, whatever torch's defaults are."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """`high` is included."""
        return torch.randint(low, high + 1, shape, generator=self._generator, device="cpu")

    def signs(self, *shape: int) -> Tensor:
        return 2 * self.integers(0, 1, *shape) - 1

    def orders(self, *shape: int) -> Tensor:
        """A permutation along the last axis."""
        return self.integers(0, 2**30, *shape).argsort(-1)

    def weight(self, codes: Tensor, least_scale: int) -> codec.MXFP4Tensor:
        """With these codes [..., rows, k], under that scale and the next."""
        padded = torch.nn.functional.pad(codes.byte(), (0, -codes.shape[-1] % codec.BLOCK))
        blocks = padded.shape[-1] // codec.BLOCK
        scales = self.integers(least_scale, least_scale + 1, *codes.shape[:-1], blocks).byte()
        return codec.MXFP4Tensor(padded[..., ::2] | padded[..., 1::2] << 4, scales, codes.shape)

    def transform(self, like: Signature | None) -> Tensor | None:
        """Each output is the sum or the difference of two inputs."""
        if like is None:
            return None
        rows, size = like[0][:-1], like[0][-1]
        matrices = torch.zeros(like[0], dtype=torch.int64, device="cpu")
        for _ in range(2):
            matrices.scatter_add_(
                -1, self.orders(*rows[:-1], size)[..., None], self.signs(*rows, 1)
            )
        return matrices.to(like[1])


def repeated(pattern: Tensor, size: int, device: torch.device, dim: int = 0) -> Tensor:
    """`pattern` over and over along `dim`, on `device`."""
    places = torch.arange(size, device=device) % pattern.shape[dim]
    return pattern.to(device).index_select(dim, places)


def moved(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device)


def fault_of(
    fill: Callable[[Tensor], object], m: int, expected: Tensor, slack: Tensor | None = None
) -> str | None:
    """What is wrong with `fill(out)`, whose `m` rows should be `expected` over and over."""
    out = expected.new_full((m + _GUARD_ROWS, expected.shape[1]), torch.nan)
    # A library may be slow to build, or wait for another process that builds it.
    if _error_of(fill, out[:m]) and (error := _error_of(fill, out[:m])):
        return error
    if not out[m:].isnan().all():
        return "it wrote past its output"
    period, rest = len(expected), m % len(expected)
    wrong = 0
    for rows, count in (
        (out[: m - rest].view(-1, *expected.shape), period),
        (out[m - rest : m], rest),
    ):
        is_right = rows == expected[:count]
        if slack is not None:
            is_right |= (rows - expected[:count]).abs() <= slack[:count]
        wrong += 0 if is_right.all() else int((~is_right).count_nonzero())
    return f"{wrong} of {m * expected.shape[1]} results are wrong" if wrong else None


def _error_of(fill: Callable[[Tensor], object], out: Tensor) -> str | None:
    try:
        with torch.cuda.device_of(out):
            fill(out)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's
    except (Exception, SystemExit) as error:  # from a compiler, a build or a launch
        return f"{type(error).__name__}: {str(error).strip()[-300:]}"
    return None


def versions() -> str:
    """For a report of a kernel that failed."""
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    found = [f"torch {torch.__version__}", toolkit]
    if triton := sys.modules.get("triton"):
        found.append(f"Triton {triton.__version__}")
    if sys.modules.get("aiter"):
        packages = importlib.metadata.packages_distributions().get("aiter", [])
        found += [f"{name} {importlib.metadata.version(name)}" for name in packages]
        found += [] if packages else ["aiter of an unknown version"]
    return ", ".join(found)
