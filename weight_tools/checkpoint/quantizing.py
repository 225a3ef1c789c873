"""Rounds a stored matrix to MXFP4 without holding all of its values at once."""

import torch
from torch import Tensor

from weight_tools.checkpoint.matrices import Matrix
from weight_tools.codec import (
    BLOCK,
    MXFP4Tensor,
    block_count,
    dequantize,
    quantize,
    require_finite,
    round_activations,
)
from weight_tools.transforms import transform_weight

_SAMPLE_ELEMENTS = 1 << 18
_NOISE_ROWS = 16


class ErrorMeter:
    """The relative error of a layer's output on white noise, from evenly spaced rows."""

    def __init__(self, matrix: Matrix, activations: str) -> None:
        self._step = max(1, matrix.n * matrix.k // _SAMPLE_ELEMENTS)
        self._activations = activations
        self._lost = self._total = 0.0

    def add(self, band: Tensor, q: MXFP4Tensor) -> None:
        exact = band[:: self._step].to(torch.float64, copy=True)
        sample = MXFP4Tensor(q.codes[:: self._step], q.scales[:: self._step], exact.shape)
        rounded = dequantize(sample, torch.float64)
        # With exact inputs, the error on white noise is that of the weight.
        if self._activations != "bf16":
            seeded = torch.Generator().manual_seed(0)
            x = torch.randn(_NOISE_ROWS, exact.shape[1], generator=seeded).to(exact.device)
            exact = exact @ x.double().T
            rounded = rounded @ round_activations(x, self._activations).double().T
        self._total += exact.norm().item() ** 2
        self._lost += exact.sub_(rounded).norm().item() ** 2

    def result(self) -> float:
        return (self._lost / self._total) ** 0.5 if self._total else 0.0


def quantize_matrix(
    matrix: Matrix,
    rule: str,
    transform: Tensor | None,
    device: torch.device,
    meter: ErrorMeter | None = None,
) -> MXFP4Tensor:
    """`matrix` in MXFP4 on `device`, made for inputs that go through `transform`."""
    blocks = block_count(matrix.k)
    codes = torch.empty(matrix.n, blocks * BLOCK // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(matrix.n, blocks, dtype=torch.uint8, device=device)
    for rows, band in matrix.bands():
        band = band.to(device)
        if transform is not None:
            band = transform_weight(band, transform)
        q = quantize(band, rule)
        codes[rows], scales[rows] = q.codes, q.scales
        if meter:
            meter.add(band, q)
    whole = MXFP4Tensor(codes, scales, torch.Size((matrix.n, matrix.k)))
    require_finite(whole, matrix.name)
    return whole
