"""aiter's own ASM files, called as the backend calls them."""

import pytest

from mxfp4_linear import planning
from mxfp4_linear.backends.amd.asm import kernel_name
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd import asm
from mxfp4_linear.planning.amd.chips import ASM
from tests.gfx950 import aiter_launcher, plans
from tests.gfx950.cases import Case
from tests.gfx950.interpreter import Fault

IN_CI = {plans.asm(32, 128), plans.asm(96, 128), plans.asm(160, 256), plans.asm(256, 256)}
each_tile = pytest.mark.parametrize(
    "plan",
    [pytest.param(p, marks=[] if p in IN_CI else pytest.mark.slow) for p in asm.PLANS],
    ids=plans.label,
)


def test_our_tiles_are_the_preshuffled_ones_that_aiter_lists():
    listed = aiter_launcher.listed_kernels()
    preshuffled = {
        name: (int(row["tile_m"]), int(row["tile_n"]))
        for name, row in listed.items()
        if row["bpreshuffle"] == "1"
    }
    assert {kernel_name(p): (p.block_m, p.block_n) for p in asm.PLANS} == preshuffled


@each_tile
def test_a_tile_at_the_edges_of_what_the_planner_allows_it(gpu, plan):
    rows, columns = plan.block_m, plan.block_n
    shapes = [(rows + 5, columns - 7, 1248), (1, columns + 16, 96), (33, 2 * columns, 257)]
    cases = [Case(*shape) for shape in shapes]
    allowed = [c for c in cases if asm.allows(Problem(c.m, c.n, c.k, "mxfp4"), plan)]
    assert len(allowed) >= 2
    for case in allowed:
        assert case.wrong(case.run(case.layer(), plan), ASM) == 0, case


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((5, 224, 512), plans.asm(192, 256)),
        ((1, 256, 256), plans.asm(256, 256)),
        *(
            pytest.param((5, columns - 32, 512), plans.asm(rows, columns), marks=pytest.mark.slow)
            for rows, columns in ((128, 512), (224, 256), (256, 256))
        ),
    ],
    ids=plans.label,
)
def test_what_the_planner_forbids_does_go_wrong(gpu, monkeypatch, shape, plan):
    assert not asm.allows(Problem(*shape, "mxfp4"), plan)
    monkeypatch.setattr(asm, "allows", lambda problem, plan: True)
    case = Case(*shape)
    with pytest.raises((Fault, AssertionError), match=r"of bytes|disagree|wrong values"):
        assert case.wrong(case.run(case.layer(), plan), ASM) == 0, "wrong values"


def test_without_bias_or_padding_it_writes_the_result_itself(gpu):
    case = Case(33, 128, 256)
    case.run(case.layer(), plans.asm())
    assert [launch.name for launch in gpu.launches[-2:]] == ["quantize_kernel", "aiter_32x128"]


@pytest.mark.parametrize("n", [128, 100])
def test_leading_dimensions(gpu, monkeypatch, n):
    monkeypatch.setattr(planning, "choose", lambda problem, family: plans.asm())
    case = Case(33, n, 256)
    y = case.layer()(case.x.view(3, 11, 256))
    assert y.shape == (3, 11, n) and not case.wrong(y.view(33, n), plans.asm().path)
