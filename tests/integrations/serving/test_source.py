import pytest

from mxfp4_linear.integrations.serving.source import served_map
from mxfp4_linear.tools.check import check
from tests.checkpoints import rewrite, tensors_of, tiny_checkpoint
from weight_tools.checkpoint.reader import Checkpoint

STACK = "model.layers.1.block_sparse_moe"


@pytest.mark.parametrize(
    "settings",
    [{}, {"model_type": "unheard_of"}, {"hidden_size": "wide"}],
    ids=["known", "unknown architecture", "invalid config"],
)
def test_granites_experts_are_found_however_the_map_is_made(tmp_path, settings):
    tensors = tensors_of(tiny_checkpoint(tmp_path, "granitemoe"))
    model = served_map(Checkpoint.open(rewrite(tmp_path, tensors, **settings)), generates=True)
    assert bool(model.why_guessed) == bool(settings) and not model.others
    parts = {part.expert[1:]: part.matrix.read() for part in model.layers[f"{STACK}.experts"]}
    gate, up = tensors[f"{STACK}.input_linear.weight"][3].chunk(2)
    assert len(parts) == 12 and parts[3, "gate_proj"].equal(gate) and parts[3, "up_proj"].equal(up)
    assert parts[3, "down_proj"].equal(tensors[f"{STACK}.output_linear.weight"][3])
    if "hidden_size" not in settings:
        assert f"{STACK}.experts.*.down_proj" in [x.name for x in check(tmp_path, "h100").layers]
