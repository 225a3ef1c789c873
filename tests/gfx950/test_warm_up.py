"""Warm-up runs every kernel that a layer can reach, and replaces those that are wrong."""

import sys

import pytest
import torch
import triton

import mxfp4_linear
from benchmarks import amd_coverage
from mxfp4_linear.ops import fused, warming
from mxfp4_linear.planning import experts as experts_planning
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS
from mxfp4_linear.planning.problem import STAGING
from mxfp4_linear.reference import rows as row_reference
from tests import expert_cases
from tests.gfx950.cases import Case, block_matrices
from tests.gfx950.emulation import emulated
from tests.gfx950.faults import dropping, misreading_scales, rewriting
from tests.gfx950.test_check_at_load import warnings

CASE = Case(40, 96, 512, "mxfp8")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def kernels(launches):
    return {id(launch.code) for launch in launches}


def culprits(notices):
    return [text.split()[0] for text in warnings(notices) if " failed its check" in text]


def is_tile(plan):
    tile = plan.block_m, plan.block_n, plan.block_k, plan.stages
    return lambda launch: launch.constants.get("TILE") == tile and launch.threads == 64 * plan.warps


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        ("gfx950", CASE),
        slow("gfx950", Case(300, 1024, 1000, "mxfp4", bias=True)),
        slow("gfx950", Case(70, 70, 333, "bf16", bias=True, dtype="float16")),
        slow("gfx950", Case(20, 64, 512, "bf16", dtype="float32")),
        slow("gfx950", Case(20, 64, 512, dtype="float32", transform=block_matrices(32, 512))),
        slow("gfx942", Case(70, 96, 512, "mxfp4", transform=block_matrices(64))),
    ],
)
def test_sound_kernels_pass_in_silence_and_traffic_meets_no_other(notices, arch, case):
    with emulated(arch) as gpu:
        layer = case.layer()
        gpu.launches.clear()
        warming.warm_up([layer.packed], case.x.dtype, case.m, producers=True)
        verified, count = kernels(gpu.launches), len(gpu.launches)
        layer.warm_up(case.m, case.x.dtype)
        case.layer().warm_up(case.m, case.x.dtype)
        assert len(gpu.launches) - count <= count  # the third runs nothing again
        gpu.launches.clear()
        gpu.sample = lambda launch: 0
        for m in range(1, case.m + 1):
            x = case.x[:m]
            layer(x)
            fused.linear(x, x, x[0], None, 1e-5, "rms_norm", *layer.packed.flatten())
        assert kernels(gpu.launches) <= verified
    assert not warnings(notices)


@pytest.mark.parametrize(
    ("model", "activations", "is_fitted"),
    [
        ("llama-8b", "mxfp4", True),
        slow("llama-70b-on-8", "mxfp8", False),
        slow("gpt-oss-20b", "bf16", False),
    ],
)
def test_all_that_a_real_model_can_reach_is_checked_before_traffic(model, activations, is_fitted):
    reached, checked = amd_coverage.coverage(model, activations, is_fitted)
    assert len(reached) > 40 and reached <= checked


def test_kernels_that_only_more_tokens_reach_count_as_unchecked(monkeypatch):
    monkeypatch.setattr("benchmarks.verifying.MAX_TOKENS", 1)
    reached, checked = amd_coverage.coverage("llama-70b-on-8", "bf16", tokens=(1, 300))
    assert reached & checked and reached - checked


@pytest.mark.parametrize("m", [3, slow(40)])
def test_a_wrong_tile_is_replaced_by_name(notices, m):
    with emulated() as gpu:
        layer = CASE.layer()
        wrong = CASE.plan(layer, m)
        gpu.tamper = misreading_scales(is_tile(wrong))
        assert CASE.wrong(layer(CASE.x[:m]), wrong.path)
        layer.warm_up(m)
        assert culprits(notices)[0] == wrong.name and CASE.plan(layer, m).tile != wrong.tile
        assert CASE.plan(layer, m).path == wrong.path
        assert CASE.wrong(layer(CASE.x[:m]), wrong.path) == 0


def test_a_wrong_asm_tile_is_replaced_by_another(notices):
    case = Case(260, 1024, 1024)
    with emulated() as gpu:
        layer = case.layer()
        mxfp4_linear.disable(DECODE, PREFILL)
        try:
            wrong = case.plan(layer)
            name = f"aiter_{wrong.block_m}x{wrong.block_n}"
            gpu.tamper = misreading_scales(lambda launch: launch.name == name)
            layer.warm_up(case.m)
            assert culprits(notices) == [wrong.name] and case.plan(layer).path == ASM
            assert case.wrong(layer(case.x), ASM) == 0
        finally:
            mxfp4_linear.disable()


