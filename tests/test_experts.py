"""The experts' contract, on the CPU and on whatever GPU there is."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from mxfp4_linear import MXFP4Experts, reference
from mxfp4_linear.ops import calls
from tests import oracle
from tests.expert_cases import VARIED, Case, plans_for, run_plan
from weight_tools import quantize
from weight_tools.transforms import apply_blocks, hadamard

SMALL = Case(4, 2, 96, 64, bias=True)


@pytest.mark.parametrize("name", VARIED)
def test_every_path_matches_the_oracle(device, name):
    case = VARIED[name]
    module = case.module(device)
    for m in 1, 7, 300:
        inputs = case.tokens(m, device)
        case.check(module(*inputs), *inputs)
        for plan in plans_for(module, *inputs[:2]):
            case.check(run_plan(module, plan, *inputs), *inputs)


@pytest.mark.parametrize(
    "change",
    [{"activations": "mxfp8"}, {"nonlinearity": "gelu_tanh"}, {"limit": 2}, {"bias": False}],
    ids=str,
)
def test_the_oracle_tells_options_apart(change):
    inputs = SMALL.tokens(3)
    with pytest.raises(AssertionError, match="wrong"):
        SMALL.check(replace(SMALL, **change).module()(*inputs), *inputs)


def test_the_oracle_demands_each_rounding():
    x, ids, weights = SMALL.tokens(3)
    with pytest.raises(AssertionError, match="wrong"):
        SMALL.check(SMALL.module()(x.float(), ids, weights).bfloat16(), x, ids, weights)


def test_the_twin_takes_dequantized_weights():
    module, (x, ids, weights) = SMALL.module(), SMALL.tokens(9)
    pairs = zip(module.dequantize(), (module.up_bias, module.down_bias), strict=True)
    products = [reference.stack_product(stack.__getitem__, bias) for stack, bias in pairs]
    y = reference.experts(x, reference.experts_here(ids, 4), weights, products, module.nonlinearity)
    SMALL.check(y, x, ids, weights)


@pytest.mark.parametrize("nonlinearity", ["silu", "relu2"])
def test_from_weights_rounds_each_expert(device, nonlinearity, monkeypatch):
    monkeypatch.setattr("mxfp4_linear.ops.packing._PIECE_WEIGHTS", 2 * 42 * 70)
    up = torch.randn(5, 21 if nonlinearity == "relu2" else 42, 70, device=device)
    down = torch.randn(5, 21, 70, device=device).mT
    module = MXFP4Experts.from_weights(up, down, nonlinearity=nonlinearity)
    for found, source in zip(module.dequantize(), (up, down), strict=True):
        assert found.dtype == torch.float32
        assert (oracle.numbers(found) == oracle.mxfp4(oracle.numbers(source))).all()


@pytest.mark.parametrize("transform", ["hadamard", (None, "hadamard"), torch.eye(32).flip(0) * 3])
def test_a_transform_is_undone_by_the_weights(device, transform):
    up, down = torch.randn(1, 256, 128, device=device) / 11, torch.randn(1, 128, 128, device=device)
    x, ids = torch.randn(64, 128, device=device), torch.zeros(64, 1, device=device).long()
    gate, other = (x @ up[0].T).chunk(2, 1)
    exact = (torch.nn.functional.silu(gate) * other) @ down[0].T
    module = MXFP4Experts.from_weights(up, down, activations="bf16", transform=transform)
    assert module.down_transform is not None
    assert (module(x, ids, ids + 1.0) - exact).norm() < 0.25 * exact.norm()


def test_leading_dimensions_strides_and_dtypes(device):
    module, (x, ids, weights) = SMALL.module(device), SMALL.tokens(6, device)
    expected = module(x, ids, weights)
    assert torch.equal(module(*(t.view(2, 3, -1) for t in (x, ids, weights))).view(6, -1), expected)
    assert torch.equal(module(*(t.T.contiguous().T for t in (x, ids, weights))), expected)
    for one in 1, slice(1, 2):
        SMALL.check(module(x[one], ids[one], weights[one]), x[one], ids[one], weights[one])
    for index, real in (torch.int64, torch.bfloat16), (torch.int8, torch.float64):
        assert torch.equal(module(x, ids.to(index), weights.to(real)), expected)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(module(x.float(), ids, weights), expected)


@pytest.mark.parametrize("m", [16, 29])
def test_long_inputs_are_cut_into_launches(device, m, monkeypatch):
    monkeypatch.setattr(calls, "LAUNCH_ELEMENTS", 2 * 9 * (96 + 256))
    calls.forget()
    inputs = SMALL.tokens(m, device)
    SMALL.check(SMALL.module(device)(*inputs), *inputs)
    calls.forget()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_batch_invariance(device, dtype):
    case = Case(4, 2, 640, 384, dtype=dtype, batch_invariant=True)
    module, (x, ids, weights) = case.module(device), case.tokens(400, device)
    x, weights = torch.randn_like(x), torch.rand_like(weights)
    whole = module(x, ids, weights)
    for m in 1, 9, 40, 130:
        assert torch.equal(module(x[-m:], ids[-m:], weights[-m:]), whole[-m:])


def test_only_packed_weights_stay_in_memory(device):
    module = Case(4, 2, 512, 256).module(device)
    held = [*module.buffers(), *filter(torch.is_tensor, vars(module).values())]
    assert sum(t.untyped_storage().nbytes() for t in held) < 4 * 3 * 512 * 256 * 0.54


def test_the_state_dict_is_plain_and_moves_between_devices(device):
    case = replace(SMALL, activations="mxfp8", transform=True)
    state = load(save(case.module(device).state_dict()))
    assert state["mxfp4_format"].tolist() == [1, 4, 96, 64, 0, 1, 1, 1]
    assert {name: (*t.shape,) for name, t in state.items() if name != "mxfp4_format"} == {
        "up_packed": (4, 128, 48),
        "up_scale": (4, 128, 3),
        "up_bias": (4, 128),
        "up_transform": (32, 32),
        "down_packed": (4, 96, 32),
        "down_scale": (4, 96, 2),
        "down_bias": (4, 96),
        "down_transform": (32, 32),
    }
    for target in "cpu", device:
        shapes = (4, 128, 96), (4, 96, 64), (4, 128), (4, 96)
        other = MXFP4Experts.from_weights(*(torch.zeros(shape, device=target) for shape in shapes))
        storage = other.up_codes.data_ptr()
        other.load_state_dict(state)
        inputs = case.tokens(5, target)
        case.check(other(*inputs), *inputs)
        assert other.up_codes.data_ptr() == storage


def test_a_version_1_state_dict_opens():
    def codes(*first_bytes):
        return torch.tensor([[[byte] + [0] * 15 for byte in first_bytes]], dtype=torch.uint8)

    state = {
        "mxfp4_format": torch.tensor([1, 1, 2, 1, 3, 0, 0, 0]),
        "up_packed": codes(0xA3),  # 1.5 and -1
        "up_scale": torch.tensor([[[128]]], dtype=torch.uint8),
        "down_packed": codes(0x02, 0x0C),  # 1; -2
        "down_scale": torch.tensor([[[127], [126]]], dtype=torch.uint8),
    }
    module = MXFP4Experts.from_weights(
        torch.ones(1, 1, 2), torch.ones(1, 2, 1), nonlinearity="relu2"
    )
    module.load_state_dict(state)
    y = module(torch.tensor([[2.0, 1.0]]), torch.tensor([[0]]), torch.tensor([[0.5]]))
    assert y.tolist() == [[8, -8]]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("mxfp4_format", torch.tensor([2]), "format version 1, not 2"),
        ("mxfp4_format", torch.tensor([1, 4, 96, 64, 1, 0, 0, 0]), r"is \[4, 96, 64, 1\], the"),
        ("mxfp4_format", torch.tensor([1, 4, 96, 64, 0, 0, 0, 1]), "down_transform, which"),
        ("down_scale", torch.full((4, 96, 2), 255, dtype=torch.uint8), "down weight holds non-"),
        ("up_transform", torch.full((32, 32), torch.inf), "transform holds non-finite"),
    ],
)
def test_a_bad_state_dict_is_refused_and_nothing_is_lost(key, value, message):
    module, inputs = SMALL.module(), SMALL.tokens(2)
    other = {
        name: t if name == "mxfp4_format" else t.flip(0) for name, t in module.state_dict().items()
    }
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(other | {key: value})
    SMALL.check(module(*inputs), *inputs)


def test_moves_copies_and_casts(device):
    module, inputs, file = SMALL.module(), SMALL.tokens(3, device), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    empty = copy.deepcopy(module).to("meta")
    empty.load_state_dict({k: t.to(device) for k, t in module.state_dict().items()}, assign=True)
    for moved in (
        copy.deepcopy(module).to(device),
        torch.load(file, device, weights_only=False),
        empty,
    ):
        SMALL.check(moved.float()(*inputs), *inputs)
        SMALL.check(moved.cpu()(*SMALL.tokens(3)), *SMALL.tokens(3))


def test_compiles_to_one_op_for_every_token_count(device):
    module, graphs = SMALL.module(device), []

    def recording(graph, inputs):
        graphs.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
        return graph

    compiled = torch.compile(module, backend=recording, fullgraph=True, dynamic=True)
    for m in 3, 30, 200:
        inputs = SMALL.tokens(m, device)
        SMALL.check(compiled(*inputs), *inputs)
    assert graphs == [["mxfp4_linear.experts.default"]]
    operands = *inputs, None, *module.packed.flatten()
    torch.library.opcheck(torch.ops.mxfp4_linear.experts.default, operands)


@pytest.mark.slow
def test_inductor_takes_the_op(device):
    inputs = SMALL.tokens(5, device)
    SMALL.check(torch.compile(SMALL.module(device), fullgraph=True)(*inputs), *inputs)


@pytest.mark.parametrize(
    ("nonlinearity", "function", "options"),
    [
        ("silu", lambda g, u: g * g.sigmoid() * u, {"transform": "hadamard"}),
        ("silu", lambda g, u: g * g.sigmoid() * u, {"weights_on_input": True}),
        ("gelu_tanh", lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u, {}),
        (
            "swiglu_oai",
            lambda g, u: (g := g.clamp(max=7)) * (1.702 * g).sigmoid() * (u.clamp(-7, 7) + 1),
            {},
        ),
        ("relu2", lambda u: u.relu() ** 2, {}),
    ],
)
def test_gradients_are_those_of_plain_torch(device, nonlinearity, function, options):
    halves, on_input = 1 if nonlinearity == "relu2" else 2, "weights_on_input" in options
    stacks = torch.randn(3, 32 * halves, 64), torch.randn(3, 64, 32)
    biases = [torch.randn(stack.shape[:2]) for stack in stacks]
    module = MXFP4Experts.from_weights(*stacks, *biases, nonlinearity, "bf16", **options)
    up, down = (
        apply_blocks(w, hadamard()) if "transform" in options else w for w in module.dequantize()
    )
    ids = torch.tensor([[0, 2], [1, -1], [2, 2], [-1, 1]])[:, : 1 if on_input else 2]
    x, weights = torch.randn(4, 64, requires_grad=True), torch.rand(ids.shape, requires_grad=True)
    rows = x[:, None] * (weights[..., None] if on_input else torch.ones(*ids.shape, 1))
    sums = torch.einsum("tsh,tsnh->tsn", rows, up[ids]) + biases[0][ids]
    terms = torch.einsum("tsi,tshi->tsh", function(*sums.chunk(halves, -1)), down[ids])
    factors = (ids >= 0) * (1 if on_input else weights)
    twin, upstream = ((terms + biases[1][ids]) * factors[..., None]).sum(1), torch.randn(4, 64)
    y = module.to(device)(x.to(device), ids.to(device), weights.to(device)).cpu()
    got, want = (torch.autograd.grad(each, (x, weights), upstream) for each in (y, twin))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-2)


UP, DOWN = torch.ones(2, 64, 32), torch.ones(2, 32, 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nonlinearity": "swiglustep"}, "unknown nonlinearity 'swiglustep'"),
        ({"nonlinearity": "relu2"}, r"up \[E, I, H\] and down \[E, H, I\], not \[2, 64, 32\]"),
        ({"down": DOWN[0]}, r"up \[E, 2I, H\]"),
        ({"up": UP[:0], "down": DOWN[:0]}, "1 to 4,096 experts, not 0"),
        ({"up": UP[:, :0], "down": DOWN[..., :0]}, "K=0 is out of range"),
        ({"up_bias": torch.ones(2, 32)}, r"up_bias must be \[2, 64\]"),
        ({"down": DOWN * torch.nan}, "down weight holds non-finite"),
        ({"limit": -1}, "limit must be positive"),
        ({"nonlinearity": "gelu_tanh", "alpha": 2}, "takes no alpha"),
        ({"activations": "fp4"}, "unknown activations"),
        ({"transform": torch.eye(64)}, "does not divide the width 32"),
    ],
)
def test_bad_weights_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MXFP4Experts.from_weights(**{"up": UP, "down": DOWN} | arguments)


def test_bad_calls_are_named():
    module, (x, ids, weights) = SMALL.module(), SMALL.tokens(3)
    for message, inputs in {
        "width 96": (x[:, :95], ids, weights),
        r"both be \[3, 'top_k'\], not \[2, 2\]": (x, ids[:2], weights[:2]),
        "ids must hold integers": (x, weights, weights),
        "must be floating point": (x, ids, ids),
        "not int32": (x.int(), ids, weights),
        "1 to 64 of these experts, not 0": (x, ids[:, :0], weights[:, :0]),
        "one entry for each expert": (x, ids, weights, ids),
        "expert map must hold integers": (x, ids, weights, torch.ones(4, dtype=torch.bool)),
    }.items():
        with pytest.raises(ValueError, match=message):
            module(*inputs)
    with pytest.raises(ValueError, match="one expert a token, not 2"):
        replace(SMALL, weights_on_input=True).module()(x, ids, weights)
    with pytest.raises(TypeError, match="from_weights"):
        MXFP4Experts(UP, quantize(DOWN))
