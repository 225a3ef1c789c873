"""How a kernel waits for memory, from the instructions that its waves executed. None is a time.

Here every load takes one trip and all else takes none. A kernel's own arguments take none either,
since the firmware loads them before it starts.
"""

import math
from collections import deque

from tests.gfx950.gpu import COMPUTE_UNITS, LDS_BYTES
from tests.gfx950.interpreter.wave import COUNTER_LIMITS

SIMDS, SIMD_REGISTERS, SIMD_WAVES = 4, 512, 8
CODES = ("codes_ptr", "B", "b_ptr")  # the weights' name in our kernels, aiter's ASM and its Triton
WITH_SCALES = 17 / 16


def is_vector_memory(instruction):
    return instruction.opcode.startswith(("buffer_", "global_"))


def is_matrix(instruction):
    return instruction.opcode.startswith("v_mfma")


def trips(trace):
    """How many loads the slowest wave of a workgroup waits through, one after another."""
    waves, now, slowest = [_waiting(wave) for wave in trace.waves], None, 0
    while waves:
        arrivals = [wave.send(now) for wave in waves]
        waves = [wave for wave, (_, goes_on) in zip(waves, arrivals, strict=True) if goes_on]
        now = max((time for time, goes_on in arrivals if goes_on), default=0)
        slowest = max(slowest, *(time for time, _ in arrivals))
    return slowest


def _waiting(wave):
    """Yields (its time, whether it goes on) at each barrier, and is told when the barrier opens."""
    now, scalars_land, landings = 0, 0, deque()
    for instruction, source, _ in wave:
        allowed = COUNTER_LIMITS["vmem"]
        if instruction.opcode == "s_barrier":
            now = yield now, True
        elif instruction.opcode == "s_waitcnt":
            allowed = instruction.modifiers.get("vmcnt", allowed)
            if instruction.modifiers.get("lgkmcnt") == 0:
                now = max(now, scalars_land)
        elif is_vector_memory(instruction):
            landings.append(now + ("_load_" in instruction.opcode))
        elif source not in (None, "kernarg"):
            scalars_land = now + 1
        while len(landings) > allowed:
            now = max(now, landings.popleft())
    yield now, False


def drains(wave):
    """How often a wave waits for all of its loads between two of its loads of weights."""
    count, since_weights, is_loading = 0, None, False
    for instruction, source, _ in wave:
        if is_vector_memory(instruction):
            is_loading = True
            if source in CODES:
                count, since_weights = count + (since_weights or 0), 0
        elif instruction.modifiers.get("vmcnt") == 0 and is_loading:
            is_loading = False
            since_weights = None if since_weights is None else since_weights + 1
    return count


def lds_writes_in_loop(wave):
    """Before its last matrix instruction. With none, no operand can have passed through LDS."""
    count, pending = 0, 0
    for instruction, _, _ in wave:
        if is_matrix(instruction):
            count, pending = count + pending, 0
        is_direct = "lds" in instruction.modifiers or "_load_lds_" in instruction.opcode
        pending += is_direct or instruction.opcode.startswith("ds_write")
    return count


def programs_that_fit(launch):
    """On one compute unit at once."""
    registers = math.ceil(max(launch.code.vgprs, 1) / 8) * 8
    waves = SIMDS * min(SIMD_REGISTERS // registers, SIMD_WAVES)
    lds_bytes = max(launch.lds_bytes + launch.code.lds_bytes, 1)
    return min(waves // (launch.threads // 64), LDS_BYTES[launch.code.arch] // lds_bytes)


def working_traces(launch):
    """Without the programs that find nothing to do."""
    return [trace for trace in launch.stats.traces if _weight_bytes(trace)]


def programs_on_a_busy_unit(launch):
    """A launch that was only sampled is taken to go on as its sample did."""
    ran = sum(trace.workgroups for trace in launch.stats.traces)
    working = sum(trace.workgroups for trace in working_traces(launch))
    return math.ceil(math.prod(launch.grid) * working / ran / COMPUTE_UNITS[launch.code.arch])


def _weight_bytes(trace):
    read = sum(size for wave in trace.waves for _, source, size in wave if source in CODES)
    return read * WITH_SCALES


def of_gemm(launch):
    """Its figures, or None if no program of it read a weight."""
    if not (traces := working_traces(launch)):
        return None
    slowest, programs = max(map(trips, traces)), programs_on_a_busy_unit(launch)
    rounds = math.ceil(programs / programs_that_fit(launch))
    each = sum(_weight_bytes(t) * t.workgroups for t in traces) / sum(t.workgroups for t in traces)
    waves = [wave for trace in traces for wave in trace.waves]
    return {
        "trips": slowest,
        "bytes_per_trip": round(programs * each / (rounds * slowest)),
        "drains": max(map(drains, waves)),
        "lds_writes_in_loop": max(map(lds_writes_in_loop, waves)),
    }
