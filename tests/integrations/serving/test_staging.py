import pytest
import torch

from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.shards import Columns, Shard
from mxfp4_linear.integrations.serving.staging import Staging
from mxfp4_linear.ops import packing

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def staging(rows):
    shard = Shard("layer", Recipe("mxfp4", "bf16", "even", None), rows, 1, Columns(32))
    return Staging(shard, [], torch.float16, torch.device("cpu"))


def blocks(scale_bytes):
    """For each scale, a block with each largest code."""
    codes = torch.arange(32).remainder(8).minimum(torch.arange(8)[:, None])
    values = GRID[codes] * (-1) ** torch.arange(32).div(8, rounding_mode="floor")
    return torch.cat([values.double() * 2.0 ** (byte - 127) for byte in scale_bytes]).float()


@pytest.mark.parametrize("scale_bytes, error", [(range(1, 253), 0), ([0], 2.0**-127)])
def test_a_packed_checkpoints_values_come_back_whatever_its_scales(scale_bytes, error):
    values = blocks(scale_bytes)
    staged = staging(len(values))
    staged.values[1:] = values[1:]
    assert not staged.is_full
    staged.values[0] = values[0]
    assert staged.is_full
    assert (packing.dequantize(staged.finish(False)) - values).abs().max() <= error


def test_values_that_a_loader_has_changed_are_refused():
    staged = staging(8)
    staged.values.copy_(blocks([20]) * 1.1)
    with pytest.raises(ValueError, match="a second time"):
        staged.finish(False)
