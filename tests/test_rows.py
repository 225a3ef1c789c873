"""Without a GPU these test the torch path, and the kernels in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from mxfp4_linear import rows
from tests.oracle import numbers

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter truncates to bf16 where a GPU rounds.
DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * (not INTERPRETED)
# Not torch's, which are what the CPU runs.
SELECTIONS = {rows.min: np.min, rows.max: np.max, rows.argmin: np.argmin, rows.argmax: np.argmax}


@pytest.fixture(autouse=True)
def small_kernels_if_interpreted(monkeypatch):
    """Chunks and pieces shrink, so that short rows take every branch."""
    if INTERPRETED:
        from mxfp4_linear.backends import rows as launches
        from mxfp4_linear.ops import rows as rows_op

        monkeypatch.setattr(rows_op, "_implementation", lambda x: launches)
        monkeypatch.setattr(launches, "_CHUNK", 64)
        monkeypatch.setattr(launches, "_PIECE", 256)


def cases(dtype, device):
    """(tensor, dim): one chunk, several, several pieces; and each kind of stride."""
    chunks, pieces = (150, 600) if INTERPRETED else (20_000, 300_001)

    def new(*shape):
        return torch.randn(shape, device=device).to(dtype)

    yield from ((new(3, length), -1) for length in (1, 37, chunks, pieces))
    yield new(5), 0
    yield new(2, 70, 5), 1
    yield new(40, 3).T, 1
    yield new(4, 6, 50)[::2, 1:4, 3::2], 2
    yield new(1, 33).expand(3, 33), 1


def assert_rounded_once(y, exact, slack):
    assert y.shape == exact.shape and y.is_contiguous()
    info = torch.finfo(y.dtype)
    limit = info.eps / 2 * (exact.abs() + info.smallest_normal) + slack
    assert ((y - exact).abs() <= limit).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum(device, dtype):
    for x, dim in cases(dtype, device):
        slack = 2**-22 * x.double().abs().sum(dim)
        assert_rounded_once(rows.sum(x, dim), x.double().sum(dim), slack)


@pytest.mark.parametrize("ours", SELECTIONS)
def test_selections_with_ties(device, ours):
    for x, dim in cases(DTYPES[-1], device):
        x = x if 0 in x.stride() else x.round_().clamp_(-2, 2)
        expected = SELECTIONS[ours](numbers(x), dim, keepdims=True)
        assert np.array_equal(numbers(ours(x, dim, keepdim=True)), expected)


@pytest.mark.parametrize("ours", SELECTIONS)
def test_nan_wins_and_infinities_tie(device, ours):
    for length in (8, 600) if INTERPRETED else (8, 20_000, 300_001):
        x = torch.randn(5, length)
        x[0, [length // 2, -1]] = torch.nan
        x[0, 1], x[1], x[2], x[3] = torch.inf, torch.inf, -torch.inf, 0.0
        x[3, 0], x[4, -1] = -0.0, torch.nan
        expected = torch.from_numpy(SELECTIONS[ours](x.numpy(), 1))
        torch.testing.assert_close(
            ours(x.to(device)).cpu(), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax(device, dtype):
    for x, dim in cases(dtype, device):
        exact = x.double().softmax(dim)
        assert_rounded_once(rows.softmax(x, dim), exact, 1e-5 * exact)


def test_softmax_of_masked_and_non_finite_scores(device):
    x = 100 * torch.randn(4, 150 if INTERPRETED else 20_000, device=device)
    x[0, :-3], x[1], x[2, 5], x[3, -1] = -torch.inf, -torch.inf, torch.inf, torch.nan
    torch.testing.assert_close(rows.softmax(x), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_norms(device, dtype, name):
    ours, theirs = getattr(rows, name), getattr(functional, name)
    for x, _ in cases(dtype, device):
        residual, width = 3 + torch.randn_like(x), x.shape[-1:]
        vectors = torch.randn(1 + (name == "layer_norm"), *width, device=device).to(dtype)
        assert_rounded_once(ours(x, eps=1e-3), theirs(x.double(), width, eps=1e-3), 1e-5)
        y, summed = ours(x, *vectors, eps=1e-3, residual=residual)
        assert torch.equal(summed, x + residual)
        assert_rounded_once(y, theirs(summed.double(), width, *vectors.double(), eps=1e-3), 2e-5)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(device):
    x = 1000 + torch.randn(2, 150 if INTERPRETED else 20_000, device=device)
    assert_rounded_once(rows.layer_norm(x), functional.layer_norm(x.double(), x.shape[-1:]), 1e-3)


@pytest.mark.skipif(INTERPRETED, reason="no kernel runs")
class TestInterface:
    def test_empty_tensors(self, device):
        x = torch.empty(0, 4, device=device)
        assert rows.sum(x, 0).tolist() == [0] * 4
        assert rows.argmax(x).shape == (0,) and rows.rms_norm(x).shape == (0, 4)

    @pytest.mark.parametrize(
        "call, message",
        [
            (lambda x: rows.sum(x.long()), "not torch.int64"),
            (lambda x: rows.softmax(x, 2), "no dimension 2"),
            (lambda x: rows.max(x[:, :0]), "is empty, so it has no max"),
            (lambda x: rows.rms_norm(x, x[0, :3]), r"weight must be \[4\]"),
            (lambda x: rows.layer_norm(x, residual=x.half()), "residual must be .* torch.float32"),
        ],
    )
    def test_mistakes_are_named(self, call, message):
        with pytest.raises(ValueError, match=message):
            call(torch.ones(2, 4))

    def test_they_trace_as_one_graph_and_refuse_a_backward_pass(self):
        def model(x):
            y, summed = rows.rms_norm(x, residual=x)
            return rows.sum(rows.softmax(y + summed), 0), rows.argmax(y)

        x = torch.randn(3, 8)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert all(map(torch.equal, compiled(x), model(x)))
        with pytest.raises(RuntimeError, match="no backward pass"):
            model(x.requires_grad_())[0].sum().backward()

    def test_the_kernels_in_tritons_interpreter(self):
        command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not gpu", __file__]
        subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(2**15 + 1, 2**16, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 256
    assert rows.argmax(x)[-1] == 2**16 - 1 and rows.argmax(x, 0)[-1] == 2**15
    assert rows.rms_norm(x)[-1, -1] == 256
