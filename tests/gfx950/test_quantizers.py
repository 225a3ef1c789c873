"""Every quantizer gives the oracle's bits, on every bf16 bit pattern."""

import ml_dtypes
import numpy as np
import pytest
import torch

from mxfp4_linear import backends, reference
from mxfp4_linear.backends.amd import launches
from mxfp4_linear.backends.amd.activations import quantizer
from mxfp4_linear.ops import packing
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd.chips import HARDWARE_CONVERSION, MI355X
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import oracle, plans
from weight_tools import codec

K = 256
each_quantizer = pytest.mark.parametrize(
    ("activations", "in_hardware"), [(a, h) for a in ("mxfp4", "mxfp8") for h in (True, False)]
)


def patterns(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def every_value(dtype=torch.bfloat16):
    """[rows, K]: each finite pattern among its neighbours, and then under a larger maximum.

    The maxima sweep the mantissas and exponents too, so every threshold of the rules is met.
    """
    finite = patterns(dtype)[patterns(dtype).isfinite()]
    groups = [finite.view(-1, 32)]
    for shift in 1, 2, 3, 9, 17:
        blocks = finite.roll(shift).view(-1, 16).repeat(1, 2)
        blocks[:, -1] = (blocks[:, 0].float() * 2**shift).clamp(max=finite.max()).to(dtype)
        groups.append(blocks.nan_to_num())
    exponents = torch.arange(-14, 15, 7).exp2().to(dtype)
    maxima = (finite[(finite >= 1) & (finite < 2)][:, None] * exponents).reshape(-1, 1)
    ramps = maxima * torch.linspace(-1, 0.9, 32).to(dtype)
    groups += [ramps, ramps.flip(1)]  # the maximum in each half of a word
    return torch.cat(groups).view(-1, K)


def problem_for(x, activations, in_hardware, n=K):
    missing = frozenset() if in_hardware else frozenset({HARDWARE_CONVERSION})
    dtype = str(x.dtype).removeprefix("torch.")
    return Problem(len(x), n, K, activations, dtype, unavailable=missing)


def unpack(codes, scales, activations):
    """The elements and the scale bytes of the quantized form, both by block."""
    m, blocks = len(codes), scales.shape[1]
    if activations == "mxfp4":
        elements = oracle.decode_e2m1(codes.numpy())
    else:
        elements = codes.numpy().view(ml_dtypes.float8_e4m3fn).astype(float)
    bytes_ = scales.numpy().ravel()[oracle.scale_offsets(m, blocks)]
    return elements.reshape(m, blocks, 32), bytes_[..., None]


def quantized_for_prefill(x, activations, in_hardware):
    problem = problem_for(x, activations, in_hardware)
    codes, scales = launches.feed(problem, plans.prefill(), MI355X).allocate(x)
    quantizer(problem)(x, None, codes, scales)
    return unpack(codes, scales, activations)


def assert_same_bits(elements, scales, x, activations):
    expected, powers = oracle.quantize(x.double().numpy(), activations)
    assert np.array_equal(scales, powers + 127)
    assert np.array_equal(elements, expected)
    assert np.array_equal(np.signbit(elements), np.signbit(expected))


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_torch(activations):
    x = every_value()
    expected = oracle.round_activations(x.double().numpy(), activations)
    rounded = reference.round_activations(x, activations)
    assert torch.equal(rounded, torch.from_numpy(expected).float())


@each_quantizer
def test_the_kernel_before_prefill(gpu, activations, in_hardware):
    x = every_value()
    assert_same_bits(*quantized_for_prefill(x, activations, in_hardware), x, activations)
    conversions = {op for op in gpu.launches[-1].opcodes if op.startswith("v_cvt_scalef32_pk_fp")}
    assert bool(conversions) == in_hardware


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_fp16_and_fp32_are_read_unrounded(gpu, activations):
    half = every_value(torch.float16)[::3].contiguous()
    # One step of fp32 away from each tie, to either side.
    nudge = torch.randint(-1, 2, half.shape, dtype=torch.int32) * (half != 0)
    for x in half, (half.float().view(torch.int32) + nudge).view(torch.float32):
        assert_same_bits(*quantized_for_prefill(x, activations, True), x, activations)


@each_quantizer
def test_every_non_finite_pattern_gets_the_nan_scale(gpu, activations, in_hardware):
    x = torch.ones(32, K, dtype=torch.bfloat16)
    special = patterns(torch.bfloat16)[~patterns(torch.bfloat16).isfinite()]
    x.view(-1, 32)[torch.arange(256), torch.arange(256) % 32] = special
    assert (quantized_for_prefill(x, activations, in_hardware)[1] == 255).all()


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_inside_decode(gpu, activations):
    """Times the identity, the result is the quantized activations themselves."""
    x, backend = every_value(), backends.backend_of(family_named("gfx950"))
    x = x[(x.abs() < 2.0**127).all(dim=1)]  # E4M3 rounds the very largest up to infinity
    plan = plans.decode(fused=True, block_n=64)
    weight = packing.pack(codec.quantize(torch.eye(K)), activations)
    y = torch.empty_like(x)
    backend.runner(problem_for(x, activations, True), plan)(x, weight, y)
    expected = oracle.round_activations(x.double().numpy(), activations)
    assert np.array_equal(y.double(), oracle.round_to("bfloat16", expected))
