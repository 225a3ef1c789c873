"""The row kernels on AMD GPUs: they compile without spills, and the fused ones feed the GEMMs."""

import pytest
import torch

from mxfp4_linear.backends import backend_of, rows
from mxfp4_linear.ops import fused
from mxfp4_linear.planning.amd.chips import ASM
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.reference import rows as row_reference
from tests.gfx950.cases import Case
from tests.gfx950.emulation import emulated
from tests.gfx950.test_quantizers import assert_same_bits, every_value, unpack
from tests.test_fused import CASES, EPS, operands, produce, takes_one_kernel

IN_CI = {("gfx950", 2), ("gfx950", 3), ("gfx950", 7), ("gfx950", 10), ("gfx942", 1)}


def spilling(gpu):
    return [(launch.name, launch.constants) for launch in gpu.launches if launch.code.spills]


def run_fused(layer, producer, tensors):
    return fused.linear(*tensors, EPS, producer, *layer.packed.flatten())


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        pytest.param(arch, case, marks=[] if (arch, i) in IN_CI else pytest.mark.slow)
        for arch in ("gfx950", "gfx942")
        for i, case in enumerate(CASES)
    ],
    ids=str,
)
def test_a_producer_and_its_gemm_match_the_twin(arch, case):
    producer, _, k, activations, dtype, _ = case
    tensors, transform = operands(case, 19)
    made, expected_sum = produce(row_reference.map_rows, producer, *tensors)
    # Unlike the other tests' inputs, these make no sum exact.
    twin = Case(19, 64, k, activations, dtype=dtype, transform=transform)
    twin.x = made
    with emulated(arch) as gpu:
        layer = twin.layer()
        run_fused(layer, producer, tensors)  # verifies the producer first
        assert not twin.problem(layer).unavailable
        gpu.launches.clear()
        y, summed = run_fused(layer, producer, tensors)
    names = [launch.name for launch in gpu.launches if launch.name != "sum_splits_kernel"]
    if not takes_one_kernel(case):
        names = [name for name in names if name not in ("quantize_kernel", "stage_kernel")]
    gemm = "decode_kernel" if arch == "gfx950" else "generic_kernel"
    assert names == ["map_kernel", gemm] and not spilling(gpu)
    assert expected_sum is None or torch.equal(summed, expected_sum)
    # A statistic summed in another order can flip a rare rounding, and with it a whole row.
    sums = torch.from_numpy(twin.sums[0])
    error = (y.double() - sums).norm(dim=1) / sums.norm(dim=1)
    assert (error < 2 * torch.finfo(y.dtype).eps + 1e-6).sum() >= 17 and error.max() < 0.03


def test_a_producer_feeds_the_asm(gpu):
    """With a weight of zero, a norm's result is its bias."""
    case = Case(257, 1024, 992, bias=True)
    case.x = case.x[1].repeat(case.m, 1)
    layer = case.layer()
    tensors = torch.randn_like(case.x), None, torch.zeros_like(case.x[0]), case.x[0]
    y, _ = run_fused(layer, "layer_norm", tensors)
    assert [launch.name.split("_")[0] for launch in gpu.launches[-3:]] == ["map", "aiter", "finish"]
    assert case.wrong(y, ASM) == 0


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_a_fused_norm_gives_the_oracles_bits_for_every_bf16(gpu, activations):
    values = every_value()[:1024].reshape(1, -1)
    values[values == 0] = 0  # adding the bias loses the sign of a zero
    case = Case(1, 32, values.numel(), activations)
    layer = case.layer()
    problem = case.problem(layer)
    feed = backend_of(family_named("gfx950")).feed(problem, case.plan(layer))
    codes, scales = feed.allocate(values)
    producer = rows.producer(problem, feed, "layer_norm", EPS, per_block=False)
    producer(torch.ones_like(values), None, None, values[0], None, None, codes, scales)
    assert_same_bits(*unpack(codes, scales, activations), values, activations)


@pytest.mark.parametrize(
    ("arch", "shape", "dim"),
    [
        ("gfx950", (8, 8192), 1),
        *(
            pytest.param(arch, shape, dim, marks=pytest.mark.slow)
            for arch in ("gfx950", "gfx942")
            for shape, dim in (((8, 100), 1), ((3, 300_001), 1), ((3000, 64), 0))
        ),
    ],
    ids=str,
)
def test_the_plain_row_kernels_match_their_twins_and_do_not_spill(arch, shape, dim):
    x, other = torch.randn(2, *shape).bfloat16()
    weight, bias = torch.randn(2, shape[dim]).bfloat16()
    maps = [("softmax",), ("rms_norm", other, weight), ("layer_norm", other, weight, bias)]
    with emulated(arch) as gpu:
        for kind in "sum", "min", "max", "argmin", "argmax":
            expected = row_reference.reduce(x, dim, kind)
            torch.testing.assert_close(rows.reduce(x, dim, kind), expected)
        for arguments in maps if dim else maps[:1]:
            expected = row_reference.map_rows(x, dim, *arguments, eps=EPS)
            torch.testing.assert_close(rows.map_rows(x, dim, *arguments, eps=EPS), expected)
    assert not spilling(gpu)
