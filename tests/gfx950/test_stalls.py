"""The emulator's figures for stalls: on programs whose answer is known, and then on our kernels."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import amd_stalls
from mxfp4_linear.planning.amd.chips import ASM
from tests.gfx950 import interpreter, replay, stalls
from tests.gfx950.gpu import Launch
from tests.gfx950.interpreter.assembly import parse_assembly
from weight_tools.codec import ACTIVATIONS

START = """
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 4, v0
    s_waitcnt lgkmcnt(0)
"""
LOAD = "global_load_dwordx4 v[4:7], v1, s[4:5]\n"  # 1 KiB for a wave
MULTIPLY = "v_mfma_f32_16x16x32_bf16 v[12:15], v[4:7], v[8:11], v[12:15]\n"  # 16 cycles
BARRIER = "s_barrier\n"


def wait(loads):
    return f"s_waitcnt vmcnt({loads})\n"


def only_wave(number, body):
    return f"""
        v_readfirstlane_b32 s8, v0
        s_cmp_lg_u32 s8, {64 * number}
        s_cbranch_scc1 past{number}
        {body}
        past{number}:
    """


def executed(program, waves=1, programs=1, registers=16, lds_bytes=0):
    instructions = parse_assembly(START + program + "s_endpgm")
    code = interpreter.CodeObject("gfx950", instructions, lds_bytes, 0, 8, 0, {}, registers, 0)
    memory = interpreter.Memory()
    address = memory.add("codes_ptr", np.zeros(1024 * waves, np.uint8))
    launch = Launch("tiny", code, (programs, 1, 1), 64 * waves, stats=memory.stats)
    interpreter.launch(code, memory, address.to_bytes(8, "little"), launch.grid, launch.threads)
    return launch


@pytest.mark.parametrize(
    ("program", "trips", "drains"),
    [
        (LOAD * 8 + wait(0), 1, 0),
        ((LOAD + wait(0)) * 8, 8, 7),
        ((LOAD * 4 + wait(0)) * 2, 2, 1),
        (LOAD * 2 + (wait(1) + LOAD) * 6 + wait(0), 4, 0),  # two always in flight
        (LOAD + wait(0) + LOAD, 1, 1),  # nothing waits for the last
        ("s_load_dword s8, s[4:5], 0x0\ns_waitcnt lgkmcnt(0)\n" + LOAD + wait(0), 2, 0),
        (LOAD + wait(0) + "global_store_dword v1, v4, s[4:5]\n" + wait(0), 1, 0),
    ],
)
def test_trips_and_drains_of_one_wave(program, trips, drains):
    figures = stalls.of_gemm(executed(program))
    assert (figures["trips"], figures["drains"]) == (trips, drains)


@pytest.mark.parametrize(("between", "trips"), [("", 3), (BARRIER, 5)])
def test_waves_wait_side_by_side_unless_a_barrier_puts_them_in_turn(between, trips):
    serial = LOAD + wait(0)
    program = only_wave(0, serial * 2) + between + only_wave(1, serial * 3)
    assert stalls.of_gemm(executed(program, waves=2))["trips"] == trips


@pytest.mark.parametrize(
    ("programs", "options", "at_once"),
    [
        (1, {}, 1),
        (257, {}, 2),
        (768, {"registers": 512}, 1),
        (768, {"registers": 256}, 1.5),  # two, and then one
        (1024, {"lds_bytes": 60_000}, 2),
    ],
)
def test_bytes_per_trip_counts_the_programs_that_share_a_unit(programs, options, at_once):
    launch = executed((LOAD * 2 + wait(0)) * 3, waves=4, programs=programs, **options)
    assert stalls.of_gemm(launch)["bytes_per_trip"] == at_once * 4 * 2 * 1024 * 17 / 16


def test_a_trip_through_lds_is_noticed():
    through_lds = LOAD + wait(0) + "ds_write_b128 v1, v[4:7]\n"
    for program, writes in (through_lds + MULTIPLY, 1), (MULTIPLY + through_lds, 0):
        assert stalls.of_gemm(executed(program, lds_bytes=1024))["lds_writes_in_loop"] == writes


def test_the_matrix_cores_share():
    work = MULTIPLY * 50  # 800 cycles
    overlapped, in_turn = (LOAD + work + wait(0)) * 20, (LOAD + wait(0) + work) * 20
    for program, waves, shares in (
        (overlapped, 4, [1, 1]),
        (overlapped, 2, [0.5, 0.5]),  # two SIMDs are idle
        (in_turn, 4, [800 / 1600, 800 / 1100]),
        (LOAD + (MULTIPLY + "v_mov_b32_e32 v2, v1\n" * 7) * 100, 4, [0.5, 0.5]),
        # 128 KiB, at 32 KiB to a load's time, take four of those.
        ((LOAD * 32 + wait(32) + work) * 20, 4, [800 / 3200, 800 / 2048]),
    ):
        assert replay.matrix_share(executed(program, waves)) == pytest.approx(shares, abs=0.09)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(16, 28672, 4096), (1, 8192, 28672)], ids=str)
def test_decode_keeps_memory_busy_without_lds(shape, activations):
    figures = amd_stalls.measure(*shape, activations)
    assert figures.bytes_per_trip >= amd_stalls.BYTES_PER_TRIP
    assert figures.drains == figures.lds_writes_in_loop == figures.spills == 0


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_prefill_keeps_the_matrix_cores_busy(activations):
    figures = amd_stalls.measure(*amd_stalls.PREFILL_SHAPE, activations, without=(ASM,))
    assert min(figures.matrix_share) >= amd_stalls.MATRIX_SHARE and not figures.spills


def test_the_generic_kernel_is_the_control():
    without = "triton_decode", "triton_prefill", ASM
    figures = amd_stalls.measure(16, 28672, 4096, "bf16", without)
    assert figures.drains and figures.lds_writes_in_loop


def test_a_sampled_launch_counts_as_a_whole_one():
    launch = executed(LOAD + wait(0), programs=2)
    assert stalls.programs_on_a_busy_unit(replace(launch, grid=(600, 1, 1))) == 3
