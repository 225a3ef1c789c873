"""What can be known of the NVIDIA kernels without a GPU: they compile, and to the intended code."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton

from mxfp4_linear.backends import backend_of, steps
from mxfp4_linear.planning import Problem, devices, hopper, ranked
from tests.backends.offline import (
    MULTIPLIES,
    activations_for,
    can_split,
    compile_plan,
    compiling_for,
    machine_code,
    main_loop,
    resources,
    tile_name,
)

SAMPLE = (*hopper.TILES[::11], hopper.TILES[-1])


@pytest.mark.parametrize(
    "tile",
    [
        tile if tile in SAMPLE else pytest.param(tile, marks=pytest.mark.slow)
        for tile in hopper.TILES
    ],
    ids=tile_name,
)
@pytest.mark.parametrize("split_k", [1, 3])
def test_weights_are_decoded_in_registers_and_nothing_spills(tile, split_k, request):
    k = 12352 if tile.path == hopper.STREAM else 12296
    problem = Problem(tile.block_m, 5008, k, activations_for(tile), bias_dtype="bfloat16")
    plan = replace(
        tile, split_k=split_k if can_split(tile) else 1, stages=hopper.STAGES[tile.path][0]
    )
    kernel = compile_plan(problem, plan)[tile.path == hopper.FP8]  # which first quantizes x
    assert kernel.metadata.shared <= hopper.tiles.shared_bytes(problem, plan)
    opcodes = Counter(text.split()[0].partition(".")[0] for text in main_loop(kernel))
    assert opcodes[MULTIPLIES[tile.path]]
    assert not opcodes.keys() & {"SHFL", "STS", "LDL", "STL"}
    if tile.path in (hopper.PIPELINE, hopper.FP8):
        assert "STG.E.U16" not in machine_code(kernel)  # results leave 16 bytes at a time
    is_tight = (tile.block_m, tile.block_n) in ((64, 256), (160, 192)) and plan.split_k == 1
    if is_tight and triton.__version__.startswith("3.9"):
        reason = "Triton 3.9 computes thread indices before the warps part, and spills them"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert resources(kernel)["STACK"] == 0


def fp32_plan(tile):
    problem = Problem(tile.block_m, 5008, 12296, dtype="float32", bias_dtype="float32")
    return problem, replace(tile, stages=hopper.STAGES[tile.path][0])


@pytest.mark.parametrize(
    "tile",
    [
        tile if tile in SAMPLE else pytest.param(tile, marks=pytest.mark.slow)
        for tile in hopper.TILES
        if hopper.allows(*fp32_plan(tile))
    ],
    ids=tile_name,
)
def test_the_second_sums_of_fp32_fit_in_registers(tile):
    loop = main_loop(compile_plan(*fp32_plan(tile))[1])
    assert not [text for text in loop if text.startswith(("LDL", "STL"))]


def test_the_weight_is_expanded_16_bytes_at_a_time():
    kernel = compile_plan(Problem(300, 5008, 12296, "mxfp8"), hopper.EXPANDING)[1]
    assert resources(kernel)["STACK"] == 0
    assert "LDG.E.128" in machine_code(kernel) and "STG.E.128" in machine_code(kernel)


@pytest.mark.parametrize(
    ("activations", "dtype", "transform"),
    [
        ("mxfp4", "bfloat16", torch.empty(32, 32)),
        ("mxfp8", "float16", torch.empty(8, 128, 128, dtype=torch.bfloat16)),
        ("bf16", "float32", torch.empty(256, 4, 4)),
    ],
)
@pytest.mark.parametrize(("family", "capability"), [("sm90", 90), ("portable", 80)])
def test_staged_calls_compile(activations, dtype, transform, family, capability):
    problem = Problem(20, 300, 1024, activations, dtype, dtype, transform.shape[-1])
    plan = ranked(problem, devices.family_named(family))[0]
    kernels = compile_plan(problem, plan, family, capability, transform)
    assert kernels[0].name == "stage_kernel" and len(kernels) == 2 + (plan.split_k > 1)
    assert all(resources(kernel)["STACK"] == 0 for kernel in kernels)


@pytest.mark.parametrize(("family", "words"), [("sm90", torch.int32), ("portable", torch.uint8)])
def test_dequantizing_is_one_kernel(family, words):
    packed = torch.empty(16, dtype=words)
    with compiling_for() as kernels:
        backend_of(devices.family_named(family)).dequantize(packed, packed, 100, 1000)
    assert [kernel.name for kernel in kernels] == ["dequantize_kernel"]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8, 8), torch.float32),
        ((16, 16), torch.float16),
        ((8, 32, 32), torch.bfloat16),
        ((2, 128, 128), torch.float32),
    ],
)
def test_block_transform_uses_the_matrix_cores_from_16(shape, dtype):
    with compiling_for() as kernels:
        steps.transform(
            torch.empty(4, 256, dtype=dtype), torch.empty(shape, dtype=dtype), True, dtype
        )
    assert ("mma" in kernels[0].asm["ptx"]) == (shape[-1] >= 16)
    assert kernels[0].metadata.shared <= hopper.tiles.SHARED_BYTES
