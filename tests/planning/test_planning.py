import itertools
import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4_linear import plan, planning, use_table
from mxfp4_linear.planning import Problem, buckets, devices, hopper, ranked, tables
from mxfp4_linear.planning.hopper import dealing

ENTRY = {
    "n": 1000,
    "k": 3000,
    "m": [3, 5],
    "activations": ["bf16"],
    "evidence": "timed",
    "plan": {
        "path": "triton_decode",
        "block_m": 4,
        "block_n": 16,
        "block_k": 128,
        "split_k": 3,
        "warps": 4,
        "stages": 2,
    },
}
VERSION_1 = {"format_version": 1, "device": "H100", "entries": [ENTRY]}


@pytest.fixture
def table(tmp_path):
    def write(content, encoding="utf-8"):
        path = tmp_path / "my table.json"
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path.write_text(text, encoding, newline="\r\n")
        return path

    yield write
    use_table()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_table_covers_its_range_only(table, encoding):
    use_table(table(VERSION_1, encoding))
    sources = [plan(m, 1000, 3000, "h100").source for m in range(2, 7)]
    assert sources == ["model", "table", "table", "table", "model"]
    chosen = plan(4, 1000, 3000, "SM90")
    assert (chosen.split_k, chosen.evidence) == (3, "timed")
    assert plan(4, 1000, 3000, "h100", "mxfp4").source == "model"
    assert plan(4, 1000, 3000, "h100", batch_invariant=True).split_k == 1
    assert plan(4, 1000, 3000, "mi355x", "bf16").source == "model"
    starts = planning.distinct_plans(Problem(64, 1000, 3000), devices.family_named("h100"))
    assert starts[chosen] == 3
    assert starts[plan(6, 1000, 3000, "h100")] in (1, 6)


def test_the_environment_can_name_the_table(table, monkeypatch):
    monkeypatch.setenv("MXFP4_LINEAR_TABLE", str(table(VERSION_1)))
    assert plan(4, 1000, 3000, "h100").source == "table"


def test_an_entry_that_the_device_cannot_run_is_ignored_aloud(table, notices):
    use_table(table(VERSION_1 | {"entries": [ENTRY | {"plan": ENTRY["plan"] | {"block_k": 96}}]}))
    assert plan(4, 1000, 3000, "h100").source == "model"
    assert "ignoring the tuned entry for N=1000, K=3000" in notices.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(VERSION_1)[:-9], "Invalid JSON"),
        ("", "Invalid JSON"),
        (VERSION_1 | {"format_version": 3}, "reads versions 1 and 2, not 3"),
        (VERSION_1 | {"device": "h1000"}, "unknown device 'h1000'"),
        (VERSION_1 | {"entries": [ENTRY | {"m": [5, 3]}]}, r"entries\.0\.m: .* above the last"),
        (VERSION_1 | {"entries": [ENTRY | {"plan": {"path": "x", "splitk": 2}}]}, "splitk"),
        (" " * (tables.MAX_TABLE_BYTES + 1), "over the 16 MiB limit"),
    ],
    ids=range(7),
)
def test_a_damaged_table_is_named(table, content, message):
    with pytest.raises(ValueError, match=f"my table.json .*{message}"):
        use_table(table(content))


def test_utf_16_is_named(table):
    with pytest.raises(ValueError, match="save the tuned table as UTF-8"):
        use_table(table(VERSION_1, "utf-16"))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(field=st.sampled_from([*ENTRY, *ENTRY["plan"]]), data=st.data())
def test_any_value_in_a_table_gives_a_plan_or_a_clear_error(tmp_path_factory, field, data):
    value = data.draw(
        st.none() | st.integers() | st.text(max_size=3) | st.lists(st.integers(-1, 9))
    )
    change = {field: value} if field in ENTRY else {"plan": ENTRY["plan"] | {field: value}}
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps(VERSION_1 | {"entries": [ENTRY | change]}))
    try:
        use_table(path)
    except ValueError as error:
        assert "is not a valid tuned table" in str(error)
    else:
        assert plan(4, 1000, 3000, "h100").block_k % 64 == 0
    finally:
        use_table()


