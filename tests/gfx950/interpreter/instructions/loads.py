"""Loads from and stores to device memory. Data in transit is uint8 [workgroups, 64, bytes]."""

import numpy as np

from ..assembly import M0
from ..errors import Unsupported
from ..wave import LANE
from .formats import U
from .registry import handles

CACHE_HINTS = "sc0 sc1 nt"
DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
LOAD_SIZES = {"ubyte": 1, "ushort": 2, **DWORDS}
STORE_SIZES = {"byte": 1, "short": 2, **DWORDS}


def load_into_registers(wave, counter, destination, data):
    words = data.view(f"u{min(data.shape[2], 4)}").astype(U, copy=False)

    def deliver(wave, words, lanes):
        wave.set_vectors(destination, words.transpose(2, 0, 1), lanes)

    wave.issue(counter, deliver, words, wave.active)


def scalar_load(wave, ins):
    destination, base, offset = ins.operands
    addresses = wave.scalar(base) + wave.scalar(offset) + ins.modifiers.get("offset", 0)

    def deliver(wave, words):
        wave.s[destination.value : destination.value + destination.count] = words.T

    wave.issue("smem", deliver, wave.memory.read(addresses & ~3, 4 * destination.count).view(U))


for suffix in "", "x2", "x4", "x8", "x16":
    handles(f"s_load_dword{suffix}", "offset")(scalar_load)


def buffer_addresses(wave, ins, size):
    """(addresses, enabled), both [workgroups, 64, pieces]: the range check is made for each dword.

    An access out of range loads zero or stores nothing. The scalar offset escapes the check.
    """
    vaddr, resource, scalar_offset = ins.operands[-3:]
    low, high, limit, flags = wave.s[resource.value : resource.value + 4, :, None, None]
    if (high >> 31 | flags >> 23 & 1).any():
        raise Unsupported("swizzled or per-thread buffer")
    offsets = np.full((wave.groups, 64, 1), ins.modifiers.get("offset", 0))
    if "offen" in ins.modifiers:
        offsets += wave.vector(vaddr)[..., None]
    if ((offsets < limit) & (offsets + size > limit)).any():  # else a lane's dwords go as one
        offsets = offsets + np.arange(0, size, 4)
    base = (low | (high & 0xFFFF) << 32) + wave.scalar(scalar_offset)[:, None, None]
    return base + offsets, (offsets < limit) & wave.active[..., None]


def global_addresses(wave, ins, size):
    vaddr, base = ins.operands[0 if "_store_" in ins.opcode else -2], ins.operands[-1]
    addresses = wave.vector64(vaddr).view(np.int64) + ins.modifiers.get("offset", 0)
    if base.value != "off":
        addresses += wave.scalar(base, 64)[:, None]
    return addresses[..., None], wave.active[..., None]


def vector_load(wave, ins, addressing, size, to_lds=False):
    addresses, enabled = addressing(wave, ins, size)
    piece = size // addresses.shape[2]
    data = np.zeros(addresses.shape, f"V{piece}")
    data[enabled] = wave.memory.read(addresses[enabled], piece).view(data.dtype)[:, 0]
    data = data.view(np.uint8)
    if not to_lds and "lds" not in ins.modifiers:
        load_into_registers(wave, "vmem", ins.operands[0], data)
    elif size in (4, 16):  # straight to LDS, one lane after another from M0
        targets = wave.scalar(M0)[:, None] + ins.modifiers.get("offset", 0) + size * LANE
        wave.lds.locate(targets, wave.active, size)  # a fault belongs to this instruction
        wave.issue(
            "vmem", lambda wave, *access: wave.lds.write(*access), targets, wave.active, data
        )
    else:
        raise Unsupported(f"{size}-byte load to LDS")


def vector_store(wave, ins, addressing, size, skip=0):
    addresses, enabled = addressing(wave, ins, size)
    source = ins.operands[0 if addressing is buffer_addresses else 1]
    data = wave.vector_bytes(source)[..., skip : skip + size].reshape(*addresses.shape, -1)
    wave.memory.write(addresses[enabled], data[enabled])
    wave.issue("vmem")


for family, addressing, modifiers, load_only in (
    ("buffer", buffer_addresses, f"offset offen {CACHE_HINTS}", " lds"),
    ("global", global_addresses, f"offset {CACHE_HINTS}", ""),
):
    for name, size in LOAD_SIZES.items():
        opcode = f"{family}_load_{name}"
        handles(opcode, modifiers + load_only, addressing=addressing, size=size)(vector_load)
    for name, size in STORE_SIZES.items():
        handles(f"{family}_store_{name}", modifiers, addressing=addressing, size=size)(vector_store)
    for name in "byte", "short":
        bound = {"addressing": addressing, "size": STORE_SIZES[name], "skip": 2}
        handles(f"{family}_store_{name}_d16_hi", modifiers, **bound)(vector_store)
for name in "dword", "dwordx4":
    bound = {"addressing": global_addresses, "size": LOAD_SIZES[name], "to_lds": True}
    handles(f"global_load_lds_{name}", f"offset {CACHE_HINTS}", **bound)(vector_load)


@handles("buffer_atomic_pk_add_bf16", "offset offen")
def atomic(wave, ins):
    """Two ASM tiles hold it, in a branch for split-K that must never be taken."""
    raise Unsupported("a floating-point atomic, whose result depends on timing")