def test_a_path_that_does_not_compile_at_this_size_is_replaced(notices):
    def refuse(launch):
        if launch.name == "decode_kernel":
            raise triton.TritonError("no such layout")
        return launch.code

    with emulated() as gpu:
        layer, gpu.tamper = CASE.layer(), refuse
        layer.warm_up(2)
        assert culprits(notices) == [DECODE] and "no such layout" in notices.text
        assert CASE.wrong(layer(CASE.x[:2]), PREFILL) == 0


@pytest.mark.parametrize("arch", ["gfx950", slow("gfx942")])
def test_a_wrong_transform_is_replaced_by_plain_torch(notices, arch):
    case = Case(2, 64, 256, transform=block_matrices(32, 256))
    with emulated(arch, aiter=False) as gpu:
        layer = case.layer()
        gpu.tamper = dropping("v_mfma", lambda launch: "STAGING" in launch.constants)
        layer.warm_up(2)
        assert culprits(notices) == [STAGING]
        assert case.wrong(layer(case.x), DECODE) == 0


@pytest.mark.parametrize(
    ("producer", "tamper"),
    [
        ("rms_norm", ("v_rsq_f32", "v_rcp_f32")),
        slow("silu_mul", ("v_exp_f32", "v_rcp_f32")),
        slow("layer_norm", ("v_rsq_f32", "v_rcp_f32")),  # found when it is first called
    ],
)
def test_a_wrong_producer_is_replaced_by_plain_torch(notices, producer, tamper):
    x = torch.randn(2, CASE.k * (2 if producer == "silu_mul" else 1)).bfloat16()
    weight = None if producer == "silu_mul" else torch.randn(CASE.k).bfloat16()
    inputs = x.chunk(2, 1) if producer == "silu_mul" else (x, None)
    made, _ = row_reference.map_rows(inputs[0], 1, producer, inputs[1], weight, eps=1e-5)
    with emulated() as gpu:
        layer = CASE.layer()
        gpu.tamper = rewriting(
            *tamper,
            lambda launch: (
                launch.name == "map_kernel" and launch.constants["FOLD"].kind == producer
            ),
        )
        warming.warm_up([layer.packed], x.dtype, 2, producers=True)
        assert culprits(notices) == [f"fused_{producer}"] * (producer != "layer_norm")
        y, _ = fused.linear(x, None, weight, None, 1e-5, producer, *layer.packed.flatten())
        assert culprits(notices) == [f"fused_{producer}"] and torch.equal(y, layer(made))


def test_with_nothing_left_warm_up_says_so():
    with emulated("gfx942") as gpu:
        layer = Case(1, 32, 256, "bf16").layer()
        gpu.tamper = dropping("v_mfma")
        with pytest.raises(RuntimeError, match="no other kernel is left"):
            layer.warm_up(1)


@pytest.mark.parametrize("path", [PAIRS, slow(GROUPED)])
def test_a_wrong_experts_kernel_is_replaced_by_name(notices, path):
    case = expert_cases.Case(3, 2, 320, 64, "mxfp8", batch_invariant=path == GROUPED)
    with emulated(aiter=False) as gpu:
        module, inputs = case.module(), case.tokens(1)
        problem = expert_cases.problem_of(module, *inputs[:2])
        wrong = experts_planning.choose(problem, module.packed.up.spec.target)
        gpu.tamper = misreading_scales(
            lambda launch: (
                is_tile(wrong.down)(launch)
                and launch.constants["K"] == 64
                and ("x_scales_ptr" in launch.constants) == wrong.down.fused
            )
        )
        assert wrong.path == path and case.wrong(module(*inputs), *inputs).any()
        module.warm_up(1, case.top_k)
        assert problem.down.names(path, wrong.down)[0] in culprits(notices)
        case.check(module(*inputs), *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", expert_cases.VARIED)
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_sound_experts_pass_in_silence(notices, arch, name):
    case = expert_cases.VARIED[name]
    with emulated(arch):
        x = case.tokens(1)[0]
        case.module().warm_up(9, case.top_k, x.dtype)
    assert not warnings(notices)


def test_aiter_can_be_switched_off_and_is_then_never_called(monkeypatch, notices):
    case = Case(260, 1024, 256)
    monkeypatch.setenv("MXFP4_LINEAR_DISABLE", "aiter")
    with emulated():
        del sys.modules["aiter"].gemm_a4w4_asm
        layer = case.layer()
        assert case.plan(layer, 4096).path == PREFILL and not warnings(notices)


@pytest.mark.parametrize("name", ["triton_decod", "triton_decode:big", "native"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match=f"cannot switch off '{name}': choose from aiter, "):
        mxfp4_linear.disable(name)
