"""A kernel that is wrong on the user's GPU is found at load, named once, and replaced."""

import sys

import pytest
import triton

from mxfp4_linear.planning.amd.chips import ASM, DECODE, GENERIC, HARDWARE_CONVERSION, PREFILL
from tests.gfx950.cases import Case
from tests.gfx950.emulation import emulated
from tests.gfx950.faults import dropping, misreading_scales, rewriting

CASE = Case(130, 1024, 1024)


def in_decode(launch):
    return launch.name == "decode_kernel"


def in_prefill(launch):
    return launch.name == "prefill_kernel"


def warnings(notices):
    return [record.getMessage() for record in notices.records if record.levelname == "WARNING"]


def paths_taken(layer):
    """For one row and for many, after checking their results."""
    paths = [CASE.plan(layer, m).path for m in (1, CASE.m)]
    for m, path in zip((1, CASE.m), paths, strict=True):
        assert CASE.wrong(layer(CASE.x[:m]), path) == 0
    return paths


@pytest.mark.parametrize(
    ("arch", "activations", "gemms"),
    [("gfx950", "mxfp4", 3), ("gfx950", "mxfp8", 2), ("gfx950", "bf16", 2), ("gfx942", "mxfp4", 2)],
)
def test_sound_kernels_pass_in_silence_and_run_once(notices, arch, activations, gemms):
    case = Case(1, 32, 32, activations)
    with emulated(arch, tamper=lambda launch: launch.code) as gpu:
        case.layer()
        assert not case.problem(case.layer()).unavailable
    assert sum(launch.is_gemm for launch in gpu.launches) == gemms
    assert not warnings(notices)


@pytest.mark.parametrize(
    ("culprit", "tamper", "paths"),
    [
        (DECODE, misreading_scales(in_decode), {PREFILL, ASM}),
        (PREFILL, dropping("s_barrier", in_prefill), {DECODE, ASM}),
        (ASM, misreading_scales(lambda launch: "aiter" in launch.name), {DECODE, PREFILL}),
        (HARDWARE_CONVERSION, rewriting("pk_fp4_bf16", "pk_fp8_bf16"), {DECODE, ASM}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_kernel_is_replaced(notices, culprit, tamper, paths):
    with emulated(tamper=tamper):
        CASE.layer()
        layer = CASE.layer()
        assert CASE.problem(layer).unavailable == {culprit}
        assert set(paths_taken(layer)) <= paths
    (warning,) = warnings(notices)
    assert warning.startswith(f"{culprit} failed") and f"Triton {triton.__version__}" in warning


def test_when_every_triton_gemm_is_wrong_the_portable_kernel_takes_the_weight(notices):
    with emulated(tamper=dropping("v_mfma")):
        assert CASE.layer().spec.family == "portable"
    assert "portable kernel" in warnings(notices)[-1]


def test_when_gluon_does_not_compile_the_generic_kernel_stands_in(notices):
    def refuse(launch):
        if launch.is_gluon:
            raise triton.TritonError("no such layout")
        return launch.code

    with emulated(aiter=False, tamper=refuse):
        assert paths_taken(CASE.layer()) == [GENERIC, GENERIC]
    assert [text.split()[0] for text in warnings(notices) if "no such layout" in text] == [
        DECODE,
        PREFILL,
    ]


def test_a_passing_failure_of_aiter_is_blamed_on_nothing(notices):
    with emulated(tamper=lambda launch: launch.code):
        aiter = sys.modules["aiter"]
        real = aiter.gemm_a4w4_asm

        def still_building(*operands, **options):
            aiter.gemm_a4w4_asm = real
            raise SystemExit("the build failed")

        aiter.gemm_a4w4_asm = still_building
        assert not CASE.problem(CASE.layer()).unavailable
    assert not warnings(notices)


def test_without_aiter_prefill_stands_in(notices):
    with emulated(aiter=False, tamper=lambda launch: launch.code):
        assert ASM not in paths_taken(CASE.layer())
    assert warnings(notices) == [
        f"AMD's aiter is not installed, so {PREFILL} runs in place of {ASM}"
    ]


def test_the_unrelated_package_named_aiter_is_survived(notices):
    with emulated(tamper=lambda launch: launch.code):
        del sys.modules["aiter"].gemm_a4w4_asm
        assert CASE.problem(CASE.layer()).unavailable == {ASM}
    (warning,) = warnings(notices)
    assert "no attribute 'gemm_a4w4_asm'" in warning


def test_an_asm_that_writes_whole_tiles_of_rows_is_caught(notices):
    """aiter's own wrapper pads the output to 32 rows. We do not, so the check guards them."""
    with emulated(tamper=lambda launch: launch.code):
        aiter = sys.modules["aiter"]
        real = aiter.gemm_a4w4_asm

        def overrunning(a, b, a_scales, b_scales, out, *rest, **options):
            out.as_strided((len(out) + -len(out) % 32, out.shape[1]), out.stride()).zero_()
            return real(a, b, a_scales, b_scales, out, *rest, **options)

        aiter.gemm_a4w4_asm = overrunning
        CASE.layer()
    (warning,) = warnings(notices)
    assert "wrote past its output" in warning
