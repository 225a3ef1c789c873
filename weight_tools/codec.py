"""The definition of MXFP4 (and of MXFP8, for activations).

Blocks of 32 elements along the last dimension share one E8M0 scale: byte `s` means 2^(s - 127),
and 255 means NaN. An MXFP4 element is an E2M1 code; element 2i is the low nibble of byte i.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

Rule = Literal["even", "floor", "ceil", "search"]
Activations = Literal["mxfp4", "mxfp8", "bf16"]
RULES, ACTIVATIONS = get_args(Rule), get_args(Activations)

BLOCK = 32
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = E2M1_VALUES[-1]

SCALE_BIAS = 127
NAN_SCALE = 255
# The quantizers keep to scales that are normal numbers and under which 6 is still finite.
MIN_SCALE, MAX_SCALE = 1, 252

# A rule adds its carry to the fp32 bits of a block's largest magnitude, so that mantissas from
# some threshold up spill into the exponent, then subtracts the element format's top exponent.
MXFP4_CARRY = {"floor": 0, "even": 0x200000, "ceil": 0x3FFFFF}  # never, from 1.75, above 1.5
MXFP4_TOP_EXPONENT = 2
MXFP8_CARRY = 0x1FFFFF  # above 1.75, as 448 is 1.75 x 2^8
MXFP8_TOP_EXPONENT = 8
EXPONENT_BITS = 0x7F800000

# Within these limits a packed weight stays under 2 GiB, so kernels can use 32-bit offsets.
MAX_FEATURES = 2**20
MAX_WEIGHTS = 4 * 10**9

# Temporaries of this many blocks stay in a CPU's cache, and still fill a GPU.
_CPU_CHUNK_BLOCKS, _GPU_CHUNK_BLOCKS = 1 << 13, 1 << 17


@dataclass(frozen=True, eq=False)
class MXFP4Tensor:
    """A tensor of `shape` [..., K] in plain MXFP4. The last block is filled up with zeros."""

    codes: Tensor  # uint8 [..., ceil(K / 32) * 16]
    scales: Tensor  # uint8 [..., ceil(K / 32)]
    shape: torch.Size

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", torch.Size(self.shape))
        *leading, k = self.shape
        blocks = block_count(k)
        for name, width in ("codes", blocks * BLOCK // 2), ("scales", blocks):
            part = getattr(self, name)
            if part.dtype != torch.uint8 or part.shape != (*leading, width):
                raise ValueError(
                    f"MXFP4 {name} for shape {list(self.shape)} must be uint8 "
                    f"{[*leading, width]}, not {part.dtype} {list(part.shape)}"
                )

    def to(self, device: torch.device | str) -> "MXFP4Tensor":
        return MXFP4Tensor(self.codes.to(device), self.scales.to(device), self.shape)


def block_count(k: int) -> int:
    return -(-k // BLOCK)


def quantize(w: Tensor, rule: str = "even") -> MXFP4Tensor:
    """Round `w` to MXFP4: ties to even, saturating at 6. NaN or Inf gives its block a NaN scale.

    With e = floor(log2(amax)) for a block, its scale's exponent under each `rule` is
    floor: e - 2; even: one more when amax's mantissa is at least 1.75; ceil: the smallest that
    does not clip; search: whichever of e - 2, e - 1 and e - 3 leaves the least squared error.
    """
    if rule not in RULES:
        raise ValueError(f"unknown scale rule {rule!r}: choose from {', '.join(RULES)}")
    if not w.is_floating_point() or w.dim() == 0:
        raise ValueError(
            f"can only quantize a floating-point tensor with at least one dimension, "
            f"not {w.dtype} {list(w.shape)}"
        )
    blocks = _as_blocks(w.detach())
    flat = blocks.reshape(-1, BLOCK)
    codes = flat.new_empty(len(flat), BLOCK // 2, dtype=torch.uint8)
    scales = flat.new_empty(len(flat), dtype=torch.uint8)
    for chunk in _chunks(flat):
        values = flat[chunk].float()
        chosen = block_scales(values, rule)
        nibbles = _encode(values * _reciprocal(chosen))
        codes[chunk] = torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16)
        scales[chunk] = chosen[:, 0]
    *leading, count, _ = blocks.shape
    return MXFP4Tensor(
        codes.view(*leading, count * BLOCK // 2), scales.view(*leading, count), w.shape
    )


def dequantize(q: MXFP4Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that `q` stands for, in its shape."""
    codes, scales = q.codes.reshape(-1, BLOCK // 2), q.scales.reshape(-1, 1)
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    positive = torch.tensor(E2M1_VALUES, dtype=exact, device=codes.device)
    by_code = torch.cat((positive, -positive))
    by_byte = torch.stack((by_code.repeat(16), by_code.repeat_interleave(16)), dim=1)
    values = codes.new_empty(len(codes), BLOCK, dtype=dtype)
    for chunk in _chunks(codes):
        elements = by_byte.index_select(0, codes[chunk].flatten().int()).view(-1, BLOCK)
        values[chunk] = elements.mul_(scale_values(scales[chunk]))
    return _from_blocks(values.view(*q.scales.shape, BLOCK), q.shape[-1])


def round_activations(x: Tensor, activations: str) -> Tensor:
    """The fp32 values that a layer with these `activations` multiplies."""
    return {"mxfp4": round_to_mxfp4, "mxfp8": round_to_mxfp8, "bf16": Tensor.float}[activations](x)


def round_to_mxfp4(x: Tensor) -> Tensor:
    """The fp32 values of `x` in MXFP4 under the `even` rule: what W4A4 multiplies."""
    blocks = _as_blocks(x).float()
    scales = block_scales(blocks, "even")
    rounded = round_to_e2m1(blocks * _reciprocal(scales))
    return _from_blocks(rounded.mul_(scale_values(scales)), x.shape[-1])


def round_to_mxfp8(x: Tensor) -> Tensor:
    """The fp32 values of `x` in E4M3 under the smallest scales that do not clip (W4A8)."""
    blocks = _as_blocks(x).float()
    scales = _scales_by_carry(blocks, MXFP8_CARRY, MXFP8_TOP_EXPONENT)
    rounded = (blocks * _reciprocal(scales)).to(torch.float8_e4m3fn).float()
    return _from_blocks(rounded.mul_(scale_values(scales)), x.shape[-1])


def round_to_e2m1(x: Tensor) -> Tensor:
    """The nearest E2M1 value to each fp32 element."""
    magnitude = x.abs().clamp_(max=E2M1_MAX)
    pivot = _rounding_pivot(magnitude)
    return magnitude.add_(pivot).sub_(pivot).copysign_(x)


def block_scales(blocks: Tensor, rule: str) -> Tensor:
    """The MXFP4 scale bytes, as int32 [..., 1], of fp32 blocks [..., 32]."""
    if rule != "search":
        return _scales_by_carry(blocks, MXFP4_CARRY[rule], MXFP4_TOP_EXPONENT)
    floor = block_scales(blocks, "floor")
    tries = torch.stack((floor, floor + 1, floor - 1)).clamp_(MIN_SCALE, MAX_SCALE)
    # Errors are in units of the floor scale, where their squares cannot overflow.
    scaled, steps = blocks * _reciprocal(floor), (tries - floor).float().exp2()
    errors = (round_to_e2m1(scaled / steps) * steps - scaled).double().square_()
    best = tries.gather(0, errors.sum(-1, keepdim=True).min(0, keepdim=True).indices)[0]
    return best.masked_fill_(floor == NAN_SCALE, NAN_SCALE)


def scale_values(scales: Tensor) -> Tensor:
    """The fp32 numbers that scale bytes stand for."""
    return scales.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def nonzero_blocks(codes: Tensor) -> Tensor:
    """Whether each block of packed codes holds anything but zeros, of either sign."""
    return (codes & 0x77).unflatten(-1, (-1, BLOCK // 2)).amax(-1) > 0


def require_weight_shape(n: int, k: int) -> None:
    if not (1 <= n <= MAX_FEATURES and 1 <= k <= MAX_FEATURES and n * k <= MAX_WEIGHTS):
        raise ValueError(
            f"a weight of N={n}, K={k} is out of range: each must be from 1 to {MAX_FEATURES:,}, "
            f"and N x K at most {MAX_WEIGHTS:,}"
        )


def require_finite(w: Tensor | MXFP4Tensor, name: str) -> None:
    """Refuse a weight, quantized or not, that holds NaN or infinity."""
    if isinstance(w, MXFP4Tensor):
        finite = not (w.scales == NAN_SCALE).any()
    else:
        finite = w.numel() == 0 or bool(torch.stack(w.detach().aminmax()).isfinite().all())
    if not finite:
        raise ValueError(
            f"{name} holds non-finite values (NaN or infinity), which MXFP4 cannot represent: "
            "repair the checkpoint, or leave this layer unquantized"
        )


def _scales_by_carry(blocks: Tensor, carry: int, top_exponent: int) -> Tensor:
    # Magnitudes order like their bit patterns, with infinity and NaN on top.
    amax = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    scales = (((amax + carry) >> 23) - top_exponent).clamp_(MIN_SCALE, MAX_SCALE)
    return scales.masked_fill_(amax >= EXPONENT_BITS, NAN_SCALE)


def _reciprocal(scales: Tensor) -> Tensor:
    return ((2 * SCALE_BIAS - scales) << 23).view(torch.float32)


def _rounding_pivot(magnitude: Tensor) -> Tensor:
    """A power of two whose last place is E2M1's step at `magnitude`: adding it rounds to even."""
    binade = (magnitude.view(torch.int32) & EXPONENT_BITS).clamp_(min=SCALE_BIAS << 23)
    return binade.add_(22 << 23).view(torch.float32)


def _encode(scaled: Tensor) -> Tensor:
    """The E2M1 codes, as int32, of fp32 values that are already divided by their scale."""
    magnitude = scaled.abs().clamp_(max=E2M1_MAX)
    bits = magnitude.add_(_rounding_pivot(magnitude)).view(torch.int32)
    # The low bits count steps, and each binade above 1 skips two codes.
    codes = (bits >> 22).add_(bits).sub_(2 * (SCALE_BIAS + 22)).bitwise_and_(7)
    return codes.bitwise_or_((scaled.view(torch.int32) >> 28).bitwise_and_(8))


def _as_blocks(x: Tensor) -> Tensor:
    if padding := -x.shape[-1] % BLOCK:
        x = torch.nn.functional.pad(x, (0, padding))
    return x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))


def _from_blocks(blocks: Tensor, k: int) -> Tensor:
    return blocks.flatten(-2)[..., :k].contiguous()


def _chunks(blocks: Tensor) -> Iterator[slice]:
    size = _CPU_CHUNK_BLOCKS if blocks.is_cpu else _GPU_CHUNK_BLOCKS
    return (slice(start, start + size) for start in range(0, len(blocks), size))
