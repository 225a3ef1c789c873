import pytest
import scipy.linalg
import torch

from weight_tools.calibration.wush import wush


def test_wush_flattens_inputs_and_weights_alike():
    x = torch.randn(4000, 64) * torch.logspace(0, 0.7, 64)[torch.randperm(64)]
    weight = torch.randn(4000, 64)
    matrices = torch.block_diag(*wush(weight, x).float())
    inputs, weights = x @ matrices.T, weight @ matrices.inverse()
    for block in range(2):
        of_x, of_w = (side[:, 32 * block :][:, :32].T.cov() for side in (inputs, weights))
        torch.testing.assert_close(of_x / of_x.trace(), of_w / of_w.trace(), atol=2e-3, rtol=0)
        assert of_x.diag().max() < 1.2 * of_x.diag().min()


@pytest.mark.parametrize("outlier", [1, 1e4])
def test_it_is_the_papers_transform_but_for_a_rotation(outlier):
    x, weight = torch.randn(500, 32) @ torch.randn(32, 32), torch.randn(64, 32)
    x[:, 3] *= outlier
    weight[:, 3] *= outlier  # together, the worst conditioning that damping allows
    moments = [(m.double().T @ m.double()) for m in (weight, x)]
    a, b = (torch.linalg.cholesky(m + 0.01 * m.diag().mean() * torch.eye(32)) for m in moments)
    u, singular, _ = torch.linalg.svd(a.T @ b)
    papers = singular.rsqrt()[:, None] * (a @ u).T
    want = scipy.linalg.hadamard(32) @ scipy.linalg.sqrtm((papers.T @ papers).numpy()).real
    got, want = wush(weight, x)[0].double(), torch.tensor(want)
    assert (got / got.norm() - want / want.norm()).norm() < 2**-8


def test_last_bit_noise_moves_it_by_last_bits_even_where_singular_values_are_equal():
    weight = x = torch.eye(64).repeat(4, 1)
    first, second = (wush(weight, x + 1e-6 * torch.randn_like(x)).float() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=2**-7, atol=0)


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_dead_blocks_and_extreme_inputs_give_invertible_matrices(size):
    weight = torch.randn(8, 64)
    weight[:, :32] = 0
    assert torch.linalg.cond(wush(weight, size * torch.randn(10, 64)).double()).max() < 100
