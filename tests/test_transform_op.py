import numpy as np
import pytest
import torch

from mxfp4_linear import block_transform
from tests import oracle


def assert_transform(y, x, matrices, dtype):
    expected = oracle.transformed(x, matrices)
    summing = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps * 8
    summing *= oracle.transformed(x.abs(), matrices.abs())
    limits = torch.finfo(dtype)
    allowed = summing + limits.eps / 2 * (np.abs(expected) + summing + limits.smallest_normal)
    assert (y.dtype, y.shape) == (dtype, x.shape) and y.is_contiguous()
    assert (np.abs(oracle.numbers(y) - expected) <= allowed).all()


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32, 64, 128])
@pytest.mark.parametrize("per_block", [False, True])
def test_every_block_size(device, size, per_block):
    x = torch.randn(3, 23, 5 * size, device=device).bfloat16()
    matrices = torch.randn(*[5] * per_block, size, size, device=device).bfloat16()
    assert_transform(block_transform(x, matrices), x, matrices, torch.bfloat16)
    assert_transform(block_transform(x, matrices, transposed=True), x, matrices.mT, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("matrix_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_neither_operand_is_rounded(device, dtype, matrix_dtype):
    x = torch.randn(70, 2 * 192, device=device, dtype=dtype)[:, ::2]
    matrices = torch.randn(6, 32, 32, device=device, dtype=matrix_dtype).mT
    out_dtype = torch.promote_types(dtype, torch.float32)
    assert_transform(block_transform(x, matrices, out_dtype=out_dtype), x, matrices, out_dtype)


def test_large_fp32_blocks(device):
    x, matrices = torch.randn(40, 256, device=device), torch.randn(2, 128, 128, device=device)
    assert_transform(block_transform(x, matrices), x, matrices, torch.float32)


def test_empty_one_dimensional_and_compiled(device):
    matrices = torch.randn(16, 16, device=device)
    assert block_transform(torch.empty(0, 32, device=device), matrices).shape == (0, 32)
    x = torch.randn(32, device=device)
    compiled = torch.compile(block_transform, backend="aot_eager", fullgraph=True)
    assert_transform(compiled(x, matrices), x, matrices, torch.float32)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((32, 32), "block size 32 does not divide the width 48"),
        ((12, 12), "power of two up to 128, not 12"),
        ((256, 256), "power of two up to 128, not 256"),
        ((2, 16, 16), "3 blocks of 16, but the transform has 2"),
        ((16, 8), r"\[G, G\] or \[K/G, G, G\]"),
    ],
)
def test_bad_matrices_are_named(shape, message):
    with pytest.raises(ValueError, match=message):
        block_transform(torch.ones(2, 48), torch.ones(shape))
