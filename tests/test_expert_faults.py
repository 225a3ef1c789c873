"""Faults that users of other expert kernels have reported, each as a case for ours."""

import itertools

import numpy as np
import pytest
import torch

from mxfp4_linear import MXFP4Experts
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.ops import packing
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from tests import oracle
from tests.expert_cases import Case, plans_for, run_plan
from weight_tools import quantize

CASE = Case(4, 2, 96, 64, bias=True)


def on_every_path(module, *inputs):
    plans = plans_for(module, *inputs[:2], *inputs[3:])
    return [module(*inputs), *(run_plan(module, plan, *inputs) for plan in plans)]


def exact_weights(*shape, device="cpu"):
    """Values that MXFP4 holds exactly, however their blocks are cut."""
    return (torch.randint(-2, 3, shape) / 16).to(device)


@pytest.mark.parametrize(
    ("intermediate", "cuts"), [(704, (0, 192, 384, 576, 704)), (96, (0, 32, 64, 96))]
)
def test_shards_of_whole_blocks_add_up_to_one_ranks_result(device, intermediate, cuts):
    up, down = torch.randn(3, 2, intermediate, 64) / 8, torch.randn(3, 64, intermediate)
    x, ids, weights = Case(3, 2, 64, 32, dtype=torch.float32).tokens(5, device)

    def rank(columns):
        stacks = up[:, :, columns].flatten(1, 2).to(device), down[..., columns].to(device)
        return MXFP4Experts.from_weights(*stacks, activations="bf16")(x, ids, weights)

    shards = sum(rank(slice(first, last)) for first, last in itertools.pairwise(cuts))
    torch.testing.assert_close(shards, rank(slice(None)), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_stack_over_2_gib_reaches_its_last_expert():
    case, count = Case(1, 1, 2048, 1024), 2100
    alone = case.module("cuda").packed

    def behind_zeros(weight):
        codes, scales = (t.new_zeros(count, *t.shape[1:]) for t in weight[:2])
        codes[-1], scales[-1] = weight.codes[0], weight.scales[0]
        return weight._replace(codes=codes, scales=scales)

    stack = alone._replace(up=behind_zeros(alone.up), down=behind_zeros(alone.down))
    assert stack.up.codes.nbytes > 2**32
    for m in 1, 100:
        x, ids, weights = case.tokens(m, "cuda")
        y = experts_op.experts(x, ids.where(ids < 0, count - 1), weights, stack)
        case.check(y, x, ids, weights)


@pytest.mark.gpu
def test_over_2_31_values_in_all_pairs_reach_the_last_row():
    case = Case(4, 8, 4096, 32)
    inputs = case.tokens(64, "cuda")
    repeats = 2**31 // (64 * 8 * 4096) + 1
    y = case.module("cuda")(*(t.repeat(repeats, 1) for t in inputs))
    case.check(y[:64], *inputs)
    case.check(y[-64:], *inputs)


@pytest.mark.parametrize("nonlinearity", ["swiglu_oai", "relu2"])
@pytest.mark.parametrize("activations", ["bf16", "mxfp4"])
def test_a_row_of_nans_with_repeated_ids_spoils_only_itself(device, nonlinearity, activations):
    case = Case(4, 4, 96, 64, activations, nonlinearity=nonlinearity)
    x, ids, weights = case.tokens(40, device)
    x[0], ids[:] = torch.nan, 0
    for y in on_every_path(case.module(device), x, ids, weights):
        assert y[0].isnan().all()
        case.check(y[1:], x[1:], ids[1:], weights[1:])


@pytest.mark.parametrize("expert_map", [None, [0, 1, 2, 3]])
def test_slots_that_name_no_expert_add_exactly_nothing(device, expert_map):
    module, (x, ids, weights) = CASE.module(device), CASE.tokens(6, device)
    ids = ids.long()
    ids[0], ids[1, 0], ids[2, 1], ids[3, 0] = -1, 4, -7, 2**32 + 1
    weights[(ids < 0) | (ids > 3)] = torch.nan
    x[0] = torch.nan
    expert_map = expert_map and torch.tensor(expert_map, device=device)
    for _ in range(2):
        for size in 2**10, 2**13:  # what the allocator hands out next
            torch.full((size,), torch.nan, device=device)
        for y in on_every_path(module, x, ids, weights, expert_map):
            assert not y[0].any()
            CASE.check(y, x, ids, weights)


def test_an_expert_map_gives_places_and_an_idle_rank_gives_zeros(device):
    module, (x, ids, weights) = CASE.module(device), CASE.tokens(20, device, named=8)
    expert_map = torch.tensor([-1, 2, -1, 0, -1, -1, 3, 1], dtype=torch.int32, device=device)
    for y in on_every_path(module, x, ids, weights, expert_map):
        CASE.check(y, x, ids, weights, expert_map)
    for y in on_every_path(module, x, ids * 0, weights, expert_map):
        assert not y.any()


def test_no_tokens_launch_nothing(device, monkeypatch):
    module = CASE.module(device)
    monkeypatch.setattr("mxfp4_linear.planning.experts.choose", None)
    assert module(*CASE.tokens(0, device)).shape == (0, 96)


def test_the_clamp_spares_only_a_negative_gate(device):
    signs = torch.tensor([[1, 1, -1, -1], [1, -1, 1, -1]], device=device)
    up, down = torch.zeros(1, 8, 4, device=device), torch.eye(4, device=device)[None]
    options = {"activations": "bf16", "limit": 10, "alpha": 0.01}
    module = MXFP4Experts.from_weights(up, down, 50.0 * signs.view(1, 8), **options)
    gate, other = np.array([10, 10, -50, -50]), np.array([10, -10, 10, -10])
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for y in on_every_path(module, torch.zeros(1, 4, device=device), ids, ids + 1.0):
        np.testing.assert_allclose(y[0].cpu(), gate / (1 + np.exp(-0.01 * gate)) * other, 1e-5)


def test_gpt_oss_rows_and_biases_give_transformers_result(device):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    config = GptOssConfig(hidden_size=64, intermediate_size=40, num_local_experts=3)
    config._experts_implementation = "eager"
    theirs = GptOssExperts(config).requires_grad_(False)
    for name, parameter in theirs.named_parameters():
        parameter.copy_(exact_weights(*parameter.shape) * (37 if "bias" in name else 8))

    def gate_first(alternating):
        return torch.cat((alternating[:, 0::2], alternating[:, 1::2]), dim=1)

    up, up_bias = gate_first(theirs.gate_up_proj.mT), gate_first(theirs.gate_up_proj_bias)
    stacks = up, theirs.down_proj.mT, up_bias, theirs.down_proj_bias
    module = MXFP4Experts.from_weights(*stacks, "swiglu_oai", "bf16").to(device)
    x, (weights, ids) = torch.randn(9, 64), torch.rand(9, 3).topk(2)
    for y in on_every_path(module, x.to(device), ids.to(device), weights.to(device)):
        torch.testing.assert_close(y.cpu(), theirs(x, ids, weights), rtol=1e-4, atol=1e-3)


def test_the_down_bias_is_weighted(device):
    up, down = torch.randn(2, 64, 32, device=device), torch.zeros(2, 32, 32, device=device)
    module = MXFP4Experts.from_weights(up, down, None, torch.ones(2, 32))
    route = torch.tensor([[0, 1]], device=device), torch.tensor([[0.5, 0.25]], device=device)
    for y in on_every_path(module, torch.randn(1, 32, device=device), *route):
        assert (y == 0.75).all()


def test_a_weight_on_the_input_is_used_once(device):
    plain = Case(4, 1, 96, 64, bias=True)
    module = Case(4, 1, 96, 64, bias=True, weights_on_input=True).module(device)
    x, ids, weights = plain.tokens(5, device)
    for y in on_every_path(module, x, ids, torch.full_like(weights, 0.5)):
        plain.check(y, x / 2, ids, torch.ones_like(weights))


@pytest.mark.parametrize("m", [3, 150])
def test_bits_follow_neither_the_run_nor_the_order_of_tokens(device, m):
    case = Case(4, 3, 256, 128)
    module, (x, ids, weights) = case.module(device), case.tokens(m, device)
    x, weights = torch.randn_like(x), torch.rand_like(weights)
    first = module(x, ids, weights)
    for _ in range(100 if device == "cuda" else 10):
        order = torch.randperm(m, device=device)
        assert torch.equal(module(x[order], ids[order], weights[order]), first[order])


def test_swapping_two_experts_in_place_leaves_nothing_behind(device):
    sizes = torch.tensor([2.0**10, 2.0**-10, 1], device=device)[:, None, None]
    up, down = (exact_weights(3, n, 64, device=device) * sizes for n in (128, 64))
    packed = packing.pack_experts(quantize(up), quantize(down), Nonlinearity.named("silu"))
    x, ids, weights = Case(3, 1, 64, 64).tokens(12, device)
    before = experts_op.experts(x, ids, weights, packed)
    for tensor in *packed.up[:2], *packed.down[:2]:
        rows = tensor.view(3, -1)
        rows[[0, 1]] = rows[[1, 0]]
    swapped = torch.tensor([1, 0, 2, -1], device=device)[ids]
    assert torch.equal(experts_op.experts(x, swapped, weights, packed), before)
    assert np.isfinite(oracle.numbers(before)).all()


@pytest.mark.parametrize("on_input", [False, True])
def test_the_inputs_are_left_alone(device, on_input):
    case = Case(4, 1, 96, 64, weights_on_input=on_input)
    inputs = case.tokens(5, device)
    for y in on_every_path(case.module(device), *inputs):
        assert y.untyped_storage().data_ptr() != inputs[0].untyped_storage().data_ptr()
    assert all(map(torch.equal, inputs, case.tokens(5, device)))


def test_every_small_batch(device):
    module = CASE.module(device)
    for m in range(1, 66):
        inputs = CASE.tokens(m, device)
        CASE.check(module(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 200])
def test_one_graph_replays_with_new_routing(m):
    module, inputs, graph = CASE.module("cuda"), CASE.tokens(m, "cuda"), torch.cuda.CUDAGraph()
    module.warm_up(m, CASE.top_k)
    with torch.cuda.graph(graph):
        y = module(*inputs)
    for seed in range(1, 5):
        for old, new in zip(inputs, CASE.tokens(m, "cuda", named=seed, seed=seed), strict=True):
            old.copy_(new)
        graph.replay()
        CASE.check(y, *inputs)
