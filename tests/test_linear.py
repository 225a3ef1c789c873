"""The layer's contract, on the CPU and on whatever GPU there is."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, load_model, save, save_model

from mxfp4_linear import MXFP4Linear
from tests import oracle

ACTIVATIONS = ["bf16", "mxfp4", "mxfp8"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def make(n, k, device="cpu", dtype=torch.bfloat16, bias=True, **options):
    """A layer, and a check of its results that knows only the unquantized linear."""
    linear = torch.nn.Linear(k, n, bias, device, dtype).requires_grad_(False)
    linear.weight.normal_().mul_(torch.exp2(torch.randint(-9, -3, (n, 1), device=device)))
    layer, weight = (
        MXFP4Linear.from_linear(linear, **options),
        oracle.mxfp4(oracle.numbers(linear.weight)),
    )

    def check(y, x):
        oracle.assert_linear(y, x, weight, linear.bias, layer.activations)

    return layer, check


def tokens(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(*shape, device=device).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize(("n", "k", "bias"), [(200, 1096, True), (13, 75, False)])
def test_matches_the_oracle(device, dtype, activations, n, k, bias):
    layer, check = make(n, k, device, dtype, bias, activations=activations)
    for m in 1, 19, 300:
        x = tokens(m, k, device=device, dtype=dtype)
        check(layer(x), x)


def test_the_oracle_tells_activations_apart():
    layer, check = make(40, 256, activations="mxfp8")
    other = MXFP4Linear(layer.quantized_weight(), layer.bias, activations="bf16")
    x = tokens(3, 256)
    with pytest.raises(AssertionError, match="wrong"):
        check(other(x), x)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (12, 640), (33, 3696), (576, 32)])
def test_every_small_m(device, n, k):
    layer, check = make(n, k, device)
    for m in range(71):
        x = tokens(m, k, device=device)
        check(layer(x), x)


def test_leading_dimensions_strides_and_alignment(device):
    layer, check = make(24, 96, device)
    whole = tokens(4, 6, 200, device=device)
    for x in (
        whole[0, 0, :96],
        whole[..., :96],
        whole[..., 3:195:2],
        whole[:, :, :96].transpose(0, 1),
        whole.flatten()[1 : 1 + 5 * 96].view(5, 96),
        whole[0, :1, :96].expand(7, 96),
        whole[:0, :, :96],
        whole.view(96, 50).T,
    ):
        check(layer(x), x)


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_fresh_memory_full_of_nans_does_no_harm(device, activations, monkeypatch):
    def poisoning(allocate):
        def poisoned(*arguments, **keywords):
            tensor = allocate(*arguments, **keywords)
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return poisoned

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
    layer, check = make(70, 2900, device, activations=activations)
    for m in 1, 33, 257:
        x = tokens(m, 2900, device=device)
        check(layer(x), x)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("m", [4, 100])
def test_a_non_finite_input_spoils_its_own_row_only(device, activations, m):
    layer, _ = make(48, 200, device, activations=activations)
    x = tokens(m, 200, device=device)
    clean = layer(x)
    x[1, 0], x[2, 199] = float("nan"), float("inf")
    y = layer(x)
    assert not y[1:3].isfinite().any()
    assert torch.equal(y[0], clean[0]) and torch.equal(y[3:], clean[3:])


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_activations_round_to_the_codecs_values(device, activations):
    identity = torch.nn.Linear(32, 32, bias=False, device=device)
    torch.nn.init.eye_(identity.weight)
    layer = MXFP4Linear.from_linear(identity, activations)
    maxima = 1.0, 1.7421875, 1.75, 448.0, 450.0, 2.0**-90, 1.9921875 * 2.0**100
    x = torch.cat([oracle.blocks_under(amax) for amax in maxima])
    expected = getattr(oracle, activations)(oracle.numbers(x))
    assert (oracle.numbers(layer(x.to(device))) == expected).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_batch_invariance(device, dtype):
    layer, check = make(320, 4096, device, dtype, batch_invariant=True)
    x = tokens(600, 4096, device=device, dtype=dtype)
    whole = layer(x)
    check(whole, x)
    for m in 1, 9, 40, 130:
        assert torch.equal(layer(x[-m:]), whole[-m:])


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(32, 32), (12, 32, 32), (3, 128, 128), (96, 4, 4), (16, 16)])
def test_a_transform_precedes_quantization(device, activations, shape):
    # With these values fp32 sums are exact, so their order cannot flip a code.
    matrices = torch.randint(-1, 2, shape) / 8 + 2 * torch.eye(shape[-1])
    linear = torch.nn.Linear(384, 40, device=device, dtype=torch.bfloat16)
    layer = MXFP4Linear.from_linear(linear, activations, transform=matrices)
    for m in 3, 70:
        x = (tokens(m, 384, device=device) * 16).round() / 16
        weight = oracle.numbers(layer.dequantize())
        oracle.assert_linear(layer(x), x, weight, linear.bias, activations, matrices)
        assert (layer(x) - linear(x)).float().norm() < 0.25 * linear(x).float().norm()


def test_hadamard_is_sylvesters_matrix_on_both_sides(device):
    signs = [[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]
    hadamard = torch.tensor(signs, dtype=torch.float64) / 32**0.5
    linear = torch.nn.Linear(256, 64, device=device)
    layer = MXFP4Linear.from_linear(linear, "bf16", transform="hadamard")
    weight = oracle.mxfp4(oracle.transformed(linear.weight, hadamard))
    assert (oracle.numbers(layer.dequantize()) == weight).all()
    x = tokens(5, 256, device=device, dtype=torch.float32)
    oracle.assert_linear(layer(x), x, weight, linear.bias, transform=hadamard)


@pytest.mark.parametrize(("n", "k"), [(70, 300), (1, 1), (256, 512)])
def test_dequantize_gives_the_rounded_weight(device, n, k):
    linear = torch.nn.Linear(k, n, device=device)
    weight = MXFP4Linear.from_linear(linear).dequantize()
    assert weight.dtype == torch.float32
    assert (oracle.numbers(weight) == oracle.mxfp4(oracle.numbers(linear.weight))).all()


def test_only_packed_weights_stay_in_memory(device):
    layer, _ = make(1024, 2048, device, bias=False)
    layer(tokens(2, 2048, device=device))
    held = [*layer.buffers(), *layer.parameters(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(t.untyped_storage().nbytes() for t in held) < 1024 * 2048 * 0.54


def test_the_state_dict_is_plain_and_moves_between_devices(device):
    layer, check = make(50, 100, device)
    state = load(save(layer.state_dict()))
    assert {name: (*t.shape,) for name, t in state.items()} == {
        "mxfp4_format": (5,),
        "weight_packed": (50, 64),
        "weight_scale": (50, 4),
        "bias": (50,),
    }
    for target in "cpu", device:
        other, _ = make(50, 100, target)
        storage = other.codes.data_ptr()
        other.load_state_dict(state)
        x = tokens(5, 100, device=target)
        check(other(x), x)
        assert other.codes.data_ptr() == storage


def test_a_version_1_state_dict_opens():
    state = {
        "mxfp4_format": torch.tensor([1, 1, 2]),
        "weight_packed": torch.tensor([[0xF3] + [0] * 15], dtype=torch.uint8),
        "weight_scale": torch.tensor([[128]], dtype=torch.uint8),
        "bias": torch.tensor([0.5]),
        "transform": torch.tensor([[0.0, 1.0], [1.0, 0.0]]),
    }
    layer, _ = make(1, 2, dtype=torch.float32)
    layer.load_state_dict(state)
    assert layer.dequantize().tolist() == [[3, -12]]
    assert layer(torch.tensor([1.0, 10.0])).tolist() == [18.5]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("mxfp4_format", torch.tensor([3, 4, 40]), "format versions 1 and 2, not 3"),
        ("mxfp4_format", torch.tensor([2, 4, 40, 3, 0]), "activations, number 3, are unknown"),
        ("mxfp4_format", torch.tensor([2, 4, 40, 0, 1]), "made for a transform"),
        ("transform", torch.full((8, 8), torch.nan), "transform holds non-finite"),
        ("mxfp4_format", torch.tensor([1, 4, 41]), r"stored weight is \[4, 41\]"),
        ("weight_scale", torch.full((4, 2), 255, dtype=torch.uint8), "non-finite"),
        ("weight_packed", torch.zeros(4, 20, dtype=torch.uint8), r"must be uint8 \[4, 32\]"),
    ],
)
def test_a_bad_state_dict_is_refused_and_nothing_is_lost(key, value, message):
    layer, check = make(4, 40)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(make(4, 40)[0].state_dict() | {key: value})
    x = tokens(2, 40)
    check(layer(x), x)


def test_a_stored_version_1_state_dict_gives_what_it_gave():
    state = load_file(Path(__file__).with_name("stored_state_dicts") / "linear-v1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    layer, _ = make(10, 64, dtype=torch.float32, activations="mxfp8")
    layer.load_state_dict(state)
    torch.testing.assert_close(layer(x), y)


def test_only_a_layer_on_auto_takes_the_stored_activations(device):
    automatic, explicit = make(8, 64)[0], make(8, 64, activations="bf16")[0]
    x = tokens(3, 64, device=device)
    for activations in "mxfp4", "mxfp8":
        source, check = make(8, 64, activations=activations)
        for layer in automatic, explicit:
            layer.load_state_dict(source.state_dict())
        check(automatic.to(device)(x), x)
        assert (automatic.activations, explicit.activations) == (activations, "bf16")


@pytest.mark.parametrize("n", [64, 70])
def test_safetensors_saves_padded_layers_and_shared_transforms(device, n, tmp_path):
    def model():
        first, second = (make(n, 64, device, transform="hadamard")[0] for _ in range(2))
        second.transform = first.transform
        return torch.nn.ModuleList([first, second])

    saved, loaded, x = model(), model(), tokens(2, 64, device=device)
    save_model(saved, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    assert all(torch.equal(a(x), b(x)) for a, b in zip(saved, loaded, strict=True))


def test_a_memory_format_leaves_the_packed_weight_alone(device):
    layer, check = make(64, 128)
    x = tokens(3, 128, device=device)
    for _ in range(2):  # while it moves, and where it is
        check(layer.to(device, memory_format=torch.channels_last)(x), x)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", ["even", "search"])
def test_torchs_default_dtype_changes_nothing(device, default, rule):
    linear, x = torch.nn.Linear(64, 20, device=device), torch.randn(3, 64, device=device)

    def results():
        layer = MXFP4Linear.from_linear(linear, "mxfp4", rule, "hadamard")
        return layer(x), layer.dequantize(), layer.weight.clone()

    expected = results()
    torch.set_default_dtype(default)
    try:
        found = results()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_input_as_for_nn_linear(device, dtype):
    layer, check = make(8, 64, device, torch.float32)
    x = tokens(3, 64, device=device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        results = layer(x), torch.compile(layer, backend="eager", fullgraph=True)(x)
    for y in results:
        check(y, x.to(dtype))


def test_limits_are_checked_before_any_work(monkeypatch):
    monkeypatch.setattr("mxfp4_linear.linear.quantize", None)
    linear = torch.nn.Linear(64000, 62501, device="meta")
    with pytest.raises(ValueError, match="N=62501, K=64000 is out of range"):
        MXFP4Linear.from_linear(linear)
    with pytest.raises(ValueError, match="unknown activations"):
        MXFP4Linear.from_linear(torch.nn.Linear(8, 8), "fp4")


def test_moves_copies_and_casts(device):
    layer, check = make(40, 96)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict({k: t.to(device) for k, t in layer.state_dict().items()}, assign=True)
    x = tokens(3, 96, device=device)
    for moved in (
        copy.deepcopy(layer).to(device),
        torch.load(file, device, weights_only=False),
        empty,
    ):
        check(copy.deepcopy(moved)(x), x)
        check(moved.float()(x), x)
        check(moved.cpu()(x.cpu()), x.cpu())
    rotated = MXFP4Linear.from_linear(torch.nn.Linear(64, 8), transform="hadamard").half()
    assert (rotated.bias.dtype, rotated.transform.dtype) == (torch.float16, torch.float32)


def test_compiles_to_one_op_for_every_token_count(device):
    layer, check = make(40, 96, device)
    graphs = []

    def recording(graph, inputs):
        graphs.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
        return graph

    compiled = torch.compile(layer, backend=recording, fullgraph=True, dynamic=True)
    for m in 2, 30, 500:
        x = tokens(m, 96, device=device)
        check(compiled(x), x)
    assert graphs == [["mxfp4_linear.linear.default"]]
    operands = x, *layer.packed.flatten()
    torch.library.opcheck(torch.ops.mxfp4_linear.linear.default, operands)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activations", ["bf16", "mxfp4"])
def test_gradients_pass_straight_through_the_rounding(device, compiled, activations):
    matrices = torch.eye(32) + 0.1 * torch.randn(2, 32, 32)
    layer = MXFP4Linear.from_linear(torch.nn.Linear(64, 24), activations, transform=matrices)
    weight = layer.dequantize() @ torch.block_diag(*matrices)
    layer.to(device).bias.requires_grad_()
    x, upstream = torch.randn(2, 3, 64, device=device, requires_grad=True), torch.randn(2, 3, 24)
    y = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(x)
    with torch.no_grad():
        assert torch.equal(y, layer(x))
    y.backward(upstream.to(device))
    torch.testing.assert_close(x.grad.cpu(), upstream @ weight)
    torch.testing.assert_close(layer.bias.grad.cpu(), upstream.sum((0, 1)))


def test_mistakes_are_named():
    layer, _ = make(8, 32)
    with pytest.raises(ValueError, match=r"width 32 .* shape \[2, 31\]"):
        layer(tokens(2, 31))
    with pytest.raises(ValueError, match="not int64"):
        layer(torch.ones(2, 32, dtype=torch.int64))
    with pytest.raises(ValueError, match="unknown activations 'fp4'"):
        make(8, 32, activations="fp4")
    with pytest.raises(ValueError, match="unknown transform 'rotate'"):
        make(8, 32, transform="rotate")
    with pytest.raises(ValueError, match="does not divide the width 40"):
        make(8, 40, transform="hadamard")
    with pytest.raises(ValueError, match="singular"):
        make(8, 32, transform=torch.ones(4, 4))
    with pytest.raises(TypeError, match="from_linear"):
        MXFP4Linear(torch.ones(8, 32))
    linear = torch.nn.Linear(32, 8)
    linear.weight.data[3, 3] = float("inf")
    with pytest.raises(ValueError, match="weight holds non-finite"):
        MXFP4Linear.from_linear(linear)


@pytest.mark.gpu
def test_an_input_on_another_device_is_named():
    with pytest.raises(ValueError, match="input is on cpu but the layer is on cuda:0"):
        make(8, 32, "cuda")[0](tokens(2, 32))


def test_the_automatic_choice_is_logged_once(notices):
    make(8, 32), make(16, 32)
    assert [r.message for r in notices.records if "auto" in r.message] == [
        "activations='auto' is 'bf16' on cpu"
    ]
