"""The controls: a kernel or a layout that is wrong must fail the other tests' comparison."""

import pytest

from tests.gfx950 import plans
from tests.gfx950.cases import Case
from tests.gfx950.faults import dropping, misreading_scales, rewriting
from tests.gfx950.interpreter import Fault, Unsupported
from weight_tools.layouts import plain

CASE = Case(19, 160, 1024)
FORMS = [plans.decode(fused=True), plans.prefill(), plans.asm()]
each_form = pytest.mark.parametrize("plan", FORMS, ids=plans.label)


def wrong(layer, plan):
    return CASE.wrong(CASE.run(layer, plan), plan.path)


@each_form
def test_wrong_weights(gpu, plan):
    layer = CASE.layer()
    codes, scales = layer.codes, layer.scales
    assert wrong(layer, plan) == 0
    for layer.codes, layer.scales in (
        (codes << 4 | codes >> 4, scales),  # the nibbles swapped
        (plain.pad(CASE.weight, 32, 256)[0], scales),  # not shuffled
        (codes, scales.view(-1, 2, 2).flip(1).reshape(scales.shape)),  # block b for b ^ 4
    ):
        assert wrong(layer, plan) > CASE.m * CASE.n // 2


def test_weights_that_end_a_byte_early(gpu):
    layer = CASE.layer()
    layer.codes = layer.codes.flatten()[:-1]
    with pytest.raises(Fault, match=r"read of bytes .* of codes_ptr"):
        wrong(layer, FORMS[0])


@each_form
@pytest.mark.parametrize("pattern", ["s_barrier", "s_waitcnt vmcnt"])
def test_dropped_synchronization(gpu, plan, pattern):
    layer = CASE.layer()
    gpu.tamper = dropping(pattern, where=lambda launch: launch.is_gemm)
    # A register that a late load lands in may by then hold an address.
    with pytest.raises(Fault, match=r"two schedules|read of bytes"):
        wrong(layer, plan)


@each_form
def test_a_wrong_scale_index(gpu, plan):
    layer = CASE.layer()
    gpu.tamper = misreading_scales()
    assert wrong(layer, plan) > CASE.m * CASE.n // 2


def test_the_activations_nibbles_in_the_wrong_order(gpu):
    case = Case(19, 160, 1024, dtype="float32")
    layer, plan = case.layer(), plans.decode()
    assert case.wrong(case.run(layer, plan), plan.path) == 0
    gpu.tamper = rewriting(r"(pk_fp4_f32 \w+), (\w+), (\w+)", r"\1, \3, \2")
    assert case.wrong(case.run(layer, plan), plan.path) > case.m * case.n // 2


def test_results_that_are_never_stored_read_as_nan(gpu):
    layer = CASE.layer()
    gpu.tamper = dropping("(buffer|global)_store")
    assert CASE.run(layer, FORMS[0]).isnan().all()


@pytest.mark.parametrize("unknown", ["v_sin_f32_e32 v0, v0", "v_add_f32_e64 v0, v0, v0 mul:2"])
def test_an_unknown_instruction_or_modifier_is_refused_by_name(gpu, unknown):
    layer = CASE.layer()
    gpu.tamper = rewriting("^s_barrier", unknown)
    with pytest.raises(Unsupported, match=unknown):
        CASE.run(layer, FORMS[0])
