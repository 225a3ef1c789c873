import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weight_tools import MXFP4Tensor, dequantize, quantize
from weight_tools.layouts import aiter, cpu, hopper, plain


@pytest.mark.parametrize("layout", [plain, hopper])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(n=st.integers(1, 70), k=st.integers(1, 300), top=st.sampled_from([100, 129, 200, 256]))
def test_any_bytes_come_back(layout, n, k, top):
    blocks = -(-k // 32)
    codes = torch.randint(256, (n, blocks * 16), dtype=torch.uint8)
    q = MXFP4Tensor(codes, torch.randint(top, (n, blocks), dtype=torch.uint8), (n, k))
    back = layout.unshuffle(*layout.shuffle(q), n, k)
    assert torch.equal(back.codes, q.codes) and torch.equal(back.scales, q.scales)
    assert back.shape == (n, k)


@pytest.mark.parametrize("layout", [plain, hopper, aiter, cpu])
def test_each_matrix_of_a_stack_is_laid_out_as_it_is_alone(layout):
    w = torch.randn(2, 3, 21, 300) * torch.tensor([1, 2.0**20, 2.0**-20])[:, None, None]
    q = quantize(w)
    stacked, alone = layout.shuffle(q), layout.shuffle(quantize(w[1, 1]))
    assert all(torch.equal(whole[1, 1], part) for whole, part in zip(stacked, alone, strict=True))
    back = layout.unshuffle(*stacked, 21, 300)
    assert torch.equal(back.codes, q.codes) and torch.equal(back.scales, q.scales)


def test_padding_is_zeros():
    q = quantize(torch.randn(5, 70))
    padded = dequantize(hopper.unshuffle(*hopper.shuffle(q), 16, 128))
    assert torch.equal(padded, torch.nn.functional.pad(dequantize(q), (0, 58, 0, 11)))


@pytest.mark.parametrize("magnitude", [0.02, 1000.0])
def test_shifts_and_masks_give_the_tensor_cores_fragments(magnitude):
    """The kernel's decoding step by step, placed as PTX documents mma's A operand."""
    q = quantize(torch.randn(16, 64) * magnitude)
    codes, scales = (part.long() & 0xFFFFFFFF for part in hopper.shuffle(q))

    def bf16(word, half):
        return (word >> 16 * half & 0xFFFF).to(torch.int16).view(torch.bfloat16).double()

    decoded = torch.zeros(16, 64, dtype=torch.float64)
    lanes = torch.arange(32)
    for fragment in range(4):
        word, scale = codes[0, 0, :, fragment], scales[0, lanes // 4]
        scale = (scale if fragment < 2 else scale >> 8 | scale << 24) & 0x7F807F80
        shifted = (
            word << 6,
            word << 2,
            word >> 4 | word << 28,
            word & 0x81808180 | word >> 8 & 0x400040,
        )
        for register, bits in enumerate(shifted):
            for half in 0, 1:
                rows = lanes // 4 + 8 * (register % 2)
                columns = 16 * fragment + 8 * (register // 2) + 2 * (lanes % 4) + half
                decoded[rows, columns] = bf16(bits & 0x81C081C0, half) * bf16(scale, register % 2)
    assert torch.equal(decoded * 2.0 ** scales[1, 0].item(), dequantize(q, torch.float64))


@pytest.mark.parametrize("drop", range(9, 15))
def test_a_row_fits_e4m3_while_its_least_value_is_normal_there(drop):
    w = torch.zeros(2, 40, 200)
    w[..., 0], w[1, 37, 96], w[1, 37, 97] = 6, 6 * 2.0**-drop, 0.5 * 2.0**-drop
    _, scales = hopper.shuffle(quantize(w))
    is_normal = 0.5 * 2.0**-drop * 384 / 6 >= torch.finfo(torch.float8_e4m3fn).smallest_normal
    assert hopper.fits_e4m3(scales, 40) == is_normal
    assert hopper.fits_e4m3(scales[0], 40)


def test_only_an_extreme_spread_of_scales_is_inexact():
    w = torch.zeros(3, 32)
    w[0], w[1] = 2.0**100, 1.0
    assert hopper.decodes_exactly(quantize(w))
    w[2] = 2.0**-28  # the least that survives an excess of 97
    assert hopper.decodes_exactly(quantize(w))
    w[2] = 2.0**-29
    assert not hopper.decodes_exactly(quantize(w))
    assert hopper.decodes_exactly(quantize(w[1:]))
