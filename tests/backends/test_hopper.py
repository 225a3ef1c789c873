"""The Hopper and portable backends on a GPU. The layer's own tests run there too."""

import functools
from dataclasses import replace

import pytest
import torch
import triton

from mxfp4_linear import MXFP4Linear, backends, planning, use_table
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning import devices, hopper, tables
from mxfp4_linear.planning.hopper import dealing
from mxfp4_linear.tools.workload import Workload
from tests import oracle
from tests.backends.offline import activations_for, can_split, tile_name
from weight_tools import MXFP4Tensor, dequantize, quantize

pytestmark = pytest.mark.gpu
SM90 = devices.family_named("sm90")
STREAM_TILES = [tile for tile in hopper.TILES if tile.path == hopper.STREAM]
SHIPPED_SHAPES = sorted(tables.read_table(tables.SHIPPED / "sm90.json").by_shape)


@pytest.fixture(autouse=True)
def needs_hopper():
    if backends.detect(torch.device("cuda")) != SM90:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(backends, "detect", lambda device: devices.PORTABLE)


@functools.lru_cache(maxsize=2)
def workload_of(n, k, activations):
    return Workload(n, k, "cuda", activations, bias=True)


def run(tokens, plan):
    tokens.check(tokens.forced(plan)(tokens.workload.layer))


def path_of(layer, x):
    return planning.choose(linear_op.describe(layer.packed, len(x), x.dtype), SM90).path


def one_plan_a_path(problem):
    return planning.best_of_each_kind(planning.ranked(problem, SM90))


@pytest.mark.parametrize("tile", hopper.TILES, ids=tile_name)
@pytest.mark.parametrize(("n", "k", "split_k"), [(1000, 2920, 3), (34816, 8192, 1)])
def test_every_tile_on_a_ragged_and_a_long_shape(tile, n, k, split_k):
    m = tile.block_m + 1 + tile.block_m // 3
    if tile.path == hopper.STREAM:  # it takes one tile of tokens, and whole tiles of K
        m, k = tile.block_m - 3, k // 64 * 64
    workload = workload_of(n, k, activations_for(tile))
    tokens = workload.tokens(m)
    split_k = split_k if can_split(tile) else 1
    plans = [replace(tile, split_k=split_k, stages=depth) for depth in hopper.STAGES[tile.path]]
    assert hopper.allows(tokens.problem, plans[0])
    for plan in plans:
        if hopper.allows(tokens.problem, plan):
            run(tokens, plan)
    if tile.path in (hopper.PIPELINE, hopper.STREAM):
        half = hopper.tiles.layers(tile)[0] // 2  # above it, the halves of x overlap
        for fewer in half, half + 1, 2 * half - 1:
            run(workload.tokens(fewer), plans[0])


@pytest.mark.parametrize(
    ("n", "k", "bias"), [(16, 40, True), (1008, 2920, True), (5008, 4160, False)]
)
@pytest.mark.parametrize("activations", ["mxfp8", "mxfp4"])
def test_the_expanded_weight_on_ragged_shapes(n, k, bias, activations):
    workload = Workload(n, k, "cuda", activations, bias=bias)
    if bias:  # as a shard of a longer one may be
        workload.layer.bias.data = workload.layer.bias.repeat(2).roll(1)[1 : n + 1]
    for m in 129, 1031:
        tokens = workload.tokens(m)
        assert hopper.allows(tokens.problem, hopper.EXPANDING)
        run(tokens, hopper.EXPANDING)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_fp8_cores_give_results_in_other_types(dtype):
    tokens = Workload(1000, 1500, "cuda", "mxfp8", dtype, bias=True).tokens(700)
    run(tokens, replace(hopper.TILES[-1], stages=4))


@pytest.mark.parametrize("tile", [t for t in hopper.TILES if t.block_m >= 128], ids=tile_name)
def test_several_bands_of_tokens_of_which_the_last_is_short(tile):
    plan = replace(tile, split_k=3 if can_split(tile) else 1, stages=hopper.STAGES[tile.path][0])
    for m in 1025, 2700:
        run(workload_of(1000, 2920, activations_for(tile)).tokens(m), plan)


