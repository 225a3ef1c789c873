"""Read a code object (.hsaco or .co, one kernel each): its descriptor and its instructions."""

import struct
import subprocess
from dataclasses import dataclass
from functools import cached_property

from .assembly import Instruction, parse_assembly, parse_listing
from .errors import Unsupported

ARCHITECTURES = {0x4C: "gfx942", 0x4F: "gfx950"}  # by the low byte of the ELF header's flags


@dataclass
class CodeObject:
    arch: str
    instructions: list[Instruction]
    lds_bytes: int  # static LDS only; Triton asks for its LDS at launch
    scratch_bytes: int  # per lane: where vector registers spill to
    kernarg_bytes: int
    kernarg_sgpr: int
    workgroup_id_sgprs: dict[int, int]  # grid axis -> SGPR
    vgprs: int  # AGPRs included
    spills: int  # vector and scalar registers

    @cached_property
    def reachable(self):
        """The instructions without the alignment padding."""
        seen, pending = set(), [0]
        while pending:
            index = pending.pop()
            if index is None or index in seen:
                continue
            seen.add(index)
            instruction = self.instructions[index]
            pending.append(instruction.target)
            if instruction.opcode not in ("s_endpgm", "s_branch"):
                pending.append(index + 1)
        return [self.instructions[index] for index in sorted(seen)]


def load(binary, *, assembly=None, objdump=None):
    """Take the instructions from the compiler's `assembly`, or else from the program `objdump`."""
    if binary[:4] != b"\x7fELF" or binary[48] not in ARCHITECTURES:
        raise Unsupported("not a gfx950 or gfx942 code object")
    if assembly is not None:
        instructions = parse_assembly(assembly)
    else:
        command = [objdump, "-d", f"--mcpu={ARCHITECTURES[binary[48]]}", "-"]
        instructions = parse_listing(subprocess.check_output(command, input=binary).decode())
    descriptor = _kernel_descriptor(binary)
    lds_bytes, scratch_bytes, kernarg_bytes = struct.unpack_from("<III", descriptor)
    rsrc2, properties = struct.unpack_from("<IH", descriptor, 52)
    axes = [axis for axis in range(3) if rsrc2 >> (7 + axis) & 1]
    user_sgprs = rsrc2 >> 1 & 31
    return CodeObject(
        arch=ARCHITECTURES[binary[48]],
        instructions=instructions,
        lds_bytes=lds_bytes,
        scratch_bytes=scratch_bytes,
        kernarg_bytes=kernarg_bytes,
        # The scratch descriptor, dispatch pointer and queue pointer, if asked for, come first.
        kernarg_sgpr=sum(size for bit, size in enumerate((4, 2, 2)) if properties >> bit & 1),
        workgroup_id_sgprs={axis: user_sgprs + i for i, axis in enumerate(axes)},
        vgprs=metadata(binary, ".vgpr_count"),
        spills=metadata(binary, ".vgpr_spill_count") + metadata(binary, ".sgpr_spill_count"),
    )


def _kernel_descriptor(elf):
    """The 64 bytes at the ELF symbol `<kernel>.kd`."""
    table, entry_size, count = struct.unpack_from("<Q10xHH", elf, 40)
    # Per section: type, address, file offset, size, linked section.
    sections = [struct.unpack_from("<4xI8xQQQI", elf, table + i * entry_size) for i in range(count)]
    _, _, symbols, size, link = next(section for section in sections if section[0] == 11)  # DYNSYM
    found = []
    for name, home, address in struct.iter_unpack("<I2xHQ8x", elf[symbols : symbols + size]):
        name += sections[link][2]
        if elf[name : elf.index(0, name)].endswith(b".kd"):
            start = address - sections[home][1] + sections[home][2]
            found.append(elf[start : start + 64])
    if len(found) != 1:
        raise Unsupported(f"expected one kernel in the code object, found {len(found)}")
    return found[0]


def metadata(elf, key):
    """A small integer from the MessagePack note. Hand-written kernels state no spills."""
    position = elf.find(bytes([0xA0 + len(key)]) + key.encode())
    if position < 0:
        return 0
    tag, high, low = elf[position + 1 + len(key) :][:3]
    return {0xCC: high, 0xCD: high << 8 | low}.get(tag, tag)