@pytest.mark.parametrize("path", sorted(tables.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_every_shipped_entry_is_used_and_can_be_switched_off(path, table):
    shipped = tables.read_table(path)
    assert shipped.device == path.stem
    assert (
        tables.Table.model_validate_json(shipped.to_json()).by_shape.keys()
        == shipped.by_shape.keys()
    )
    for entry in shipped.entries:
        for m in entry.m:
            chosen = plan(m, entry.n, entry.k, path.stem, entry.activations[0])
            assert (chosen, chosen.source) == (entry.plan, "table")
    use_table(shipped=False)
    assert plan(m, entry.n, entry.k, path.stem, entry.activations[0]).source == "model"


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    m=st.integers(0, 70) | st.integers(0, 50_000),
    n=st.integers(1, 60_000),
    k=st.integers(1, 60_000),
    device=st.sampled_from(["h100", "a100", "cpu"]),
    activations=st.sampled_from(["bf16", "mxfp4"]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    invariant=st.booleans(),
)
def test_every_problem_has_a_plan_that_its_device_allows(
    m, n, k, device, activations, dtype, invariant
):
    chosen = plan(m, n, k, device, activations, dtype=dtype, batch_invariant=invariant)
    problem = Problem(max(m, 1), n, k, activations, dtype, batch_invariant=invariant)
    assert planning.planner(devices.family_named(device)).allows(problem, chosen)


def test_an_untuned_shape_is_planned_in_silence_with_few_kernels(notices):
    plans = {plan(m, 5000, 7000, "h100") for m in range(1, 4097)}
    assert {each.source for each in plans} == {"model"}
    assert 3 < len(plans) < len(planning.BUCKETS)
    assert not notices.records


@pytest.mark.parametrize("m", [1, 16, 300])
def test_batch_invariant_plans_on_hopper_sum_k_in_one_order(m):
    chosen = plan(m, 4096, 4096, "h100", dtype="float16", batch_invariant=True)
    assert (chosen.path, chosen.split_k, chosen.block_k) == ("triton_pipeline", 1, 128)


def test_a_ring_that_overflows_shared_memory_is_not_allowed():
    ring = planning.Plan("triton_pipeline", 128, 192, 128, warps=12, stages=4)
    allows = planning.planner(devices.family_named("h100")).allows
    assert allows(Problem(128, 4096, 4096), ring)
    assert not allows(Problem(128, 4096, 4096, dtype="float16"), ring)


@settings(derandomize=True, deadline=None)
@given(n=st.integers(1, 2**20), strips=st.integers(2, 6), split_k=st.sampled_from([1, 2, 3, 7, 16]))
def test_a_streams_shares_fit_its_tile_and_add_no_turn(n, strips, split_k):
    stream = planning.Plan("triton_stream", 8, 16 * strips, 128, split_k, warps=8, stages=3)
    shares, all_strips = hopper.tiles.shares(Problem(8, n, 1024), stream), math.ceil(n / 16)
    assert shares <= all_strips <= shares * strips
    fewest = math.ceil(all_strips / strips)
    assert math.ceil(shares * split_k / 132) == math.ceil(fewest * split_k / 132)


@pytest.mark.parametrize("change", [{"m": 17}, {"k": 4104}, {"dtype": "float16"}], ids=str)
def test_the_stream_kernel_is_not_given_what_it_cannot_read(change):
    stream = planning.Plan("triton_stream", 16, 64, 128, warps=8, stages=4)
    problem = Problem(16, 8192, 4096)
    assert hopper.allows(problem, stream)
    assert not hopper.allows(replace(problem, **change), stream)


def test_the_fp8_cores_take_only_many_quantized_tokens():
    def path(m=4096, activations="mxfp8", **options):
        return plan(m, 8192, 8192, "h100", activations, **options).path

    assert path(1024) == path(1024, "mxfp4") == hopper.FP8
    assert path() == path(activations="mxfp4") == hopper.EXPANDED
    assert path(dtype="float16") == path(unavailable=(hopper.EXPANDED,)) == hopper.FP8
    assert plan(4096, 8200, 8192, "h100", "mxfp8").path == hopper.FP8
    others = path(128), path(activations="bf16"), path(batch_invariant=True)
    assert {*others, path(unavailable=(hopper.FP8,))} == {hopper.PIPELINE}


@pytest.mark.parametrize(("n", "k"), [(3328, 3328), (17920, 1536), (1792, 12800)])
def test_fewer_tokens_get_another_plan_only_for_a_clear_gain(n, k):
    family, kept = devices.family_named("h100"), 0
    for few, many in itertools.pairwise(top for top in buckets(family) if top <= 128):
        problem, own, other = Problem(few, n, k), plan(few, n, k, "h100"), plan(many, n, k, "h100")
        kept += own != ranked(problem, family)[0]
        assert own == other or hopper.cost(problem, other) > 1.03 * hopper.cost(problem, own)
    assert kept


@pytest.mark.parametrize(
    ("device", "activations", "m", "sharing"),
    [
        ("h100", "mxfp8", 128, {"bf16", "mxfp4", "mxfp8"}),
        ("h100", "mxfp8", 129, {"mxfp4", "mxfp8"}),
        ("h100", "bf16", 129, {"bf16"}),
        ("a100", "bf16", 9000, {"bf16", "mxfp4", "mxfp8"}),
        ("mi355x", "mxfp8", 1, {"mxfp8"}),
    ],
)
def test_a_timed_plan_serves_operands_of_its_own_format(device, activations, m, sharing):
    assert {*devices.sharing_plans(activations, m, devices.family_named(device))} == sharing


@settings(derandomize=True, deadline=None)
@given(m=st.integers(129, 9000), n=st.integers(1, 60_000), k=st.integers(1, 60_000))
def test_every_program_of_a_deal_gets_a_step_and_none_waits_for_an_absent_one(m, n, k):
    problem, tile = Problem(m, n, k), planning.Plan(hopper.PIPELINE, 256, 128, 64, 1, 8, 4)
    deal = dealing.deal(problem, tile)
    tiles, steps = math.ceil(m / 256) * math.ceil(n / 128), math.ceil(k / 64)
    assert deal.tiles <= tiles and deal.dealers <= deal.programs <= 132
    assert deal.tiles * steps >= deal.dealers or not deal.tiles
    assert tiles * steps * 64 / 132 <= deal.columns <= math.ceil(tiles / 132) * steps * 64


def test_a_last_round_that_is_two_thirds_full_is_dealt_to_every_program():
    tile = planning.Plan(hopper.PIPELINE, 256, 128, 64, 1, 8, 4)
    deal = dealing.deal(Problem(256, 220 * 128, 8192), tile)
    assert deal.dealers == 132 and deal.columns == 220 * 8192 / 132


def test_large_weights_are_streamed_and_small_ones_are_not():
    assert plan(16, 20000, 8192, "h100").path == "triton_stream"
    assert "triton_stream" not in {plan(16, n, 512, "h100").path for n in range(500, 4000, 499)}


def test_hopper_splits_a_long_k_only_when_the_gpu_would_idle():
    assert plan(16, 512, 28672, "h100").split_k > 1
    assert plan(4096, 8192, 28672, "h100").split_k == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 8, 8, "tpu"), "unknown device 'tpu': choose from gfx950, mi355x"),
        ((1, 8, 8, "h100", "int8"), "unknown activations 'int8'"),
        ((-1, 8, 8, "h100"), "M cannot be negative"),
        ((1, 0, 8, "h100"), "N=0, K=8 is out of range"),
        ((1, 2**17, 2**17, "h100"), "N x K at most 4,000,000,000"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(*arguments)