@pytest.mark.parametrize("tile", STREAM_TILES, ids=tile_name)
def test_shares_that_differ_by_a_strip_and_end_inside_one(tile):
    n = 2 * hopper.tiles.MULTIPROCESSORS * tile.block_n - 1001
    tokens = Workload(n, 1216, "cuda", bias=True).tokens(tile.block_m)
    for depth in hopper.STAGES[tile.path]:
        if hopper.allows(tokens.problem, plan := replace(tile, stages=depth)):
            run(tokens, plan)
        else:
            assert depth > hopper.STAGES[tile.path][0]


@pytest.mark.parametrize("activations", ["bf16", "mxfp8"])
@pytest.mark.parametrize("n", [1100, 9000, 20000])
def test_programs_that_share_tiles_repeat_bit_for_bit(n, activations):
    workload, deals = Workload(n, 8200, "cuda", activations, bias=True), []
    plan = planning.Plan(hopper.PIPELINE, 192, 128, 128, warps=8, stages=3)
    plan = plan if activations == "bf16" else replace(plan, path=hopper.FP8, stages=4)
    for m in 130, 300, 700:
        tokens = workload.tokens(m)
        deals.append(dealing.deal(tokens.problem, plan))
        forced = tokens.forced(plan)
        tokens.check(first := forced(workload.layer))
        assert all(torch.equal(forced(workload.layer), first) for _ in range(30))
    assert any(deal.tiles for deal in deals)


def test_the_fp8_cores_keep_their_bound_on_positive_operands():
    """Sums that stayed in those cores would come out a quarter too small."""
    weight = quantize(torch.rand(4096, 18944, device="cuda"))
    layer, x = MXFP4Linear(weight, activations="mxfp8"), torch.rand(2048, 18944, device="cuda")
    assert path_of(layer, x) == hopper.FP8
    expected = torch.from_numpy(oracle.mxfp8(oracle.numbers(x[:64]))).cuda()
    error = (layer(x)[:64] / (expected @ dequantize(weight, torch.float64).T) - 1).abs().max()
    print(f"FP8 cores, positive operands: off by {error:.2e} at most")
    assert error <= 2**-11


@pytest.mark.parametrize(("m", "n"), [(130, 256), (2048, 1024), (4096, 4096)])
def test_cublas_keeps_that_bound_too(m, n):
    """The bias takes off most of each sum, or rounding to bf16 would hide the error."""
    weight = quantize(torch.rand(n, 18944, device="cuda"))
    w, x = dequantize(weight, torch.float64), torch.rand(m, 18944, device="cuda").bfloat16()
    sums = torch.from_numpy(oracle.mxfp8(oracle.numbers(x[:64]))).cuda() @ w.T
    layer = MXFP4Linear(weight, -sums.mean(0).bfloat16(), activations="mxfp8")
    problem, y = linear_op.describe(layer.packed, m, x.dtype), x.new_empty(m, n)
    backends.backend_of(SM90).runner(problem, hopper.EXPANDING)(x, layer.packed, y)
    error = ((y[:64].double() - layer.bias) / sums - 1).abs().max()
    print(f"cuBLAS, positive operands: off by {error:.2e} at most")
    assert error <= 2**-11


@pytest.mark.parametrize("drop", [11, 12])
def test_only_a_weight_that_is_exact_in_e4m3_takes_the_fp8_cores(drop, notices):
    codes = torch.randint(256, (4096, 2048), dtype=torch.uint8, device="cuda")
    scales = 127 - torch.randint(drop + 1, (4096, 128), dtype=torch.uint8, device="cuda")
    q = MXFP4Tensor(codes, scales, (4096, 4096))
    layer = MXFP4Linear(q, activations="mxfp8")
    assert ("does without triton_fp8" in notices.text) == (drop == 12)
    identity = torch.eye(4096, dtype=torch.bfloat16, device="cuda")
    assert (path_of(layer, identity) in hopper.tiles.ON_FP8_CORES) == (drop == 11)
    assert torch.equal(layer(identity).T.float(), dequantize(q))


