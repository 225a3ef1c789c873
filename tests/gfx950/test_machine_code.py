"""What the compiler makes of the plans: spills, LDS, the width of loads."""

import random
from dataclasses import replace

import pytest
import triton

from mxfp4_linear import planning
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd import gemms
from mxfp4_linear.planning.amd.chips import ASM, GENERIC, MI300X, MI355X
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import plans, shapes
from tests.gfx950.compiled import compile_plan, defects, weight_loads
from tests.gfx950.hazards import hazards
from tests.gfx950.interpreter.assembly import parse_assembly

SETTINGS = {
    "mxfp4": ("gfx950", "mxfp4", ()),
    "mxfp4 without aiter": ("gfx950", "mxfp4", (ASM,)),
    "mxfp8": ("gfx950", "mxfp8", ()),
    "bf16": ("gfx950", "bf16", ()),
    "gfx942": ("gfx942", "bf16", ()),
}


def configs(setting, layers):
    """Each distinct plan that 1 to 4096 tokens get, with a problem that gets it."""
    arch, activations, unavailable = SETTINGS[setting]
    for n, k in layers:
        problem = Problem(4096, n, k, activations, unavailable=frozenset(unavailable))
        for plan, m in planning.distinct_plans(problem, family_named(arch)).items():
            yield arch, replace(problem, m=m), plan


def all_defects(configs):
    return {config: found for config in configs if (found := defects(*config))}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_sample_of_the_configs_for_real_layers(setting):
    sampler = random.Random(setting)
    layers = sampler.sample(shapes.LAYERS, 12 if setting == "mxfp4" else 3)
    ours = ([c for c in configs(setting, [layer]) if c[2].path != ASM] for layer in layers)
    assert not all_defects(map(sampler.choice, ours))


@pytest.mark.slow
def test_every_config_for_real_layers():
    assert not all_defects(configs("mxfp4", sorted(set(shapes.LAYERS))))


@pytest.mark.slow
@pytest.mark.parametrize("setting", list(SETTINGS)[1:])
def test_one_config_of_each_kind_in_the_other_settings(setting):
    """Configs of one kind differ only in constants: strides and trip counts."""

    def kind(arch, problem, plan):
        steps = -(-problem.k // 256) * 256 // plan.block_k
        edges = problem.n % plan.block_n, problem.k % 256, plan.split_k - 1, steps % plan.split_k
        return replace(plan, split_k=1), *map(bool, edges)

    by_kind = {kind(*config): config for config in configs(setting, sorted(set(shapes.LAYERS)))}
    assert not all_defects(by_kind.values())


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["mxfp4", "mxfp8", "bf16", "gfx942"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_tile_with_the_most_demanding_operands(setting, dtype):
    arch, activations, _ = SETTINGS[setting]
    problem = Problem(100, 2100, 23000, activations, dtype, dtype)
    chip = MI355X if arch == "gfx950" else MI300X
    usable = gemms.usable_tiles(problem, chip, lambda tile: True)
    # Only a weight-only GEMM sees the dtype of x, beyond its own result's.
    usable = usable if dtype == "bfloat16" or activations == "bf16" else usable[-1:]
    assert not all_defects((arch, problem, plan) for plan in usable)


def test_defects_are_noticed():
    problem = Problem(4096, 4096, 4096, "bf16")
    too_large = plans.prefill("bf16", block_m=256, block_n=512, warps=8)
    assert "spills" in defects("gfx950", problem, too_large)[0]
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        defects("gfx942", problem, plans.generic_decode(block_m=64, block_k=1024, warps=8))
    narrow = compile_plan("gfx950", problem, plans.generic_prefill(GENERIC, block_n=16, block_k=64))
    assert weight_loads(narrow[-1]) - {"buffer_load_dwordx4"}


@pytest.mark.parametrize(("padding", "count"), [("", 2), ("s_nop 1", 1), ("s_nop 11", 0)])
def test_missing_wait_states_are_noticed(padding, count):
    program = f"""
        v_mfma_f32_16x16x32_bf16 v[0:3], v[4:7], v[8:11], v[12:15]
        {padding}
        v_cvt_scalef32_pk_fp4_bf16 v12, v20, v21
        {padding}
        v_mov_b32_dpp v22, v12 row_shr:1 row_mask:0xf bank_mask:0xf
    """
    assert len(hazards(parse_assembly(program))) == count
