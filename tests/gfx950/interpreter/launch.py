"""Run a grid of workgroups under one of two schedules."""

import numpy as np

from .assembly import Operand
from .errors import Fault, Unsupported
from .instructions import Diverged, handler_for
from .memory import POISON, Lds, Trace
from .wave import LANE, Wave

LDS_LIMIT = 160 * 1024
BATCH = 64  # workgroups in lockstep
STEP_LIMIT = 1_000_000


def launch(code, memory, arguments, grid, threads, lds_bytes=0, late=False, sample=None):
    """Run an (x, y, z) grid of one-dimensional workgroups, and count its work in `memory.stats`.

    With `sample`, only that many run at each end of every z plane.

    A wave runs alone from barrier to barrier. By default waves go in rising order and loads land
    at once. With `late`, waves go in falling order and a load lands only at the s_waitcnt that
    covers it. A kernel with the barriers and waits that it needs gives the same result both ways.
    """
    program = _bind(code)
    lds_bytes += code.lds_bytes
    if lds_bytes > LDS_LIMIT or threads % 64 or not 0 < threads <= 1024 or 0 in grid:
        raise Fault(f"cannot launch {grid} x {threads} threads with {lds_bytes} bytes of LDS")
    arguments = arguments.ljust(code.kernarg_bytes, bytes([POISON]))
    kernarg = memory.add("kernarg", np.frombuffer(arguments, np.uint8))
    operands = [o for i in code.instructions for o in i.operands if o.kind == "v"]
    registers = max((operand.value + operand.count for operand in operands), default=1)
    planes = np.indices(grid).T.reshape(grid[2], -1, 3)
    if sample and 2 * sample < planes.shape[1]:
        planes = np.concatenate([planes[:, :sample], planes[:, -sample:]], axis=1)
    workgroups = planes.reshape(-1, 3)
    memory.stats.waves += len(workgroups) * threads // 64
    for start in range(0, len(workgroups), BATCH):
        ids = workgroups[start : start + BATCH]
        lds = Lds(np.full((len(ids), lds_bytes), POISON, np.uint8))
        waves = [Wave(code.arch, memory, lds, registers, late) for _ in range(threads // 64)]
        for number, wave in enumerate(waves):
            # Arguments are not preloaded into SGPRs: the kernel's fallback prologue loads them.
            wave.set_scalar(Operand("s", code.kernarg_sgpr, 2), kernarg)
            for axis, sgpr in code.workgroup_id_sgprs.items():
                wave.set_scalar(Operand("s", sgpr), ids[:, axis])
            wave.set_vectors(Operand("v", 0), (64 * number + LANE).astype(np.uint32))
        with np.errstate(all="ignore"):
            _run_batch(program, waves[::-1] if late else waves)


def _run_batch(program, waves):
    try:
        while alive := [wave for wave in waves if wave.state != "ended"]:
            if all(wave.state == "barrier" for wave in alive):
                for wave in alive:
                    wave.state = "running"
            for wave in alive:
                _run_to_barrier(program, wave)
        _keep_trace(waves)
    except Diverged as branch:
        for chosen in branch.taken, ~branch.taken:
            lds = Lds(waves[0].lds.data[chosen])
            _run_batch(program, [wave.take(chosen, lds) for wave in waves])


def _keep_trace(waves):
    traces, trace = waves[0].memory.stats.traces, [wave.trace for wave in waves]
    if traces and traces[-1].waves == trace:
        traces[-1].workgroups += waves[0].groups
    else:
        traces.append(Trace(trace, waves[0].groups))


def _run_to_barrier(program, wave):
    memory, executed = wave.memory, wave.memory.stats.executed
    for _ in range(STEP_LIMIT):
        if wave.state != "running":
            return
        handler, instruction = program[wave.pc]
        memory.last_read = None, 0
        try:
            handler(wave, instruction)
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error} (at `{instruction.text}`)") from None
        wave.pc += 1
        wave.trace.append((instruction, memory.last_read[0], memory.last_read[1] / wave.groups))
        executed[instruction.opcode] += wave.groups
    raise Fault(f"no barrier or end within {STEP_LIMIT} instructions")


def _bind(code):
    """Pair instructions with their handlers, and name everything missing before anything runs."""
    missing = {i.opcode: i.text for i in code.reachable if handler_for(i) is None}
    if missing:
        raise Unsupported("unknown instruction or modifier:\n  " + "\n  ".join(missing.values()))
    return [(handler_for(instruction), instruction) for instruction in code.instructions]