def test_layers_and_inputs_that_share_a_kernel_keep_their_own_descriptors():
    workload = Workload(4400, 1024, "cuda")
    q, inputs = workload.weight, [workload.tokens(16) for _ in range(3)]
    negated = MXFP4Linear(MXFP4Tensor(q.codes ^ 0x88, q.scales, q.shape))
    for plan in one_plan_a_path(inputs[0].problem):
        forced = inputs[0].forced(plan)
        for tokens in inputs * 2:
            forced.x = tokens.x
            tokens.check(forced(workload.layer))
            tokens.check(-forced(negated))


@pytest.mark.parametrize(("n", "k"), SHIPPED_SHAPES)
def test_every_shipped_entry(n, k):
    workload = Workload(n, k, "cuda")
    for entry in tables.in_force().entries(SM90, n, k):
        for m in set(entry.m):
            tokens = workload.tokens(m)
            assert planning.choose(tokens.problem, SM90) == entry.plan
            tokens.check(workload.layer(tokens.x))


@pytest.mark.parametrize("k", [96, 640, 2880, 3696])
@pytest.mark.parametrize("split_k", [2, 7, 16])
def test_splits_that_run_past_k(k, split_k):
    tokens = Workload(2200, k, "cuda").tokens(9)
    for plan in one_plan_a_path(tokens.problem):
        if plan.split_k == 1:
            run(tokens, replace(plan, split_k=split_k))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("m", [5, 70])
def test_every_path_keeps_wider_inputs_exact(dtype, m):
    tokens = Workload(300, 1500, "cuda", dtype=dtype, bias=True).tokens(m)
    for plan in one_plan_a_path(tokens.problem):
        run(tokens, plan)


@pytest.mark.parametrize("family", [SM90, devices.PORTABLE], ids=lambda family: family.name)
@pytest.mark.parametrize("m", [5, 70])
def test_fp32_sums_do_not_drift_toward_zero(family, m, monkeypatch):
    """Left in the tensor cores, they come out ten times as far off as this."""
    monkeypatch.setattr(backends, "detect", lambda device: family)
    workload = Workload(300, 8192, "cuda", dtype=torch.float32)
    tokens = workload.tokens(m)
    exact = tokens.x.double() @ dequantize(workload.weight, torch.float64).T
    for plan in planning.best_of_each_kind(planning.ranked(tokens.problem, family)):
        y = tokens.forced(plan)(workload.layer)
        assert (y - exact).norm() / exact.norm() < 2**-21, plan


def test_both_sides_of_every_switch():
    workload = Workload(1536, 1024, "cuda", bias=True)
    plans = planning.distinct_plans(workload.tokens(4096).problem, SM90)
    assert len({plan.path for plan in plans}) > 1
    for m in {m for first in plans.values() for m in (first - 1, first)}:
        tokens = workload.tokens(m)
        tokens.check(workload.layer(tokens.x))


@pytest.mark.parametrize("scales", [range(129), range(100, 200), range(125, 253)], ids=str)
def test_every_code_at_every_scale(scales):
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").repeat(len(scales), 1)
    exponents = torch.tensor(scales, dtype=torch.uint8, device="cuda")[:, None].repeat(1, 16)
    q = MXFP4Tensor(codes, exponents, (len(scales), 512))
    layer = MXFP4Linear(q)
    assert layer.spec.family == "sm90"
    assert torch.equal(layer.dequantize(), dequantize(q))
    identity = torch.eye(512, dtype=torch.bfloat16, device="cuda")
    for rows in 4, 16, 512:
        y = torch.cat([layer(x) for x in identity.split(rows)])
        assert torch.equal(y.T.float(), dequantize(q))


