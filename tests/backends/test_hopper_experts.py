"""The experts' kernels for Hopper: compiled on any machine, and executed on a GPU."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton

from mxfp4_linear import backends
from mxfp4_linear.planning import devices
from mxfp4_linear.planning.experts import hopper
from mxfp4_linear.planning.experts_problem import (
    GROUPED,
    PAIRS,
    ExpertsPlan,
    ExpertsProblem,
    Routing,
)
from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from tests.backends.offline import (
    MULTIPLIES,
    activations_for,
    compile_experts,
    main_loop,
    resources,
    tile_name,
)
from tests.expert_cases import VARIED, Case, plans_for, run_plan


def second_like(tile):
    """A tile of one warpgroup serves the first projection only."""
    return tile if tile.warps > 4 else replace(tile, block_n=128, block_k=128, warps=8)


PLANS = [
    *(
        ExpertsPlan(PAIRS, *both)
        for both in zip(itertools.cycle(hopper.PAIR_TILES), hopper.TOKEN_TILES)
    ),
    *(ExpertsPlan(GROUPED, tile, second_like(tile)) for tile in hopper.GROUPED_TILES),
    *(ExpertsPlan(GROUPED, tile, tile) for tile in hopper.FP8_TILES),
]
SAMPLE = PLANS[0], PLANS[len(hopper.TOKEN_TILES)]


def name_of(plan):
    return tile_name(plan.down if plan.path == PAIRS else plan.up)


@pytest.fixture
def on_hopper():
    if backends.detect(torch.device("cuda")).name != "sm90":
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    "plan",
    [plan if plan in SAMPLE else pytest.param(plan, marks=pytest.mark.slow) for plan in PLANS],
    ids=name_of,
)
def test_weights_are_decoded_in_registers_and_nothing_spills(plan):
    gpt_oss = Nonlinearity.named("swiglu_oai")
    sizes = 8, Routing(4, 16, 32), 12296, 12304
    problem = ExpertsProblem(*sizes, activations_for(plan.up), nonlinearity=gpt_oss)
    kernels = compile_experts(problem, plan, bias=True)
    assert len(kernels) == {tiles.DECODE: 2, tiles.PIPELINE: 4, tiles.FP8: 6}[plan.up.path]
    assert [resources(kernel)["STACK"] for kernel in kernels] == [0] * len(kernels)
    gemms = kernels if plan.path == PAIRS else [k for k in kernels if "grouped" in k.name]
    for kernel, tile in zip(gemms, (plan.up, plan.down), strict=True):
        assert kernel.metadata.shared <= tiles.shared_bytes(problem.up.dense, tile)
        opcodes = Counter(text.split()[0].partition(".")[0] for text in main_loop(kernel))
        assert opcodes[MULTIPLIES[tile.path]]
        assert not opcodes.keys() & {"SHFL", "STS"}


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS, ids=name_of)
def test_every_tile_on_ragged_sizes(on_hopper, plan):
    case = Case(24, 3, 2120, 1100, activations_for(plan.up), nonlinearity="swiglu_oai", bias=True)
    module = case.module("cuda")
    few = 129 if plan.up.path == tiles.FP8 else 9
    for m in (3,) if plan.path == PAIRS else (few, 4 * plan.up.block_m):  # every height, in turns
        inputs = case.tokens(m, "cuda")
        y = run_plan(module, plan, *inputs)
        case.check(y, *inputs)
        assert all(torch.equal(run_plan(module, plan, *inputs), y) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [Case(600, 10, 128, 64), Case(1, 1, 1, 1), Case(40, 33, 64, 32)], ids=str
)
def test_extreme_routing(on_hopper, case):
    module = case.module("cuda")
    for m in 2, 700:
        inputs = case.tokens(m, "cuda")
        for plan in plans_for(module, *inputs[:2]):
            case.check(run_plan(module, plan, *inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "relu2 fp16", "transform"])
def test_the_portable_kernels(name, monkeypatch):
    monkeypatch.setattr(backends, "detect", lambda device: devices.PORTABLE)
    case = VARIED[name]
    module = case.module("cuda")
    for m in 3, 400:
        inputs = case.tokens(m, "cuda")
        for plan in plans_for(module, *inputs[:2]):
            case.check(run_plan(module, plan, *inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 100])
def test_a_chain_of_layers_waits_for_its_routing(on_hopper, m):
    """Kernels start before the one before has ended, and scratch memory is used again at once."""
    case = Case(8, 2, 1024, 512)
    module, (x, ids, weights) = case.module("cuda"), case.tokens(m, "cuda")

    def chain(pause):
        y, route = x, ids.clone()
        for _ in range(12):
            y = module(module(y, route, weights).clamp(-2, 2), route, weights).clamp(-2, 2)
            route.copy_(y[:, :8].float().topk(2).indices)
            y = y + x
            pause()
        return y

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected) and y.isfinite().all()


@pytest.mark.gpu
def test_traffic_compiles_nothing_after_warm_up(monkeypatch):
    case, compiled = Case(16, 6, 448, 192), []
    module, inputs = case.module("cuda"), case.tokens(600, "cuda")
    hook = "jit_post_compile_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **about: compiled.append(about["repr"]))
    module.warm_up(600, case.top_k)
    assert compiled
    compiled.clear()
    for m in range(1, 601):
        module(*(tensor[:m] for tensor in inputs))
    assert not compiled
