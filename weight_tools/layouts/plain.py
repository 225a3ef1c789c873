"""Row-major codes and scales, as on disk; and the padding that the other layouts start from."""

import torch
from torch import Tensor

from weight_tools.codec import BLOCK, MXFP4Tensor, block_count


def shuffle(q: MXFP4Tensor) -> tuple[Tensor, Tensor]:
    return pad(q, 1, BLOCK)


def unshuffle(codes: Tensor, scales: Tensor, n: int, k: int) -> MXFP4Tensor:
    """The [..., n, k] weight in the corner of row-major `codes` and `scales`."""
    blocks = block_count(k)
    codes, scales = codes[..., :n, : blocks * BLOCK // 2], scales[..., :n, :blocks]
    return MXFP4Tensor(_alone(codes), _alone(scales), torch.Size((*codes.shape[:-1], k)))


def pad(q: MXFP4Tensor, n_multiple: int, k_multiple: int) -> tuple[Tensor, Tensor]:
    """Row-major copies of the codes and scales, with zero bytes up to the given multiples."""
    *leading, n, k = q.shape
    rows, columns = round_up(n, n_multiple), round_up(k, k_multiple)
    codes = q.codes.new_zeros(*leading, rows, columns // 2)
    scales = q.scales.new_zeros(*leading, rows, columns // BLOCK)
    codes[..., :n, : q.codes.shape[-1]] = q.codes
    scales[..., :n, : q.scales.shape[-1]] = q.scales
    return codes, scales


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _alone(part: Tensor) -> Tensor:
    """Contiguous and with no padding in its storage, which torch.save would write too."""
    if part.is_contiguous() and part.untyped_storage().nbytes() == part.nbytes:
        return part
    return part.clone(memory_format=torch.contiguous_format)