def test_an_extreme_spread_of_scales_takes_the_portable_kernel(notices):
    codes = torch.randint(256, (253, 32), dtype=torch.uint8, device="cuda")
    scales = torch.arange(253, dtype=torch.uint8, device="cuda")[:, None].repeat(1, 2)
    q = MXFP4Tensor(codes, scales, (253, 64))
    layer = MXFP4Linear(q)
    assert "portable kernel: its scales span" in notices.text
    identity = torch.eye(64, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(layer(identity).T.float(), dequantize(q))
    assert torch.equal(layer.dequantize(), dequantize(q))


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize(
    ("activations", "dtype"),
    [("bf16", torch.bfloat16), ("bf16", torch.float32), ("mxfp4", torch.float16)],
)
def test_every_portable_plan(activations, dtype):
    tokens = Workload(203, 2101, "cuda", activations, dtype, bias=True).tokens(37)
    for plan in planning.ranked(tokens.problem, devices.PORTABLE):
        if plan.split_k in (1, 8):
            run(tokens, plan)


@pytest.mark.parametrize(("n", "k"), [(32768, 64), (64, 32768)])
@pytest.mark.parametrize("path", [hopper.DECODE, hopper.PIPELINE, "portable"])
def test_more_than_2_to_the_31_elements(n, k, path, request, monkeypatch):
    if path == "portable":
        request.getfixturevalue("portable")
    else:
        tile = [tile for tile in hopper.TILES if tile.path == path][-1]
        plan = replace(tile, stages=hopper.STAGES[path][0])
        monkeypatch.setattr(planning, "choose", lambda problem, family: plan)
    use_table()  # forgets the plans of earlier calls
    tokens = Workload(n, k, "cuda").tokens(1021)
    y = tokens.workload.layer(tokens.x.repeat(65, 1))
    assert y.shape[0] * max(n, k) > 2**31
    for rows in y.split(1021):
        tokens.check(rows)
    del y, rows
    use_table()
    torch.cuda.empty_cache()


def test_split_k_repeats_bit_for_bit():
    tokens = Workload(2112, 7168, "cuda", dtype=torch.float32).tokens(16)
    for plan in one_plan_a_path(tokens.problem):
        forced, layer = tokens.forced(plan), tokens.workload.layer
        first = forced(layer)
        assert all(torch.equal(forced(layer), first) for _ in range(100))


def test_graphs_and_streams_share_no_workspace():
    workload = Workload(512, 14336, "cuda")
    layer, inputs = workload.layer, [workload.tokens(4) for _ in range(2)]
    assert planning.choose(inputs[0].problem, SM90).split_k > 1
    layer(inputs[0].x)
    graphs, results = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, tokens in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append([layer(tokens.x) for _ in range(50)])
    large = workload.tokens(512)
    large.check(layer(large.x))
    for graph, tokens, ys in zip(graphs, inputs, results, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                graph.replay()
                ys.append(layer(tokens.x))
    torch.cuda.synchronize()
    for tokens, ys in zip(inputs, results, strict=True):
        for y in ys:
            tokens.check(y)


@pytest.mark.parametrize("activations", ["bf16", "mxfp4"])
@pytest.mark.parametrize(("m", "size"), [*((m, 4096) for m in (2, 16, 32, 200)), (16, 12288)])
def test_a_kernel_that_starts_early_waits_for_its_input(activations, m, size):
    layer = Workload(size, size, "cuda", activations).layer  # the larger one is streamed
    x = torch.randn(m, size, device="cuda").bfloat16()

    def chain(between):
        y = x
        for _ in range(8):
            y = layer(y)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected) and y.isfinite().all()


def test_traffic_compiles_nothing_after_warm_up(monkeypatch):
    layer, compiled = Workload(1408, 1216, "cuda", "mxfp4", bias=True).layer, []
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **about: compiled.append(about["repr"]),
    )
    layer.warm_up(4096)
    assert compiled
    compiled.clear()
    x = torch.randn(4096, 1216, device="cuda").bfloat16()
    for m in range(1, 4097):
        layer(x[:m])
    assert not compiled
