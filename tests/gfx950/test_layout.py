import numpy as np
import pytest
import torch

from tests.gfx950 import oracle
from tests.gfx950.cases import Case
from weight_tools.layouts import aiter

each_shape = pytest.mark.parametrize(("n", "k"), [(1, 1), (12, 640), (32, 256), (257, 3696)])


@each_shape
def test_every_byte_is_where_aiter_expects_it_and_the_padding_is_zero(n, k):
    weight = Case(1, n, k).weight
    codes, scales = aiter.shuffle(weight)
    width = k + -k % 256
    assert codes.shape == (n + -n % 32, width // 2)
    assert scales.shape == (n + -n % 256, width // 32)
    for shuffled, plain, offsets in (
        (codes, weight.codes, oracle.code_offsets(*codes.shape)),
        (scales, weight.scales, oracle.scale_offsets(*scales.shape)),
    ):
        expected = np.zeros(shuffled.numel(), np.uint8)
        expected[offsets[:n, : plain.shape[1]]] = plain
        assert shuffled.is_contiguous()
        assert np.array_equal(shuffled.flatten(), expected)


@each_shape
def test_unshuffle_is_the_inverse(n, k):
    weight = Case(1, n, k).weight
    restored = aiter.unshuffle(*aiter.shuffle(weight), n, k)
    assert restored.shape == (n, k)
    assert torch.equal(restored.codes, weight.codes)
    assert torch.equal(restored.scales, weight.scales)
