"""Plans for routed experts, which need no GPU."""

import json
import random
from dataclasses import asdict, replace

import pytest

from mxfp4_linear import use_table
from mxfp4_linear.planning import experts, tables
from mxfp4_linear.planning.devices import FAMILIES, family_named
from mxfp4_linear.planning.experts import load
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS, ExpertsProblem, Routing

GPUS = [family for family in FAMILIES if family.name != "cpu"]
QWEN = ExpertsProblem(1, Routing(8, 128, 128), 2048, 768)
H100 = family_named("h100")


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_any_problem_has_a_plan(family):
    draw = random.Random(0)
    for _ in range(40):
        count, block = draw.choice([1, 3, 64, 896]), draw.choice([0, 0, 32, 128])
        problem = ExpertsProblem(
            int(2 ** draw.uniform(0, 14)),
            Routing(draw.choice([1, 2, 10, 16, 64]), count, count * draw.choice([1, 8])),
            *(int(2 ** draw.uniform(0, 7)) * (block or 1) for _ in range(2)),
            draw.choice(["bf16", "mxfp4", "mxfp8"]),
            draw.choice(["bfloat16", "float16", "float32"]),
            transform_blocks=(block, block),
            batch_invariant=draw.random() < 0.3,
        )
        assert experts.allows(problem, experts.choose(problem, family), family), problem


@pytest.mark.parametrize("family", GPUS, ids=lambda family: family.name)
def test_one_token_is_not_sorted_unless_batch_invariant(family):
    assert experts.choose(QWEN, family).path == PAIRS
    for other in replace(QWEN, m=512), replace(QWEN, batch_invariant=True):
        assert experts.choose(other, family).path == GROUPED


def test_expected_tiles_are_those_of_random_routing():
    projection, draw = replace(QWEN, m=600).up, random.Random(0)
    found = dict.fromkeys((32, 16), 0.0)
    for _ in range(20):
        ids = [expert for _ in range(600) for expert in draw.sample(range(128), 8)]
        for whole, rest in (divmod(ids.count(expert), 32) for expert in range(128)):
            found[32] += (whole + (rest > 16)) / 20
            found[16] += (0 < rest <= 16) / 20
    assert load.tiles_by_height(projection, (32, 16)) == pytest.approx(found, rel=0.03)


@pytest.fixture
def table_with(tmp_path):
    def use(plan):
        entry = {"experts": 128, "top_k": 8, "hidden": 2048, "intermediate": 768, "m": [1, 4]}
        entry |= {"activations": ["bf16"], "plan": asdict(plan), "evidence": "timed"}
        table = {"format_version": 2, "device": "h100", "entries": [], "experts": [entry]}
        (tmp_path / "table.json").write_text(json.dumps(table))
        use_table(tmp_path / "table.json")

    yield use
    use_table()


def test_a_table_beats_the_model_where_it_applies(table_with):
    tuned = [*experts.costs(QWEN, H100)][-1]
    table_with(tuned)
    assert (experts.choose(QWEN, H100), experts.choose(QWEN, H100).source) == (tuned, "table")
    for other in {"m": 5}, {"activations": "mxfp8"}, {"routing": Routing(8, 128, 256)}:
        assert experts.choose(replace(QWEN, **other), H100).source == "model"
    assert {1, 5} <= set(experts.distinct_calls(replace(QWEN, m=8), H100))


def test_an_entry_that_cannot_run_is_ignored_with_a_warning(table_with, notices):
    plan = experts.choose(replace(QWEN, m=512), H100)
    table_with(replace(plan, down=replace(plan.down, block_m=48)))
    assert experts.choose(QWEN, H100).source == "model" and "ignoring" in notices.text


@pytest.mark.parametrize("version", [1, 2])
def test_a_table_is_written_as_it_was_under_the_present_version(tmp_path, version):
    shipped, path = (tables.SHIPPED / "sm90.json").read_text(), tmp_path / "table.json"
    path.write_text(shipped.replace('"format_version":2', f'"format_version":{version}'))
    table = tables.read_table(path)
    assert (table.format_version, table.to_json()) == (version, shipped)
