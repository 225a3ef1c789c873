"""The AMD planners."""

import csv
import json
from dataclasses import asdict, replace

import pytest

from benchmarks import fit_asm_model
from mxfp4_linear import planning, use_table
from mxfp4_linear.planning import Problem, gfx950, tables
from mxfp4_linear.planning.amd import asm_fit, cost, gemms
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import plans, shapes
from tests.gfx950.cases import Case
from tests.gfx950.emulation import emulated
from weight_tools.codec import ACTIVATIONS

MI355X = family_named("mi355x")


def plan(m, n, k, device="mi355x", activations="mxfp4", **options):
    return planning.plan(m, n, k, device, activations, **options)


def test_a_lone_layer_keeps_8_bit_activations_unless_asked():
    assert planning.plan(4096, 4096, 4096) == plan(4096, 4096, 4096, activations="mxfp8")
    assert planning.plan(4096, 4096, 4096) != plan(4096, 4096, 4096)


def test_every_real_layer_decodes_in_triton_and_prefills_in_asm():
    assert len(shapes.LAYERS) == 128
    for n, k in shapes.LAYERS:
        assert [plan(m, n, k, "MI355X").path for m in (1, 4096)] == [DECODE, ASM], (n, k)
        assert plan(4096, n, k, bias=True).path == ASM
        assert plan(4096, n, k, "gfx950", unavailable=(ASM,)).path == PREFILL


def test_the_real_layers_are_those_of_the_shared_list(external_data):
    with open(external_data / "shapes" / "dense_models.csv") as file:
        assert [(int(row["n"]), int(row["k"])) for row in csv.DictReader(file)] == shapes.LAYERS


def test_a_split_fills_the_chip_once_and_no_more():
    for n, k in sorted(set(shapes.LAYERS)):
        for m in 1, 16, 64:
            chosen = plan(m, n, k)
            count = gemms.programs(Problem(m, n, k), chosen)
            assert chosen.split_k == 1 or count <= 256, (m, n, k)
            assert m > 1 or n * k < 2**24 or count >= 128, (n, k)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("layers", [shapes.LAYERS, shapes.OTHER_LAYERS], ids=["real", "other"])
def test_up_to_four_tokens_take_one_launch(activations, layers):
    for m in 1, 2, 4:
        chosen = [plan(m, n, k, activations=activations) for n, k in layers]
        single = [each.split_k == 1 and (each.fused or activations == "bf16") for each in chosen]
        assert sum(single) >= 0.9 * len(layers)


@pytest.mark.parametrize(("cause", "is_split"), [("TRIP", True), ("LAUNCH", False)])
def test_dearer_trips_favour_a_split_and_dearer_launches_do_not(monkeypatch, cause, is_split):
    monkeypatch.setattr(cost, cause, 1000)
    first = planning.ranked(Problem(16, 512, 32768, "bf16"), MI355X)[0]
    assert (first.split_k > 1) == is_split


def test_the_number_of_compute_units_comes_from_the_device():
    case = Case(1, 64, 256)
    for partitions, units in (1, 0), (8, 32):
        with emulated(aiter=False, partitions=partitions):
            assert case.problem(case.layer()).compute_units == units
    assert plan(64, 1024, 28672, activations="mxfp8").split_k > 1
    few = plan(64, 1024, 28672, activations="mxfp8", compute_units=32)
    assert gemms.programs(Problem(64, 1024, 28672), few) <= 32
    assert plan(256, 3072, 1536, compute_units=32).source == "model"


def test_warm_up_knows_every_asm_tile():
    warmed = planning.distinct_plans(Problem(2500, 6144, 4096, "mxfp4"), MI355X)
    assert {plan(m, 6144, 4096) for m in range(1, 2501)} == set(warmed)


def test_a_table_that_names_a_tile_of_an_earlier_release_still_loads(tmp_path, notices):
    tile = {"path": DECODE, "block_m": 16, "block_n": 128, "block_k": 256, "warps": 4, "stages": 2}
    entry = {"n": 2112, "k": 7168, "m": [9, 16], "activations": ["mxfp4"], "evidence": "timed"}
    table = {"format_version": 1, "device": "gfx950", "entries": [entry | {"plan": tile}]}
    (tmp_path / "old.json").write_text(json.dumps(table))
    use_table(tmp_path / "old.json")
    try:
        assert plan(16, 2112, 7168).source == "model" and "cannot run" in notices.text
    finally:
        use_table()


