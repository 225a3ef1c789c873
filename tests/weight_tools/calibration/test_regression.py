import pytest
import torch

from weight_tools.calibration.regression import Regression


def change_for(x, exact, miss):
    regression = Regression(torch.zeros(miss.shape[1], x.shape[1]))
    for half in range(2):
        regression.add(half, *(tensor.chunk(2)[half] for tensor in (x, exact, miss)))
    change, moment = regression.solve()
    torch.testing.assert_close(moment.triu(1), (x.T @ x).triu(1), atol=1e-3, rtol=1e-4)
    return change


def test_a_systematic_error_is_cancelled():
    x, error = torch.randn(8000, 64), torch.randn(48, 64)
    assert (change_for(x, x, x @ error.T) - error).norm() < 0.05 * error.norm()


def test_noise_is_not_learned():
    x, noise = torch.randn(200, 64), torch.randn(200, 48)
    assert change_for(x, x, noise).norm() < 0.15 * torch.linalg.lstsq(x, noise).solution.norm()


def test_an_input_that_rounding_has_erased_gets_no_huge_weight():
    """As behind an attention head that only ever reads the sink."""
    exact, weight = torch.randn(1000, 64) + 1, torch.randn(48, 64)
    x = exact.clone()
    x[:, :16] = 0
    assert change_for(x, exact, (exact - x) @ weight.T).norm() < weight.norm()


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_prior_of_any_size_counts_as_half_a_token_for_each_column(size):
    x, regression = torch.randn(8, 64), Regression(torch.zeros(48, 64))
    regression.add(0, x, x, torch.zeros(8, 48))
    regression.assume(size * torch.eye(64), len(x))
    _, moment = regression.solve()
    assert moment.trace() / x.square().sum() == pytest.approx((8 + 32) / 8, rel=0.05)
