"""One wave of each workgroup in a batch, in lockstep, and the accessors that instructions use.

A scalar is int64 [workgroups] and a vector is uint32 [workgroups, 64]. Running many workgroups per
numpy call is what makes whole layers affordable; a batch splits where its workgroups branch apart.
"""

import copy
from collections import deque
from functools import lru_cache

import numpy as np

from .assembly import EXEC
from .errors import Unsupported
from .memory import POISON

LANE = np.arange(64)
MASK32 = 2**32 - 1
POISON_WORD = POISON * 0x01010101
COUNTER_LIMITS = {"vmem": 63, "lds": 15, "smem": 15}


@lru_cache(maxsize=1024)
def _constant(value, shape, dtype):
    array = np.full(shape, value, dtype)
    array.flags.writeable = False
    return array


class Wave:
    def __init__(self, arch, memory, lds, registers, late):
        self.arch, self.memory, self.lds, self.late = arch, memory, lds, late
        self.groups = len(lds.data)
        self.v = np.full((registers, self.groups, 64), POISON_WORD, np.uint32)
        self.s = np.full((128, self.groups), POISON_WORD, np.int64)
        self.scc = np.zeros(self.groups, bool)
        self.pc, self.trace = 0, []
        self.state = "running"  # or "barrier" or "ended"
        self.in_flight = {counter: deque() for counter in COUNTER_LIMITS}
        self.set_scalar(EXEC, np.full(self.groups, -1))

    def take(self, chosen, lds):
        """A copy that holds only the `chosen` workgroups."""
        wave = copy.copy(self)
        wave.lds, wave.groups, wave.trace = lds, len(lds.data), self.trace.copy()
        wave.v, wave.s = self.v.compress(chosen, axis=1), self.s.compress(chosen, axis=1)
        wave.scc, wave.active = self.scc[chosen], self.active[chosen]
        wave.in_flight = {
            counter: deque((deliver, [array[chosen] for array in data]) for deliver, data in queue)
            for counter, queue in self.in_flight.items()
        }
        return wave

    def scalar(self, operand, bits=32):
        """Unsigned for one register. A pair comes as its 64 bits in two's complement."""
        kind, first, count, sign = operand
        if kind in ("const", "float"):
            return _constant(first & MASK32 if bits == 32 else first, self.groups, np.int64)
        if kind != "s" or sign or count > 2:
            raise Unsupported(f"operand {operand}")
        return self.s[first].copy() if count == 1 else self.s[first] | self.s[first + 1] << 32

    def set_scalar(self, operand, value):
        _, first, count, _ = operand
        self.s[first] = value & MASK32
        if count == 2:
            self.s[first + 1] = value >> 32 & MASK32
        if first >= EXEC.value:
            self.active = self.lane_mask(EXEC)
            self.all_active = self.active.all()

    def lane_mask(self, operand):
        bits = self.scalar(operand, 64).view(np.uint8).reshape(-1, 8)
        return np.unpackbits(bits, axis=1, bitorder="little").view(bool)

    def set_lane_mask(self, operand, lanes):
        bits = np.packbits(lanes & self.active, axis=1, bitorder="little")
        self.set_scalar(operand, bits.view(np.int64)[:, 0])

    def vectors(self, operand):
        """uint32 [registers, workgroups, 64]; a view, so copy it to keep it."""
        kind, first, count, sign = operand
        if sign:
            if sign == "sext":
                raise Unsupported(f"operand {operand}")
            words = self.vectors(operand._replace(sign=""))
            words = words & 0x7FFFFFFF if "|" in sign else words
            return words ^ 0x80000000 if "-" in sign else words
        if kind == "v":
            return self.v[first : first + count]
        if kind == "s":
            return self.s[first : first + count, :, None].astype(np.uint32).repeat(64, axis=2)
        if kind == "word":
            raise Unsupported(f"operand {operand}")
        return _constant(first & MASK32, (1, self.groups, 64), np.uint32)

    def vector(self, operand):
        return self.vectors(operand)[0]

    def vector64(self, operand):
        if operand.kind != "v":
            return self.scalar(operand, 64).view(np.uint64)[:, None].repeat(64, axis=1)
        words = self.vectors(operand).astype(np.uint64)
        return words[0] | words[1] << 32 if operand.count == 2 else words[0]

    def vector_bytes(self, operand):
        """uint8 [workgroups, 64, 4 * registers]"""
        return self.vectors(operand).transpose(1, 2, 0).copy().view(np.uint8)

    def set_vectors(self, operand, values, lanes=None):
        _, first, count, _ = operand
        if lanes is None:
            lanes = True if self.all_active else self.active
        np.copyto(self.v[first : first + count], values, where=lanes)

    def set_vector64(self, operand, values):
        self.set_vectors(operand, np.stack([values, values >> 32]).astype(np.uint32))

    def issue(self, counter, deliver=None, *data):
        """Count a memory operation. `deliver(wave, *data)` ends a load, now or at its wait.

        Each array in `data` has the workgroup as its first axis.
        """
        if deliver and not self.late:
            deliver(self, *data)
            deliver, data = None, ()
        self.in_flight[counter].append((deliver, data))
        self.wait(counter, COUNTER_LIMITS[counter])

    def wait(self, counter, allowed):
        queue = self.in_flight[counter]
        while len(queue) > allowed:
            deliver, data = queue.popleft()
            if deliver:
                deliver(self, *data)
