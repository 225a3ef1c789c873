"""The numerical contract in float64 numpy and ml_dtypes. It shares no code with the packages."""

import ml_dtypes
import numpy as np
import torch


def _blockwise(x, exponent_of, element_type, largest):
    x = np.asarray(x, np.float64)
    k = x.shape[-1]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -k % 32)])
    blocks = padded.reshape(*x.shape[:-1], padded.shape[-1] // 32, 32)
    amax = np.abs(blocks).max(-1, keepdims=True)
    scale = np.exp2(np.clip(exponent_of(np.maximum(amax, 2.0**-200)), -126, 125))
    elements = np.clip(blocks / scale, -largest, largest).astype(element_type)
    return (elements.astype(np.float64) * scale).reshape(padded.shape)[..., :k]


def mxfp4(x):
    def even(amax):
        half_mantissa, exponent = np.frexp(amax)
        return exponent - 3.0 + (half_mantissa >= 0.875)

    return _blockwise(x, even, ml_dtypes.float4_e2m1fn, 6)


def mxfp8(x):
    return _blockwise(x, lambda amax: np.ceil(np.log2(amax / 448)), ml_dtypes.float8_e4m3fn, 448)


def numbers(tensor):
    return tensor.detach().double().cpu().numpy()


def transformed(x, matrices):
    """Through one block-diagonal matrix."""
    x, matrices = numbers(x), matrices.detach().double().cpu()
    size = matrices.shape[-1]
    whole = torch.block_diag(*matrices.expand(x.shape[-1] // size, size, size))
    return x @ whole.numpy().T


def summing_error(x, activations, rows, k):
    """As a share of the sum of the products' magnitudes: fp32's, or that of Hopper's FP8 cores."""
    is_hopper = x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability()[0] == 9
    return (4 + k**0.5) * 2.0**-24 + 2.0**-11 * (is_hopper and activations != "bf16" and rows > 128)


def assert_linear(y, x, weight, bias=None, activations="bf16", transform=None):
    """`y` is the product with the float64 `weight`, up to its sums and one rounding."""
    if transform is not None:
        x = torch.from_numpy(transformed(x, transform)).float().to(x.dtype)
    inputs = {"bf16": np.asarray, "mxfp4": mxfp4, "mxfp8": mxfp8}[activations](numbers(x))
    expected = inputs @ weight.T + (0 if bias is None else numbers(bias))
    summing = summing_error(x, activations, x.shape[:-1].numel(), x.shape[-1]) * (
        np.abs(inputs) @ np.abs(weight).T
    )
    limits = torch.finfo(x.dtype)
    allowed = summing + limits.eps / 2 * (np.abs(expected) + summing + limits.smallest_normal)
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    assert y.is_contiguous()
    wrong = ~(np.abs(numbers(y) - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} wrong, from {np.argwhere(wrong)[0]}"


def finite_bf16():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    return every[every.isfinite()]


def blocks_under(amax):
    """Blocks of 32 that start with `amax` and between them hold every bf16 no larger than it."""
    values = finite_bf16()
    values = values[values.abs() <= amax]
    rows = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    return torch.cat((torch.full((len(rows), 1), amax, dtype=torch.bfloat16), rows), dim=1)
