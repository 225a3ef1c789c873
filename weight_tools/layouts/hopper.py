"""Hopper: tiles of 16 rows by 64 columns, in the order of the tensor cores' register operand.

codes: int32 [N / 16, K / 64, 32 lanes, 4 fragments]. A word is one thread's share of a 16 x 16
fragment, so one 16-byte load gives it its share of the tile. The word's bits sit where a shift and
a mask turn them into bf16 numbers, an idea from OpenAI's triton_kernels.

scales: int32 [N / 16 and a trailer, K / 64 * 8]. A word holds bf16 exponents for two rows by two
blocks. Masked codes read as 2^-126 times their value, so the exponents carry 2^126. That would
overflow above scale byte 128, so any excess is taken off all of them, and the output gets it back.

The trailer has eight words of that excess, then for the FP8 cores eight words for each strip with
its rows' largest exponents. It fills whole rows, so that a stack of matrices is one tensor to TMA.
"""

import torch
from torch import Tensor

from weight_tools.codec import NAN_SCALE, MXFP4Tensor, nonzero_blocks
from weight_tools.layouts import plain

TILE_ROWS, TILE_COLUMNS = 16, 64
CARRIED_EXPONENT = 126
_LARGEST_DIRECT_SCALE = 128
WIDE_ROW = 255  # in place of the largest exponent of a row that E4M3 cannot hold under one scale
_LARGEST_E4M3_DROP = 11  # any further below its row's largest scale, a block's 0.5 is subnormal
_LEAST_E4M3_SCALE = 64  # so that a sum times its row's scale stays normal

# A fragment is four registers of two bf16. These are the word's bits for (mantissa, exponent low,
# exponent high, sign) of each register's low half; the high half sits 16 bits on, modulo 32.
_BIT_PLACES = ((0, 1, 2, 9), (4, 5, 6, 13), (10, 11, 12, 19), (14, 7, 8, 15))
_CODE_BITS = [(place + half) % 32 for places in _BIT_PLACES for half in (0, 16) for place in places]
_SCALE_BITS = [(bit + 7) % 32 for bit in range(32)]  # byte 0 lands on a bf16's exponent


def shuffle(q: MXFP4Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = plain.pad(q, TILE_ROWS, TILE_COLUMNS)
    leading, (strips, steps) = q.shape[:-2], tile_counts(*q.shape[-2:])
    excess = _excess(scales)
    trailer = _trailer(codes, scales, excess, scale_rows(*q.shape[-2:]) - strips)
    # (strip, row half, group, step, fragment, column half, thread): lane = 4 * group + thread.
    codes = codes.view(-1, 2, 8, steps, 4, 2, 4).permute(0, 3, 2, 6, 4, 5, 1)
    exponents = scales + CARRIED_EXPONENT - excess  # bytes wrap around, which loses nothing
    # (strip, row half, group, step, block)
    exponents = exponents.view(-1, 2, 8, steps, 2).permute(0, 3, 2, 1, 4)
    words = _move_bits(exponents.reshape(-1, 4), _SCALE_BITS).view(*leading, strips, steps * 8)
    return (
        _move_bits(codes.reshape(-1, 4), _CODE_BITS).view(*leading, strips, steps, 32, 4),
        torch.cat((words, trailer), dim=-2),
    )


def unshuffle(codes: Tensor, scales: Tensor, n: int, k: int) -> MXFP4Tensor:
    strips, steps = tile_counts(n, k)
    by_row = *scales.shape[:-2], strips * TILE_ROWS, -1
    codes = _restore_bits(codes, _CODE_BITS).view(-1, steps, 8, 4, 4, 2, 2)
    codes = codes.permute(0, 6, 2, 1, 4, 5, 3).reshape(by_row)
    exponents = _restore_bits(scales[..., :strips, :], _SCALE_BITS).view(-1, steps, 8, 2, 2)
    exponents = exponents.permute(0, 3, 2, 1, 4).reshape(by_row)
    excess = scales[..., strips : strips + 1, :1].byte()
    return plain.unshuffle(codes, exponents + excess - CARRIED_EXPONENT, n, k)


def decodes_exactly(q: MXFP4Tensor) -> bool:
    """False if taking off the excess pushes a block that is not all zeros below bf16's range."""
    excess = _excess(q.scales)
    if not excess.any():
        return True
    return not ((q.scales == NAN_SCALE) | (nonzero_blocks(q.codes) & (q.scales < excess))).any()


def fits_e4m3(scales: Tensor, n: int) -> bool:
    """Whether every row is exact in E4M3 under one scale. `scales` are `shuffle`'s."""
    trailer = scales[..., -(-n // TILE_ROWS) :, :].flatten(-2)
    return not (trailer[..., 8:].contiguous().view(torch.uint8) == WIDE_ROW).any()


def scale_rows(n: int, k: int) -> int:
    strips, steps = tile_counts(n, k)
    return strips + -(-(strips + 1) // steps)


def _trailer(codes: Tensor, scales: Tensor, excess: Tensor, rows: int) -> Tensor:
    """From row-major `codes` and `scales` of whole tiles."""
    tops = scales.amax(-1, keepdim=True)
    is_lost = (tops - scales > _LARGEST_E4M3_DROP) | (tops < _LEAST_E4M3_SCALE)
    is_wide = (is_lost & nonzero_blocks(codes)).any(-1, keepdim=True) | (excess > 0)
    tops = (tops + CARRIED_EXPONENT).masked_fill(is_wide, WIDE_ROW)
    # (strip, group, row half, block), as in a word of scales
    tops = tops.unflatten(-2, (-1, 2, 8)).transpose(-2, -3).repeat_interleave(2, dim=-1)
    words = tops.flatten(-4).view(torch.int32)
    words = torch.cat((excess[..., 0].int().expand(*words.shape[:-1], 8), words), dim=-1)
    padding = rows * 4 * scales.shape[-1] - words.shape[-1]
    return torch.nn.functional.pad(words, (0, padding)).unflatten(-1, (rows, -1))


def _excess(scales: Tensor) -> Tensor:
    """[..., 1, 1]: one for each matrix."""
    largest = scales.amax((-2, -1), keepdim=True)
    return largest.clamp(min=_LARGEST_DIRECT_SCALE) - _LARGEST_DIRECT_SCALE


def tile_counts(n: int, k: int) -> tuple[int, int]:
    return -(-n // TILE_ROWS), -(-k // TILE_COLUMNS)


def _move_bits(quads: Tensor, places: list[int]) -> Tensor:
    """int32 words in which bit i of each row of four bytes has gone to bit `places[i]`."""
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    by_byte = (bits << torch.tensor(places, device="cpu").view(4, 1, 8)).sum(-1)
    words = quads.new_zeros(len(quads), dtype=torch.int32)
    for table, column in zip(by_byte.int().to(quads.device), quads.unbind(1), strict=True):
        words |= table.index_select(0, column.int())
    return words


def _restore_bits(words: Tensor, places: list[int]) -> Tensor:
    quads = words.flatten().view(torch.uint8).view(-1, 4)
    return _move_bits(quads, [places.index(bit) for bit in range(32)]).view(torch.uint8)
