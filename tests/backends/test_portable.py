"""The portable kernel, and the staging that Hopper shares, executed as gfx950 machine code."""

import pytest
import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.planning import devices
from mxfp4_linear.tools.workload import Workload
from tests.expert_cases import VARIED, plans_for, run_plan
from tests.gfx950.emulation import emulated
from weight_tools import dequantize


@pytest.mark.parametrize(
    ("activations", "dtype", "transform_block"),
    [("bf16", torch.float16, 0), ("mxfp4", torch.bfloat16, 8), ("mxfp8", torch.float32, 0)],
)
def test_matches_the_reference(activations, dtype, transform_block):
    with emulated(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "detect", lambda device: devices.PORTABLE)
        workload = Workload(70, 584, "cpu", activations, dtype, True, transform_block)
        tokens = workload.tokens(5)
        plans = planning.best_of_each_kind(planning.ranked(tokens.problem, devices.PORTABLE))
        assert {plan.split_k > 1 for plan in plans} == {False, True}
        for plan in plans:
            tokens.check(tokens.forced(plan)(workload.layer))
        assert torch.equal(workload.layer.dequantize(), dequantize(workload.weight))


@pytest.mark.parametrize("name", ["odd sizes", pytest.param("transform", marks=pytest.mark.slow)])
def test_experts_match_the_oracle(name):
    case = VARIED[name]
    with emulated(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "detect", lambda device: devices.PORTABLE)
        module, inputs = case.module(), case.tokens(4)
        for plan in plans_for(module, *inputs[:2]):
            case.check(run_plan(module, plan, *inputs), *inputs)
