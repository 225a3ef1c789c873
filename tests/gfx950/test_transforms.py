"""Block transforms fused into the quantization of activations."""

import pytest
import torch

from mxfp4_linear.planning.amd.chips import ASM, DECODE
from tests.gfx950 import plans
from tests.gfx950.cases import Case, block_matrices
from tests.gfx950.emulation import emulated
from weight_tools.transforms import hadamard

K = 640
BF16, FP32 = torch.bfloat16, torch.float32
IN_CI = {(1, True, BF16), (8, False, FP32), (16, False, BF16), (32, True, BF16), (128, True, FP32)}
each_transform = pytest.mark.parametrize(
    ("size", "per_block", "dtype"),
    [
        pytest.param(*kind, marks=[] if kind in IN_CI else pytest.mark.slow)
        for size in (1, 2, 4, 8, 16, 32, 64, 128)
        for kind in [(size, p, dtype) for p in (False, True) for dtype in (BF16, FP32)]
    ],
    ids=str,
)


def assert_no_spills(gpu):
    assert not [launch.name for launch in gpu.launches if launch.code.spills]


@each_transform
def test_in_decode_and_before_prefill(gpu, size, per_block, dtype):
    matrices = block_matrices(size, K if per_block else None, dtype)
    case = Case(19, 64, K, bias=True, transform=matrices)
    layer = case.layer()
    for plan, launches in (plans.decode(), 2), (plans.asm(), 3):
        gpu.launches.clear()
        assert case.wrong(case.run(layer, plan), plan.path) == 0
        assert len(gpu.launches) == launches
        assert_no_spills(gpu)


def test_hadamard_through_the_planner_runs_inside_the_quantizer(gpu):
    plain, case = Case(257, 1024, 1024), Case(257, 1024, 1024, transform=hadamard())
    layer = case.layer()
    for m, path in (3, DECODE), (257, ASM):
        gpu.launches.clear()
        y = layer(case.x[:m])
        assert case.plan(layer, m).path == path
        assert case.wrong(y, path) == 0 < plain.wrong(y, path)
        assert [launch.is_gemm for launch in gpu.launches] == [False, True]
        assert_no_spills(gpu)


@pytest.mark.parametrize(
    ("arch", "activations", "dtype", "size", "plan"),
    [
        ("gfx950", "mxfp8", "bfloat16", 32, plans.decode()),
        ("gfx950", "mxfp8", "float16", 64, plans.prefill()),
        ("gfx950", "bf16", "bfloat16", 32, plans.decode()),
        ("gfx942", "mxfp4", "bfloat16", 32, plans.generic_decode()),
    ],
    ids=plans.label,
)
def test_with_other_activations(arch, activations, dtype, size, plan):
    case = Case(19, 64, K, activations, dtype=dtype, transform=block_matrices(size, K))
    case.x = case.x.bfloat16().to(case.x.dtype)  # so that the transform's sums stay exact
    with emulated(arch) as gpu:
        assert case.wrong(case.run(case.layer(), plan), plan.path) == 0
    assert_no_spills(gpu)


@pytest.mark.parametrize(
    "size", [pytest.param(2**i, marks=[] if i == 4 else pytest.mark.slow) for i in range(8)]
)
def test_a_shared_matrix_on_gfx942(size):
    case = Case(19, 64, K, transform=block_matrices(size))
    with emulated("gfx942"):
        assert case.wrong(case.run(case.layer(), plans.generic_decode()), DECODE) == 0
