"""Branches, barriers and waits."""

from ..assembly import VCC
from .registry import handles


class Diverged(Exception):
    """Only some workgroups of the batch take a branch. Each part must run it again, alone."""

    def __init__(self, taken):
        self.taken = taken


@handles("s_nop")
@handles("s_setprio")
def no_effect(wave, ins):
    pass


@handles("s_barrier", state="barrier")
@handles("s_endpgm", state="ended")
def stop(wave, ins, state):
    wave.state = state


@handles("s_branch")
def jump(wave, ins):
    wave.pc = ins.target - 1  # the step that follows every instruction lands on the target


@handles("s_cbranch_scc0", condition=lambda wave: ~wave.scc)
@handles("s_cbranch_scc1", condition=lambda wave: wave.scc)
@handles("s_cbranch_vccz", condition=lambda wave: wave.scalar(VCC) == 0)
@handles("s_cbranch_vccnz", condition=lambda wave: wave.scalar(VCC) != 0)
@handles("s_cbranch_execz", condition=lambda wave: ~wave.active.any(axis=1))
@handles("s_cbranch_execnz", condition=lambda wave: wave.active.any(axis=1))
def branch(wave, ins, condition):
    taken = condition(wave)
    if taken.all():
        jump(wave, ins)
    elif taken.any():
        raise Diverged(taken)


@handles("s_waitcnt", "vmcnt lgkmcnt expcnt")
def wait(wave, ins):
    if "vmcnt" in ins.modifiers:
        wave.wait("vmem", ins.modifiers["vmcnt"])
    if "lgkmcnt" in ins.modifiers:
        wave.wait("lds", ins.modifiers["lgkmcnt"])
        if ins.modifiers["lgkmcnt"] == 0:  # scalar loads return in any order
            wave.wait("smem", 0)
