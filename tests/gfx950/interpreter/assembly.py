"""Parse a compiler's assembly text, or llvm-objdump's listing, into instructions."""

import re
import struct
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

FIRST_AGPR = 256  # a0 follows v255 in the interpreter's vector register file


class Operand(NamedTuple):
    kind: str  # "v" (VGPR or AGPR), "s", "const", "float" (as fp32 bits) or "word" (a label, `off`)
    value: int | str  # the first register's number, the constant, or the word
    count: int = 1  # registers
    sign: str = ""  # a source's modifier: "-", "|" (absolute value), "-|" or "sext"


VCC, M0, EXEC = Operand("s", 106, 2), Operand("s", 124), Operand("s", 126, 2)
NAMED_REGISTERS = {
    "vcc": VCC,
    "vcc_lo": Operand("s", 106),
    "vcc_hi": Operand("s", 107),
    "m0": M0,
    "exec": EXEC,
    "exec_lo": Operand("s", 126),
    "exec_hi": Operand("s", 127),
}


@dataclass
class Instruction:
    text: str
    opcode: str  # without its encoding suffix
    encoding: str  # "e32", "e64", "dpp", "sdwa" or ""
    operands: list[Operand]
    modifiers: dict  # "offset:4" -> {"offset": 4}, "offen" -> {"offen": True}
    target: int | None = None  # index of a branch's destination
    source: tuple[str, int] | None = None  # file name and line, where the compiler gave them

    @property
    def is_branch(self):
        return self.opcode.startswith(("s_branch", "s_cbranch"))


def parse_instruction(text):
    mnemonic, _, rest = text.partition(" ")
    opcode, encoding = re.fullmatch(r"(.+?)(?:_(e32|e64|dpp|sdwa))?", mnemonic).groups("")
    if opcode == "s_waitcnt":
        counters = {name: int(n) for name, n in re.findall(r"(\w+)\((\d+)\)", rest)}
        return Instruction(text, opcode, encoding, [], counters or {rest: True})
    # Operands are separated by ", ". Modifiers follow the last one, separated by spaces.
    *operands, tail = rest.split(", ")
    words = tail.split()
    modifiers = {}
    for word in words[1:]:
        name, _, value = word.partition(":")
        modifiers[name] = _parse_modifier_value(value)
    operands = [_parse_operand(word) for word in operands + words[:1]]
    return Instruction(text, opcode, encoding, operands, modifiers)


def parse_assembly(assembly):
    instructions, labels, source = [], {}, None
    for whole in assembly.partition(".amdhsa_kernel")[0].splitlines():
        line = " ".join(whole.partition(";")[0].split())
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line.startswith(".loc") and (place := re.search(r"(\w+\.py):(\d+)", whole)):
            source = place[1], int(place[2])
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))
            instructions[-1].source = source
    for instruction in instructions:
        if instruction.is_branch:
            instruction.target = labels[instruction.operands[0].value]
    return instructions


def parse_listing(listing):
    rows = re.findall(r"^\t(.+?)\s*// ([0-9A-F]+): ([0-9A-F]{8})", listing, re.MULTILINE)
    index_at = {int(address, 16): index for index, (_, address, _) in enumerate(rows)}
    instructions = [parse_instruction(text) for text, _, _ in rows]
    for instruction, (_, address, word) in zip(instructions, rows, strict=True):
        if instruction.is_branch:
            distance = int.from_bytes(bytes.fromhex(word[4:]), "big", signed=True)
            instruction.target = index_at[int(address, 16) + 4 + 4 * distance]
    return instructions


def _parse_modifier_value(value):
    if value.startswith("["):
        return tuple(int(item) for item in value[1:-1].split(","))
    return int(value, 0) if re.match(r"-?\d", value) else value or True


@cache
def _parse_operand(word):
    if word in NAMED_REGISTERS:
        return NAMED_REGISTERS[word]
    if match := re.fullmatch(r"(-?\|?|sext\()([vas])\[?(\d+)(?::(\d+))?\]?[|)]?", word):
        sign, bank, first, last = match[1], match[2], int(match[3]), int(match[4] or match[3])
        start = first + FIRST_AGPR if bank == "a" else first
        return Operand("s" if bank == "s" else "v", start, last - first + 1, sign.rstrip("("))
    if match := re.fullmatch(r"neg\((\d+)\)", word):
        return Operand("const", int(match[1]), 1, "-")
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", word):
        return Operand("const", int(word, 0))
    if re.fullmatch(r"-?\d+\.\d+", word):
        return Operand("float", int.from_bytes(struct.pack("<f", float(word)), "little"))
    return Operand("word", word)