def test_every_shipped_entry_can_run_and_none_claims_to_be_timed():
    entries = tables.read_table(tables.SHIPPED / "gfx950.json").entries
    assert entries
    for entry in entries:
        for m in entry.m:
            chosen = plan(m, entry.n, entry.k)
            assert (chosen, chosen.source, chosen.evidence) == (entry.plan, "table", "published")


def test_an_untuned_shape_gets_the_models_plan_in_silence(notices):
    for m in 0, 1, 77, 5000, 10**6:
        chosen = plan(m, 5003, 1234)
        assert (chosen.source, chosen.evidence) == ("model", "modelled")
    assert not notices.records


def test_quantizing_inside_the_gemm_is_a_choice():
    first_ones = planning.ranked(Problem(16, 28672, 4096, "mxfp4"), MI355X)[:8]
    assert {candidate.fused for candidate in first_ones} == {True, False}
    assert plan(1, 4096, 4096).fused and not plan(64, 28672, 4096, activations="mxfp8").fused


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16"},
        {"batch_invariant": True},
        {"activations": "mxfp8"},
        {"device": "mi300x"},
    ],
    ids=str,
)
def test_the_asm_serves_only_what_it_computes_exactly(options):
    assert plan(256, 3072, 1536, **options).path != ASM
    assert plan(4096, 4096, 4096, **options).path == PREFILL


@pytest.mark.parametrize("missing", [(DECODE,), (PREFILL,), (DECODE, ASM), (PREFILL, ASM)])
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("device", ["mi355x", "mi300x"])
def test_any_one_triton_path_can_do_all_the_work(device, activations, missing):
    for m in 1, 40, 5000:
        for options in {}, {"dtype": "float32", "batch_invariant": True, "transform_block": 128}:
            chosen = plan(m, 100, 384, device, activations, unavailable=missing, **options)
            assert chosen.path not in missing


def test_a_batch_invariant_layer_never_splits_k():
    assert plan(1, 768, 65536).split_k > 1
    assert {plan(m, 768, 65536, batch_invariant=True).split_k for m in (1, 16, 64, 4096)} == {1}


def test_an_asm_tile_follows_m_within_a_bucket():
    assert plan(1152, 8192, 8192) != plan(2048, 8192, 8192)


def test_a_users_table_is_followed_unless_its_plan_would_go_wrong(tmp_path, notices):
    good, trap = plans.decode(split_k=3), plans.asm(256, 256)
    common = {"n": 4000, "k": 4096, "activations": ["mxfp4"], "evidence": "timed"}
    entries = [common | {"m": m, "plan": asdict(p)} for m, p in (([1, 8], good), ([9, 4096], trap))]
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format_version": 1, "device": "mi355x", "entries": entries}))
    use_table(path)
    try:
        small, large = plan(8, 4000, 4096), plan(4096, 4000, 4096)
    finally:
        use_table()
    assert (small, small.source, small.evidence) == (good, "table", "timed")
    assert large != trap and "cannot run" in notices.text


@pytest.mark.parametrize(
    "bad",
    [
        plans.decode(split_k=17),  # more parts than steps
        plans.decode(split_k=0),
        plans.decode(warps=2),
        plans.prefill(fused=True),
        replace(plans.asm(), split_k=2),
        plans.asm(48, 128),
    ],
    ids=str,
)
def test_plans_that_cannot_run(bad):
    assert not gfx950.allows(Problem(16, 4096, 4096, "mxfp4"), bad)


class TestTheAsmModel:
    @pytest.fixture
    def times(self, external_data):
        return fit_asm_model.read_times(external_data / "shapes" / "aiter_mi355x_times.csv")

    def test_the_shipped_terms_are_as_good_as_a_fresh_fit(self, times):
        shipped = (
            times.sizes.new_tensor(asm_fit.CONSTANTS),
            times.sizes.new_tensor(list(asm_fit.TILE_FACTORS.values())).T,
        )
        hits, errors = fit_asm_model.judge(times, *shipped)
        assert hits.double().mean() >= 0.8 and errors.median() < 0.07
