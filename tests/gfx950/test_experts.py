"""The experts' kernels for gfx950 and gfx942, executed in the emulator."""

import json
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.planning import experts as planning
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS
from tests.expert_cases import VARIED, Case, plans_for, problem_of, run_plan
from tests.gfx950 import experts, stalls
from tests.gfx950.compiled import defects_of
from tests.gfx950.emulation import emulated
from tests.gfx950.faults import misreading_scales

ARCHS = "gfx950", "gfx942"
ACTIVATIONS = "mxfp4", "mxfp8", "bf16"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_sound(gpu):
    for launch in gpu.launches:
        assert not defects_of(launch), launch.constants
        is_decode = launch.is_gluon and launch.constants.get("DECODE", True)
        if is_decode and launch.name != "prefill_kernel" and (figures := stalls.of_gemm(launch)):
            in_one_round = launch.name != "token_kernel" or is_one_round(launch.constants)
            assert not in_one_round or figures["drains"] == figures["lds_writes_in_loop"] == 0


def is_one_round(constants):
    return constants["SLOTS"] >= constants["ROUTING"].top_k


def check_both_paths(arch, case, m, named=None, expert_map=None):
    with emulated(arch, aiter=False) as gpu:
        module, inputs = case.module(), [*case.tokens(m, named=named), expert_map]
        assert module.packed.up.spec.family == arch
        plans = plans_for(module, *inputs[:2], expert_map)
        assert {plan.path for plan in plans} == {PAIRS, GROUPED}
        for plan in plans:
            case.check(run_plan(module, plan, *inputs), *inputs)
    assert_sound(gpu)


@pytest.mark.parametrize(
    ("arch", "activations"),
    [
        ("gfx950", "mxfp4"),
        slow("gfx950", "mxfp8"),
        slow("gfx950", "bf16"),
        slow("gfx942", "mxfp4"),
        slow("gfx942", "mxfp8"),
        ("gfx942", "bf16"),
    ],
)
def test_both_paths_match_behind_an_expert_map(arch, activations):
    case = Case(3, 3, 288, 72, activations, nonlinearity="swiglu_oai", bias=True)
    check_both_paths(arch, case, 6, 5, torch.tensor([2, -1, 0, -1, 1], dtype=torch.int32))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_option(arch, name):
    check_both_paths(arch, VARIED[name], 5)


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["up", "down"])
@pytest.mark.parametrize(
    ("arch", "activations"), [*(("gfx950", each) for each in ACTIVATIONS), ("gfx942", "bf16")]
)
def test_every_tile(arch, activations, projection):
    """On a K that every tile's step divides, once it is padded."""
    sizes = (2000, 24) if projection == "up" else (72, 2000)
    case = Case(2, 6, *sizes, activations, bias=True)
    with emulated(arch, aiter=False) as gpu:
        module, inputs = case.module(), case.tokens(1)
        plans = planning.costs(problem_of(module, *inputs[:2]), module.packed.up.spec.target)
        one_for_each = {(plan.path, getattr(plan, projection)): plan for plan in reversed(plans)}
        for plan in one_for_each.values():
            case.check(run_plan(module, plan, *inputs), *inputs)
    assert_sound(gpu)


@pytest.mark.parametrize("activations", [slow("mxfp4"), "mxfp8", slow("bf16")])
def test_the_tallest_sorted_tiles_spill_nothing_at_a_real_size(activations):
    case = Case(2, 2, 2880, 768, activations, bias=True)
    with emulated(aiter=False) as gpu:
        module, inputs = case.module(), case.tokens(200)
        gpu.sample = lambda launch: 0
        plans = planning.costs(problem_of(module, *inputs[:2]), module.packed.up.spec.target)
        tallest = [plan for plan in plans if plan.up == plan.down and plan.up.block_m == 128]
        for plan in tallest:
            run_plan(module, plan, *inputs)
    assert tallest
    assert_sound(gpu)


@pytest.mark.parametrize(
    ("arch", "activations"),
    [("gfx950", "mxfp4"), slow("gfx950", "mxfp8"), slow("gfx950", "bf16"), slow("gfx942", "bf16")],
)
def test_one_token_takes_two_launches(arch, activations, capsys):
    with pytest.raises(SystemExit, match="False"):
        experts.main(["1", "4", "2", "256", "64", "--device", arch, "--activations", activations])
    result = json.loads(capsys.readouterr().out)
    assert (result["matches"], result["launches"]) == (True, 2)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_batch_invariance(arch):
    case = replace(VARIED["mxfp8"], batch_invariant=True)
    with emulated(arch, aiter=False):
        module, (x, ids, weights) = case.module(), case.tokens(100)
        x, weights = torch.randn_like(x), torch.rand_like(weights)
        assert torch.equal(module(x[-2:], ids[-2:], weights[-2:]), module(x, ids, weights)[-2:])


@pytest.mark.parametrize("kernel", ["token_kernel", slow("grouped_kernel")])
def test_a_wrong_kernel_is_caught_at_load_and_the_portable_one_runs(notices, kernel):
    case = Case(2, 2, 64, 32, "mxfp4")
    with emulated(aiter=False, tamper=misreading_scales(lambda launch: launch.name == kernel)):
        module, inputs = case.module(), case.tokens(2)
        assert module.packed.up.spec.family == "portable"
        with pytest.MonkeyPatch.context() as patch:  # the portable kernels want a GPU's tensors
            patch.setattr("mxfp4_linear.ops.calls.require_device", lambda *operands: None)
            case.check(module(*inputs), *inputs)
    assert "the kernels for experts failed their check" in notices.text
