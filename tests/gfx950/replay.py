"""The matrix cores' share of a main loop's cycles, by replaying what its waves executed.

One compute unit runs as many programs as it would hold. The rates are AMD's published ones; the
rest is a rough model with no caches and no bank conflicts. It shows whether a loop lets its loads
overlap its multiplies, and it is not a time.
"""

import heapq
import re
from collections import deque

from tests.gfx950 import stalls
from tests.gfx950.interpreter.wave import COUNTER_LIMITS

LOAD_CYCLES = 300, 800  # from the nearest L2, and from the last cache
ISSUE = 4  # cycles that any instruction takes of its wave, and a vector one of its SIMD
LDS_CYCLES, LDS_READ_BYTES, LDS_WRITE_BYTES = 64, 256, 128  # its latency, and bytes a cycle
LOAD_BYTES, BYTES_IN_FLIGHT = 64, 32 * 1024  # of a unit: a cycle, and at once
BF16_PRODUCTS = {"gfx950": 512, "gfx942": 256}  # of a SIMD in a cycle
FP4 = 4  # as the value of cbsz or blgp


def matrix_share(launch):
    """With slow loads and with fast ones, from the first matrix instruction to the last."""
    trace = max(stalls.working_traces(launch), key=lambda trace: len(trace.waves[0]))
    programs = min(stalls.programs_on_a_busy_unit(launch), stalls.programs_that_fit(launch))
    return [
        round(Unit(launch.code.arch, cycles).share(trace.waves, programs), 3)
        for cycles in reversed(LOAD_CYCLES)
    ]


def matrix_cycles(instruction, arch):
    rows, columns, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", instruction.opcode).groups())
    speed = 1
    if "f8f6f4" in instruction.opcode:
        speed = 4 if all(instruction.modifiers.get(o) == FP4 for o in ("cbsz", "blgp")) else 2
    return rows * columns * depth // (BF16_PRODUCTS[arch] * speed)


def _lds_bytes(instruction):
    bits = int(re.search(r"_[bui](\d+)", instruction.opcode)[1])
    return 8 * bits * (2 if re.match(r"ds_(read|write)2", instruction.opcode) else 1)


class Unit:
    """Each `*_free` is the cycle from which that part takes its next instruction."""

    def __init__(self, arch, load_cycles):
        self.arch, self.load_cycles = arch, load_cycles
        self.vector_free, self.matrix_free = [0] * stalls.SIMDS, [0] * stalls.SIMDS
        self.lds_free = self.load_free = 0
        self.in_flight, self.bytes_in_flight = deque(), 0
        self.multiplying, self.first_multiply = 0, None

    def share(self, waves, programs):
        runs = [self._run(wave, i % stalls.SIMDS) for i, wave in enumerate(waves * programs)]
        ready = [(0, i, None) for i in range(len(runs))]
        alive, waiting = [len(waves)] * programs, [[] for _ in range(programs)]
        while ready:
            now, i, reply = heapq.heappop(ready)
            program, (until, reason) = i // len(waves), runs[i].send(reply)
            if reason == "busy":
                heapq.heappush(ready, (until, i, until))
                continue
            alive[program] -= reason == "ended"
            waiting[program] += [i] if reason == "barrier" else []
            if len(waiting[program]) == alive[program]:
                while waiting[program]:
                    heapq.heappush(ready, (now + ISSUE, waiting[program].pop(), now + ISSUE))
        return self.multiplying / stalls.SIMDS / (max(self.matrix_free) - self.first_multiply)

    def _run(self, wave, simd):
        """Yields (until when, why) it stops, and is told when it goes on."""
        now, landings = 0, {"vmcnt": deque(), "lgkmcnt": deque()}
        for instruction, _, size in wave:
            opcode, takes = instruction.opcode, ISSUE
            allowed = {"vmcnt": COUNTER_LIMITS["vmem"], "lgkmcnt": COUNTER_LIMITS["lds"]}
            if opcode == "s_barrier":
                now = yield now, "barrier"
                continue
            if opcode == "s_waitcnt":
                allowed |= instruction.modifiers
            elif opcode == "s_nop":
                takes += ISSUE * instruction.operands[0].value
            elif opcode.startswith("v_"):
                while (free := self._vector_free(instruction, simd)) > now:
                    now = yield free, "busy"
                self._compute(instruction, simd, now)
            elif opcode.startswith("ds_"):
                landings["lgkmcnt"].append(self._use_lds(instruction, now))
            elif stalls.is_vector_memory(instruction):
                while (free := self._room_for(size, now)) > now:
                    now = yield free, "busy"
                landings["vmcnt"].append(self._load(size, now))
            now += takes
            for counter, queue in landings.items():
                while len(queue) > allowed[counter]:
                    now = max(now, queue.popleft())
            now = yield now, "busy"
        yield now, "ended"

    def _vector_free(self, instruction, simd):
        is_matrix = stalls.is_matrix(instruction)
        return max(self.vector_free[simd], self.matrix_free[simd] if is_matrix else 0)

    def _compute(self, instruction, simd, now):
        # A scaled matrix instruction is two: one loads the scales.
        self.vector_free[simd] = now + ISSUE * (2 if "mfma_scale" in instruction.opcode else 1)
        if stalls.is_matrix(instruction):
            cycles = matrix_cycles(instruction, self.arch)
            self.matrix_free[simd], self.multiplying = now + cycles, self.multiplying + cycles
            self.first_multiply = now if self.first_multiply is None else self.first_multiply

    def _use_lds(self, instruction, now):
        rate = LDS_WRITE_BYTES if "write" in instruction.opcode else LDS_READ_BYTES
        self.lds_free = max(self.lds_free, now) + max(_lds_bytes(instruction) // rate, 2)
        return self.lds_free + LDS_CYCLES

    def _room_for(self, size, now):
        while self.in_flight and self.in_flight[0][0] <= now:
            self.bytes_in_flight -= self.in_flight.popleft()[1]
        is_full = self.in_flight and self.bytes_in_flight + size > BYTES_IN_FLIGHT
        return self.in_flight[0][0] if is_full else now

    def _load(self, size, now):
        self.load_free = max(self.load_free, now) + size / LOAD_BYTES
        landing = max(self.load_free, now + self.load_cycles)
        self.in_flight.append((landing, size))
        self.bytes_in_flight += size
        return landing
