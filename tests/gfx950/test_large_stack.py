"""A stack of experts over 2 GiB, which is past the reach of one of AMD's buffer loads."""

import numpy as np
import pytest
import torch

from mxfp4_linear.ops import experts as experts_op
from tests.expert_cases import Case
from tests.gfx950.emulation import emulated

COUNT = 2100


def behind_zeros(weight):
    """numpy's zeros take no memory until they are touched."""
    codes, scales = (
        torch.from_numpy(np.zeros((COUNT, *t.shape[1:]), np.uint8)) for t in weight[:2]
    )
    codes[-1], scales[-1] = weight.codes[0], weight.scales[0]
    return weight._replace(codes=codes, scales=scales)


@pytest.mark.slow
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["pairs", "grouped"])
@pytest.mark.parametrize(("arch", "activations"), [("gfx950", "mxfp4"), ("gfx942", "bf16")])
def test_the_last_expert_is_reached(arch, activations, batch_invariant):
    case = Case(1, 2, 2048, 1024, activations, batch_invariant=batch_invariant)
    with emulated(arch, aiter=False) as gpu:
        alone, (x, ids, weights) = case.module().packed, case.tokens(1)
        stack = alone._replace(up=behind_zeros(alone.up), down=behind_zeros(alone.down))
        assert stack.down.codes.nbytes > 2**31
        y = experts_op.experts(x, ids.where(ids < 0, COUNT - 1), weights, stack)
    case.check(y, x, ids, weights)
    assert not any(launch.code.spills for launch in gpu.launches)
