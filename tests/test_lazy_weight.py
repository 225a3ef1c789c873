"""`layer.weight`, as model code for nn.Linear uses it."""

import copy
import pickle

import pytest
import torch
from torch import nn

from mxfp4_linear import MXFP4Linear
from tests import oracle


def exact_linear(n=24, k=64, device="cpu", dtype=torch.float32):
    """An nn.Linear whose weight MXFP4 holds exactly."""
    linear = nn.Linear(k, n, device=device, dtype=dtype).requires_grad_(False)
    linear.weight.copy_(torch.from_numpy(oracle.mxfp4(oracle.numbers(linear.weight))))
    return linear


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


def test_asking_what_it_is_dequantizes_nothing(device, monkeypatch, mode, notices):
    linear = exact_linear(device=device, dtype=torch.float16)
    layer = MXFP4Linear.from_linear(linear, "bf16")
    monkeypatch.setattr(MXFP4Linear, "dequantize", None)
    weight = layer.weight
    assert isinstance(weight, torch.Tensor) and not weight.requires_grad
    assert (weight.dtype, weight.device) == (torch.float16, linear.weight.device)
    assert (weight.shape, weight.T.shape, weight.data[2:5].shape) == ((24, 64), (64, 24), (3, 64))
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert "weight" not in {*layer.state_dict(), *dict(layer.named_parameters())}
    assert not notices.records


def test_its_values_are_the_matrix_and_their_use_is_logged_once(device, mode, notices):
    linear = exact_linear(device=device)
    layer, x = MXFP4Linear.from_linear(linear, "bf16"), torch.randn(64, 3, device=device)
    for use in (
        lambda w: w @ x,
        lambda w: nn.functional.linear(x.T, w),
        lambda w: w.T.reshape(-1)[5:70],
        lambda w: torch.cat(w.chunk(2), 1).half(),
        lambda w: w.view(torch.int32) + 0,
        lambda w: torch.tensor(w.tolist()),
        lambda w: pickle.loads(pickle.dumps(copy.deepcopy(w))),
    ):
        assert torch.equal(use(layer.weight), use(linear.weight))
    (message,) = notices.messages
    assert "slower path" in message


def test_a_transform_is_folded_back(device):
    matrices = torch.eye(32) + torch.randn(2, 32, 32) / 16
    layer = MXFP4Linear.from_linear(exact_linear(device=device), "bf16", transform=matrices)
    x = torch.randn(5, 64, device=device)
    torch.testing.assert_close(x @ layer.weight.T + layer.bias, layer(x))


def test_multihead_attention_reads_it(mode):
    attention, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(2, 5, 64)
    attention.out_proj = exact_linear(64, 64)
    expected = attention(x, x, x)[0]
    attention.out_proj = MXFP4Linear.from_linear(attention.out_proj)
    torch.testing.assert_close(attention(x, x, x)[0], expected)


WRITES = {
    "div_": lambda m, new: m.weight.div_(8),
    "/=": lambda m, new: setattr(m, "weight", m.weight.__itruediv__(4)),
    "data.mul_": lambda m, new: m.weight.data.mul_(-2),
    "copy_": lambda m, new: m.weight.copy_(new),
    "data =": lambda m, new: setattr(m.weight, "data", new),
    "assignment": lambda m, new: setattr(m, "weight", nn.Parameter(new)),
    "a row": lambda m, new: m.weight.__setitem__(3, new[0]),
    "a view of a view": lambda m, new: m.weight.detach().T[:32].unbind(1)[2].zero_(),
    "a mask": lambda m, new: m.weight.__setitem__(new > 0, 0.0),
    "out=": lambda m, new: torch.neg(new, out=m.weight),
    "a list": lambda m, new: torch._foreach_mul_([m.weight], 2.0),
    "init": lambda m, new: nn.init.constant_(m.weight, 0.75),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_effect(device, mode, write):
    linear, new = exact_linear(device=device), exact_linear(device=device).weight.data
    layer, x = MXFP4Linear.from_linear(linear), torch.randn(3, 64, device=device)
    before, address = linear.weight.clone(), layer.codes.data_ptr()
    for module in linear, layer:
        WRITES[write](module, new)
    assert torch.equal(layer.dequantize(), linear.weight) and not torch.equal(linear.weight, before)
    assert layer.codes.data_ptr() == address
    oracle.assert_linear(layer(x), x, oracle.numbers(linear.weight), linear.bias, layer.activations)


def test_under_a_transform_scaling_is_exact_and_other_rows_keep_their_bits():
    matrices = torch.eye(32) + torch.randn(2, 32, 32) / 2
    layer = MXFP4Linear.from_linear(exact_linear(dtype=torch.float16), transform=matrices)
    expected = layer.dequantize() / 2**20
    layer.weight.div_(2**20)
    layer.weight[0] = 0
    expected[0] = 0
    assert torch.equal(layer.dequantize(), expected)


def test_compiled_code_reads_and_writes_it():
    layer, x = MXFP4Linear.from_linear(linear := exact_linear()), torch.randn(3, 64)

    def forward(x):
        layer.weight.div_(2)
        return layer(x.to(layer.weight.dtype)) + x @ layer.weight.T

    torch.testing.assert_close(torch.compile(forward, backend="aot_eager")(x), linear(x))


def test_a_write_that_cannot_be_kept_is_refused():
    layer = MXFP4Linear.from_linear(linear := exact_linear())
    with pytest.raises(ValueError, match="non-finite"):
        layer.weight.div_(0)
    with pytest.raises(ValueError, match="would lose most of it"):
        layer.weight.mul_(1.05)
    with pytest.raises(ValueError, match=r"\[24, 64\], not \[64, 24\]"):
        layer.weight = linear.weight.T
    with pytest.raises(RuntimeError, match="cannot reshape"):
        layer.weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 0
    assert torch.equal(layer.dequantize(), linear.weight)
