"""AMD's generic kernel on an NVIDIA GPU, at sizes that the interpreter is too slow for."""

from dataclasses import replace

import pytest
import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd.chips import ASM, DECODE, GENERIC, PREFILL
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.tools.shapes import REFERENCE_SHAPES
from tests.gfx950 import plans
from tests.gfx950.cases import Case, block_matrices
from weight_tools import dequantize

pytestmark = pytest.mark.gpu


def on(arch, *sizes, plan=None, **options):
    """Without a plan, the planner's own."""
    name = "-".join(map(str, [arch, *sizes, *options]))
    return pytest.param(arch, sizes, options, plan, id=name)


RUNS = [
    *(on("gfx950", *shape) for shape in REFERENCE_SHAPES),
    on("gfx950", 1, 8192, 29568, bias=True),
    on("gfx950", 7, 12, 640, dtype="float32"),
    on("gfx950", 19, 7392, 8192, plan=plans.generic_decode(GENERIC, split_k=5)),
    on("gfx950", 1001, 5375, 2881, bias=True, dtype="float16"),
    on("gfx950", 1000, 4096, 3696, "mxfp8", bias=True),
    on("gfx950", 600, 2048, 4096, transform=block_matrices(128, dtype=torch.float32)),
    on("gfx942", 1, 28672, 4096, "bf16"),
    on("gfx942", 16, 2112, 7168, "bf16", bias=True),
    on("gfx942", 50, 8192, 3696, "bf16", dtype="float16"),
    on("gfx942", 2048, 4096, 4096, "bf16"),
    on("gfx942", 333, 1001, 2881, "mxfp4", bias=True),
]


def prepare(arch, case, plan):
    """(the backend, the problem, its plan)"""
    family = family_named(arch)
    problem = Problem(
        case.m,
        case.n,
        case.k,
        case.activations,
        case.dtype,
        case.dtype if case.bias else None,
        0 if case.transform is None else case.transform.shape[-1],
        unavailable=frozenset({ASM, DECODE, PREFILL} if arch == "gfx950" else ()),
    )
    return backends.backend_of(family), problem, plan or planning.choose(problem, family)


@pytest.mark.parametrize(("arch", "sizes", "options", "plan"), RUNS)
def test_the_source_matches_the_oracle_at_full_size(arch, sizes, options, plan):
    case = Case(*sizes, **options)
    # NVIDIA's matrix cores truncate at every step, where the interpreter rounds.
    case = replace(case, summing_error=(4 + case.k**0.5) * 2**-24)
    backend, problem, plan = prepare(arch, case, plan)
    codes, scales = family_named(arch).layout.shuffle(case.weight.to("cuda"))
    x, bias, transform = (
        None if tensor is None else tensor.cuda()
        for tensor in (case.x, case.bias_values, case.transform)
    )
    run = backend.runner(problem, plan)
    first, second = (x.new_full((case.m, case.n), torch.nan) for _ in range(2))
    run(x, PackedWeight(codes, scales, bias, transform, None), first)
    run(x, PackedWeight(codes, scales, bias, transform, None), second)
    assert case.wrong(first, plan.path) == 0, plan
    assert torch.equal(first, second)


def test_dequantize_reads_the_layout_at_full_size():
    weight = Case(1, 7391, 3696).weight.to("cuda")
    family = family_named("gfx950")
    values = backends.backend_of(family).dequantize(*family.layout.shuffle(weight), *weight.shape)
    assert torch.equal(values, dequantize(weight))
