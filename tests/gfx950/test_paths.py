"""Every path, executed as machine code through the layer's own forward pass."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from mxfp4_linear import planning
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning.amd import gemms, generic
from mxfp4_linear.planning.amd.chips import ASM, DECODE, GENERIC, MI300X, MI355X, PREFILL
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.tools.shapes import REFERENCE_SHAPES
from tests.gfx950 import oracle, plans
from tests.gfx950.cases import Case
from tests.gfx950.compiled import defects_of
from tests.gfx950.emulation import emulated
from weight_tools.codec import ACTIVATIONS

FORMS = [
    (arch, activations, plan)
    for arch, activations in (
        ("gfx950", "mxfp4"),
        ("gfx950", "mxfp8"),
        ("gfx950", "bf16"),
        ("gfx942", "bf16"),
        ("gfx942", "mxfp4"),
    )
    for plan in plans.every_form(activations, arch)
] + [("gfx950", "mxfp8", plans.generic_decode(GENERIC))]
each_form = pytest.mark.parametrize(("arch", "activations", "plan"), FORMS, ids=plans.label)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ragged_k(plan):
    return 328 if plan.fused else 333  # the GEMM reads x itself only in aligned pieces


def assert_right(case, plan, arch="gfx950"):
    with emulated(arch):
        assert case.wrong(case.run(case.layer(), plan), plan.path) == 0


@pytest.mark.parametrize("shape", REFERENCE_SHAPES, ids=str)
def test_a_reference_shape_in_full(gpu, shape):
    case = Case(*shape)
    layer = case.layer()
    gpu.launches.clear()
    y, plan = layer(case.x), case.plan(layer)
    assert (plan.path, plan.source) == ((ASM, "table") if case.m == 256 else (DECODE, "model"))
    assert case.wrong(y, plan.path) == 0
    if plan.path == DECODE:
        gemm = next(launch for launch in gpu.launches if launch.is_gemm)
        assert gemm.stats.bytes_read["codes_ptr"] == once_per_tile_row(case, plan, layer)


def once_per_tile_row(case, plan, layer):
    return -(-case.m // plan.block_m) * layer.codes.numel()


@each_form
def test_a_ragged_shape_with_bias(arch, activations, plan):
    assert_right(Case(67, 141, ragged_k(plan), activations, bias=True), plan, arch)


@each_form
def test_a_nan_or_infinity_spoils_its_own_row_only(arch, activations, plan):
    case = Case(67, 141, ragged_k(plan), activations, bias=True)
    spoiled = [0, 17, 66]
    with emulated(arch):
        layer = case.layer()
        clean = case.run(layer, plan)
        case.x[spoiled, [5, case.k - 1, 100]] = torch.tensor([np.nan, np.inf, -np.inf]).bfloat16()
        y = case.run(layer, plan)
    assert not y[spoiled].isfinite().any()
    y[spoiled] = clean[spoiled]
    assert clean.isfinite().all() and torch.equal(y, clean)


@pytest.mark.parametrize(
    ("arch", "activations", "dtype", "plan"),
    [
        ("gfx950", "mxfp4", "float16", plans.decode()),
        ("gfx950", "mxfp4", "float32", plans.prefill()),
        ("gfx950", "mxfp8", "float32", plans.decode(split_k=2)),
        ("gfx950", "bf16", "float16", plans.prefill("bf16")),
        ("gfx950", "bf16", "float32", plans.decode(block_m=8)),
        ("gfx942", "bf16", "float16", plans.generic_decode()),
        ("gfx942", "mxfp8", "float32", plans.generic_decode()),
    ],
    ids=plans.label,
)
def test_other_dtypes(arch, activations, dtype, plan):
    assert_right(Case(21, 70, 480, activations, bias=True, dtype=dtype), plan, arch)


@pytest.mark.parametrize(("n", "k"), [(12, 640), (1, 1), slow(5376, 96), slow(33, 3696)])
def test_tiny_and_odd_shards_take_the_fast_paths(gpu, n, k):
    case = Case(1025, n, k)
    layer = case.layer()
    for m in 1, 1025:
        assert case.wrong(layer(case.x[:m]), case.plan(layer, m).path) == 0
    assert layer.spec.family == "gfx950" and case.plan(layer, 1).path == DECODE


@pytest.mark.parametrize("k", [96, 640, slow(2880), slow(3696)])
@pytest.mark.parametrize("form", ["fused", "quantized first", "weight-only"])
def test_every_split_covers_k_and_no_more(gpu, k, form):
    case = Case(3, 40, k, "bf16" if form == "weight-only" else "mxfp4", bias=True)
    layer = case.layer()
    for split_k in range(1, -(-k // 256) + 1):
        plan = plans.decode(split_k=split_k, fused=form == "fused")
        assert case.wrong(case.run(layer, plan), DECODE) == 0, split_k


@pytest.mark.parametrize(("steps", "split_k"), [(3, 1), (5, 2), slow(1, 1), slow(2, 1), slow(7, 1)])
@pytest.mark.parametrize(("activations", "rows"), [("mxfp4", 256), ("mxfp8", 128)])
def test_the_tallest_tiles_on_few_or_odd_steps_spill_nothing(
    gpu, activations, rows, steps, split_k
):
    case = Case(40, 40, 256 * steps, activations)
    plan = planning.Plan(PREFILL, rows, 256, 256, split_k, warps=8, stages=2)
    assert case.wrong(case.run(case.layer(), plan), PREFILL) == 0
    assert not [defect for launch in gpu.launches for defect in defects_of(launch)]


@pytest.mark.parametrize("plan", [plans.decode(fused=True), plans.prefill()], ids=plans.label)
def test_a_long_loop_split_unevenly(plan):
    assert_right(Case(9, 40, 14704), replace(plan, split_k=3 if plan.path == PREFILL else 2))


@pytest.mark.parametrize("last", [18, slow(70)])
def test_every_small_m(gpu, last):
    case = Case(last, 48, 288, bias=True)
    layer = case.layer()
    for m in range(last + 1):
        assert case.wrong(layer(case.x[:m]), case.plan(layer, m).path if m else DECODE) == 0, m


@pytest.mark.parametrize(
    ("arch", "activations", "aiter", "large"),
    [
        ("gfx950", "mxfp4", True, ASM),
        ("gfx950", "mxfp4", False, PREFILL),
        slow("gfx950", "mxfp8", True, PREFILL),
        slow("gfx950", "bf16", True, PREFILL),
        slow("gfx942", "bf16", True, PREFILL),
    ],
)
def test_both_sides_of_every_switch(arch, activations, aiter, large):
    case, taken = Case(385, 1120, 2016, activations), set()
    with emulated(arch, aiter=aiter) as gpu:
        layer = case.layer()
        gpu.sample = lambda launch: 2 if launch.is_gemm else None
        switches = planning.distinct_plans(case.problem(layer), family_named(arch)).values()
        for m in sorted({side for first in switches for side in (first - 1, first)} - {0}):
            plan = case.plan(layer, m)
            assert case.wrong_in_sample(layer(case.x[:m]), plan, gpu) == 0, m
            taken.add(plan.path)
    assert taken == {DECODE, large}


@pytest.mark.parametrize("plan", plans.every_form("mxfp4"), ids=plans.label)
def test_unwritten_padding_never_reaches_a_result(gpu, plan):
    assert (torch.empty(64, dtype=torch.uint8) == 0xFF).all()
    for m in 1, 33, 257:
        case = Case(m, 141, ragged_k(plan), bias=True)
        assert case.wrong(case.run(case.layer(), plan), plan.path) == 0


def test_prefills_order_of_tiles_covers_each_once(gpu):
    for m in 64 * 3, 64 * 4, 64 * 5, 64 * 9 + 1:
        case = Case(m, 141, 333, bias=True)
        y = case.run(case.layer(), plans.prefill())
        assert case.wrong(y, PREFILL) == 0
        assert gpu.launches[-1].stats.bytes_written == Counter(out_ptr=y.nbytes)


@pytest.mark.parametrize(
    ("arch", "activations", "dtype"),
    [
        ("gfx950", "mxfp8", "float32"),
        slow("gfx950", "mxfp4", "bfloat16"),
        slow("gfx950", "bf16", "bfloat16"),
        slow("gfx950", "bf16", "float32"),
        slow("gfx942", "bf16", "bfloat16"),
    ],
)
def test_batch_invariance_where_sums_are_inexact(arch, activations, dtype):
    case = Case(2048, 2048, 768, activations, dtype=dtype, batch_invariant=True)
    case.weight.scales.add_(torch.randint(0, 20, case.weight.scales.shape, dtype=torch.uint8))
    with emulated(arch) as gpu:
        layer = case.layer()
        chosen = planning.distinct_plans(case.problem(layer), family_named(arch))
        gpu.sample = lambda launch: 1 if launch.is_gemm else None
        corners = [layer(case.x[:m])[0, :16] for m in chosen.values()]
    assert len(corners) > 2 and ASM not in {plan.path for plan in chosen}
    assert all(torch.equal(corner, corners[0]) for corner in corners)


@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_dequantize_and_the_state_dict(arch):
    case = Case(1, 70, 333)
    with emulated(arch):
        layer = case.layer()
        values, state = layer.dequantize(), layer.state_dict()
    expected = oracle.dequantize(case.weight.codes.numpy(), case.weight.scales.numpy())
    assert np.array_equal(values, expected[:, :333])
    assert torch.equal(state["weight_packed"], case.weight.codes)


def test_millions_of_narrow_rows_stay_within_the_limits_of_a_grid(gpu, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    layer = Case(1, 12, 8).layer()
    gpu.sample = lambda launch: 0
    layer(torch.empty(2_000_000, 8, dtype=torch.bfloat16))
    assert 2**12 < max(launch.grid[1] for launch in gpu.launches) < 2**16


@pytest.mark.parametrize("wide", ["n", "k"])
@pytest.mark.parametrize("plan", [slow(p) for p in plans.every_form("mxfp4")[1:]], ids=plans.label)
def test_more_than_2_to_the_31_elements(gpu, monkeypatch, wide, plan):
    """The op cuts M into pieces. An offset would overflow in the last rows of a full one."""
    n, k = (2**16, 256) if wide == "n" else (32, 2**16)
    case, pieces = Case(64, n, k), 5
    layer = case.layer()
    monkeypatch.setattr(planning, "choose", lambda problem, family: plan)
    # Gigabytes that nothing touches cost nothing.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    x = case.x.new_empty(pieces * linear_op.max_rows(case.problem(layer)), k)
    x[-64:] = case.x

    def only_the_end(launch):
        if sum(earlier.name == launch.name for earlier in gpu.launches) < pieces:
            return 0
        return 32 if launch.is_gemm else launch.grid[0]

    gpu.launches.clear()
    gpu.sample = only_the_end
    y = layer(x)
    assert max(x.numel(), y.numel()) > 2**31
    corner = case.select(torch.arange(48, 64), torch.arange(n - 32, n))
    assert corner.wrong(y[-16:, -32:], plan.path) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "activations"), [*(("gfx950", each) for each in ACTIVATIONS), ("gfx942", "bf16")]
)
def test_every_tile(arch, activations):
    """K is ragged, and so long that every loop goes round."""
    chip, ran = MI355X if arch == "gfx950" else MI300X, set()
    for tile in gemms.tiles(chip):
        turns = 5 * tile.block_k * tile.warps if tile.path == DECODE and tile.stages > 1 else 2048
        case = Case(tile.block_m + 3, tile.block_n + 44, turns + 736, activations, bias=True)
        with emulated(arch) as gpu:
            layer = case.layer()
            for plan in tile, replace(tile, fused=True):
                if gemms.allows(case.problem(layer), plan, chip):
                    assert case.wrong(case.run(layer, plan), plan.path) == 0, plan
                    gemm = gpu.launches[-1]
                    assert not defects_of(gemm), plan
                    assert gemm.stats.bytes_read["codes_ptr"] == once_per_tile_row(
                        case, plan, layer
                    )
                    ran.add(tile)
    assert len(ran) >= len(generic.TILES)
