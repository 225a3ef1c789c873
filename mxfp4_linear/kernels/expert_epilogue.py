"""How an expert's GEMM ends: bias, the nonlinearity, and a row for each pair.

The result has F features. `features` and `pairs` broadcast to the shape of the sums.
"""

import math

import triton
import triton.language as tl

from mxfp4_linear.reference import nonlinearity

GATE_RUN = tl.constexpr(nonlinearity.GATE_RUN)
_NO_LIMIT = tl.constexpr(math.inf)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # (1 + tanh(z)) / 2 is sigmoid(2 z)


@triton.constexpr_function
def is_gated(name):
    return name in nonlinearity.GATED


@triton.jit
def with_bias(sums, bias_ptr, row, features, F: tl.constexpr):
    """Adds `row` of the biases, taken as [rows, F]."""
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + row * F + tl.minimum(features, F - 1)).to(tl.float32)
    return sums


@triton.jit
def finish_gated(gate, up, bias_ptr, expert, features, F: tl.constexpr, NONLINEARITY: tl.constexpr):
    gate = with_bias(gate, bias_ptr, 2 * expert, features, F)
    up = with_bias(up, bias_ptr, 2 * expert + 1, features, F)
    LIMIT: tl.constexpr = NONLINEARITY.limit
    if LIMIT != _NO_LIMIT:  # by comparisons, since a minimum would drop NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if NONLINEARITY.name == "gelu_tanh":
        z = _GELU_SLOPE * gate * (1 + 0.044715 * gate * gate)
    else:
        z = NONLINEARITY.alpha * gate
    return gate / (1 + tl.exp(-z)) * (up + NONLINEARITY.beta)


@triton.jit
def finish_ungated(sums, bias_ptr, expert, features, F: tl.constexpr, NONLINEARITY: tl.constexpr):
    sums = with_bias(sums, bias_ptr, expert, features, F)
    if NONLINEARITY.name == "relu2":
        sums = tl.where(sums < 0, 0.0, sums * sums)
    return sums


@triton.jit
def store_pairs(out_ptr, y, pairs, features, F: tl.constexpr):
    """Write `y` to out [pairs, F]. A pair of -1 is left out."""
    tl.store(out_ptr + pairs * F + features, y, (pairs >= 0) & (features < F))
