"""A layer's weight as an [N, K] matrix, however the checkpoint stores it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from weight_tools.checkpoint.scheme import LayerScheme
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.codec import MXFP4Tensor, dequantize, require_finite, scale_values
from weight_tools.transforms import apply_blocks

# Weights are worked on in bands of rows with about this many elements.
BAND_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Matrix:
    name: str  # the layer's, without ".weight"
    stored: StoredTensor  # two-dimensional: values, or MXFP4 codes
    dtype: torch.dtype  # of the values that it reads as
    rows: range  # of the stored matrix, which may hold gate and up together
    scheme: LayerScheme | None = None
    scale: StoredTensor | None = None
    transform_tensor: StoredTensor | None = None
    transposed: bool = False  # [K, N] when it is not packed
    # A matrix that was cut out of a larger tensor names it, and has its share of that one's bias.
    stack: str | None = None
    stack_bias: StoredTensor | None = None

    @property
    def storage(self) -> str | None:
        """None for plain values."""
        return self.scheme.weights if self.scheme else None

    @property
    def is_mxfp4(self) -> bool:
        return self.storage == "mxfp4"

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def k(self) -> int:
        if self.is_mxfp4:
            return self.stored.shape[1] * 2
        return self.stored.shape[0 if self.transposed else 1]

    @property
    def parts(self) -> list[StoredTensor]:
        return list(filter(None, (self.stored, self.scale, self.transform_tensor, self.stack_bias)))

    def unquantized(self, read: Callable[[], Tensor] | None = None) -> LazyTensor:
        """The tensor that holds the weight unquantized, or holds what `read` gives in its place."""
        values = read or self.read
        if self.transposed and not self.stack:
            return LazyTensor(self.dtype, (self.k, self.n), lambda: values().to(self.dtype).T)
        return LazyTensor(self.dtype, (self.n, self.k), lambda: values().to(self.dtype))

    def read_mxfp4(self) -> MXFP4Tensor:
        """The stored codes and scales of an MXFP4 matrix."""
        assert self.is_mxfp4 and self.scale is not None
        codes, scales = (_read_rows(part, self.rows) for part in (self.stored, self.scale))
        q = MXFP4Tensor(codes, scales.view(torch.uint8), torch.Size((self.n, self.k)))
        require_finite(q, self.name)
        return q

    def read_transform(self) -> Tensor | None:
        """The matrices that the inputs of an MXFP4 matrix need."""
        if self.scheme is None or self.scheme.transform is None:
            return None
        return self.scheme.transform.matrices(
            self.transform_tensor.read() if self.transform_tensor else None
        )

    def read_bias(self) -> Tensor:
        assert self.stack_bias is not None
        return _read_rows(self.stack_bias, self.rows)

    def read(self) -> Tensor:
        """The weight for untransformed inputs."""
        if self.is_mxfp4:
            return dequantize_mxfp4(self.read_mxfp4(), self.read_transform(), self.dtype)
        weight = torch.empty(self.n, self.k, dtype=self.dtype, device="cpu")
        for rows, band in self.bands():
            weight[rows] = band
        return weight

    def bands(self) -> Iterator[tuple[slice, Tensor]]:
        """The values of a matrix that is not MXFP4, some rows at a time."""
        scale = self.scale.read() if self.scale else None
        tile = self.scheme.tile if self.scheme else None
        whole = self.stored.read() if self.transposed else None
        if whole is not None and scale is not None:
            whole = dequantize_fp8(whole, scale, tile, self.dtype)
        height = max(1, BAND_ELEMENTS // self.k)
        for start in range(0, self.n, height):
            rows = self.rows[start : start + height]
            if whole is not None:
                band = whole[:, rows.start : rows.stop : rows.step].T.contiguous()
            else:
                band = _read_rows(self.stored, rows)
                if scale is not None:
                    band = _scale_rows(band, rows, scale, self.stored.shape, tile).to(self.dtype)
            yield slice(start, start + height), band


def dequantize_mxfp4(q: MXFP4Tensor, transform: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The weight for untransformed inputs."""
    weight = dequantize(q, dtype)
    return weight if transform is None else apply_blocks(weight, transform.to(weight.device).mT)


def dequantize_fp8(
    values: Tensor, scale: Tensor, tile: tuple[int, int] | None, dtype: torch.dtype
) -> Tensor:
    """An FP8 matrix times its one scale, its scale for each row, or its scale for each `tile`."""
    result, shape = torch.empty_like(values, dtype=dtype), tuple(values.shape)
    height = max(1, BAND_ELEMENTS // shape[1])
    for start in range(0, len(values), height):
        band = values[start : start + height]
        rows = range(start, start + len(band))
        result[start : start + height] = _scale_rows(band, rows, scale, shape, tile)
    return result


def fp8_tile(
    shape: tuple[int, ...], scale: tuple[int, ...], tile: tuple[int, int] | None
) -> tuple[int, int] | None:
    """The rows and columns that each scale covers; None if `scale` fits no known arrangement."""
    n, k = shape
    if tile and scale == (-(-n // tile[0]), -(-k // tile[1])):
        return tile
    arrangements = {(1, k): (n, 1), (n,): (1, k), (n, 1): (1, k)}
    return (n, k) if set(scale) <= {1} else arrangements.get(scale)


def _scale_rows(
    band: Tensor, rows: range, scale: Tensor, shape: tuple[int, ...], tile: tuple[int, int] | None
) -> Tensor:
    covered = fp8_tile(shape, tuple(scale.shape), tile)
    if covered is None:
        raise ValueError(f"scales {list(scale.shape)} do not fit an FP8 weight {list(shape)}")
    height, width = map(min, covered, shape)
    grid = scale_values(scale) if scale.dtype == torch.uint8 else scale.float()
    grid = grid.reshape(-(-shape[0] // height), -1).to(band.device)
    factors = grid[torch.arange(rows.start, rows.stop, rows.step, device=band.device) // height]
    return band.float().mul_(factors.repeat_interleave(width, dim=1)[:, : shape[1]])


def _read_rows(tensor: StoredTensor, rows: range) -> Tensor:
    return tensor.narrow(rows.start, rows[-1] + 1).read()[:: rows.step].contiguous()
