"""LDS reads and writes, and the lane exchanges that go through its crossbar."""

import numpy as np

from ..errors import Unsupported
from ..wave import LANE
from .loads import load_into_registers
from .registry import handles


def _addresses(wave, ins, operand, pair_stride=0):
    """One array of addresses, or two for the paired forms, whose offsets count in `pair_stride`."""
    get = ins.modifiers.get
    paired = [get(f"offset{i}", 0) * pair_stride for i in (0, 1)]
    offsets = paired if pair_stride else [get("offset", 0)]
    return [(wave.vector(operand) + offset).astype(np.int64) for offset in offsets]


def _fetch(wave, ins, size, pair_stride=0):
    places = _addresses(wave, ins, ins.operands[1], pair_stride)
    data = np.zeros((wave.groups, 64, len(places)), f"V{size}")
    for i, addresses in enumerate(places):
        values = wave.lds.read(addresses, wave.active, size)
        data[..., i][wave.active] = values.view(data.dtype)[:, 0]
    return data.view(np.uint8)


def read(wave, ins, size, pair_stride=0):
    load_into_registers(wave, "lds", ins.operands[0], _fetch(wave, ins, size, pair_stride))


@handles("ds_read_i8", "offset")
def read_signed_byte(wave, ins):
    extended = _fetch(wave, ins, 1).view(np.int8).astype(np.int32)
    load_into_registers(wave, "lds", ins.operands[0], extended.view(np.uint8))


def write(wave, ins, size, pair_stride=0, skip=0):
    places = _addresses(wave, ins, ins.operands[0], pair_stride)
    for addresses, source in zip(places, ins.operands[1:], strict=True):
        wave.lds.write(addresses, wave.active, wave.vector_bytes(source)[..., skip : skip + size])
    wave.issue("lds")


@handles("ds_add_u32", "offset")
def add(wave, ins):
    """Lanes that share an address all count."""
    (addresses,) = _addresses(wave, ins, ins.operands[0])
    words = wave.lds.locate(addresses, wave.active, 4) // 4
    np.add.at(
        wave.lds.data.reshape(-1).view(np.uint32), words, wave.vector(ins.operands[1])[wave.active]
    )
    wave.issue("lds")


for size in 1, 2, 4, 8, 12, 16:
    handles(f"ds_read_{'u' if size < 4 else 'b'}{8 * size}", "offset", size=size)(read)
    handles(f"ds_write_b{8 * size}", "offset", size=size)(write)
for size in 1, 2:
    handles(f"ds_write_b{8 * size}_d16_hi", "offset", size=size, skip=2)(write)
for size in 4, 8:
    for form, stride in ("2", size), ("2st64", 64 * size):
        for verb, handler in ("read", read), ("write", write):
            opcode = f"ds_{verb}{form}_b{8 * size}"
            handles(opcode, "offset0 offset1", size=size, pair_stride=stride)(handler)


@handles("ds_read_b64_tr_b16", "offset", dtype=np.uint16)
@handles("ds_read_b64_tr_b8", "offset", dtype=np.uint8)
def read_transposed(wave, ins, dtype):
    """Sixteen lanes read the rows of a matrix 16 wide, and each receives one of its columns."""
    if not wave.active.all():
        raise Unsupported("a transposed read with inactive lanes")
    matrices = _fetch(wave, ins, 8).view(dtype).reshape(wave.groups, 4, -1, 16)
    data = matrices.swapaxes(2, 3).reshape(wave.groups, 64, -1)
    load_into_registers(wave, "lds", ins.operands[0], data.view(np.uint8))


def _gather_lanes(wave, destination, source, origin):
    """Each lane fetches from lane `origin`, or 0 if that one is inactive."""
    values = np.take_along_axis(np.where(wave.active, wave.vector(source), 0), origin, axis=1)
    load_into_registers(wave, "lds", destination, values[..., None].view(np.uint8))


@handles("ds_bpermute_b32", "offset")
def permute(wave, ins):
    destination, address, source = ins.operands
    _gather_lanes(wave, destination, source, _addresses(wave, ins, address)[0] // 4 % 64)


@handles("ds_swizzle_b32", "offset")
def swizzle(wave, ins):
    mode, _, distance = str(ins.modifiers["offset"]).rstrip(")").partition(",")
    if mode != "swizzle(SWAP":
        raise Unsupported("a swizzle other than a swap")
    _gather_lanes(wave, *ins.operands, (LANE ^ int(distance))[None])
