import torch

from tests.checkpoints import rounded
from weight_tools import dequantize, quantize
from weight_tools.calibration.gptq import gptq
from weight_tools.calibration.inputs import damped


def correlated(tokens, width):
    mixing = torch.randn(width, width) * torch.logspace(0, -2, width)[:, None]
    return torch.randn(tokens, width) @ mixing * torch.rand(width).exp()


def test_it_beats_rounding_to_nearest_on_correlated_inputs():
    x, weight = correlated(2000, 128), torch.randn(48, 128)
    fitted = dequantize(gptq(weight, damped(x.T @ x)))
    assert (x @ (fitted - weight).T).norm() < 0.6 * (x @ (rounded(weight) - weight).T).norm()


def test_with_independent_inputs_it_is_the_scale_search():
    weight = torch.randn(48, 96)
    assert torch.equal(
        dequantize(gptq(weight, torch.eye(96))), dequantize(quantize(weight, "search"))
    )


def test_zero_weights_and_dead_inputs_stay_finite():
    weight = torch.randn(8, 64)
    weight[:, :32] = 0
    fitted = dequantize(gptq(weight, damped(torch.zeros(64, 64))))
    assert not fitted[:, :32].any() and (fitted - weight).norm() < 0.2 * weight.norm()
