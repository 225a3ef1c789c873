import pytest
import torch

from mxfp4_linear.integrations.transformers.layered import LayeredModel
from mxfp4_linear.integrations.transformers.mapping import open_map
from tests.checkpoints import TOKENS, tiny_checkpoint
from weight_tools.calibration.sensitivity import most_sensitive
from weight_tools.calibration.sites import Site, find_sites
from weight_tools.model.policy import policy_for, select


def layered(folder, architecture):
    layout = open_map(tiny_checkpoint(folder, architecture))
    return LayeredModel(layout, select(layout, policy_for(layout, ())).chosen, torch.device("cpu"))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", "q_proj,k_proj,v_proj +o_proj gate_proj,up_proj +down_proj"),
        ("gemma2", "q_proj,k_proj,v_proj o_proj gate_proj,up_proj down_proj"),
        ("gpt2", "c_attn +c_proj c_fc +c_proj"),
        ("qwen3_moe", "q_proj,k_proj,v_proj o_proj"),
    ],
)
def test_shared_inputs_and_residual_writers_are_found(tmp_path, architecture, expected):
    found = []
    layered(tmp_path, architecture).sweep(TOKENS, lambda layer: found.append(find_sites(layer)))
    described = [
        "+" * site.writes_residual + ",".join(name.rpartition(".")[2] for name in site.names)
        for site in found[1]
    ]
    assert " ".join(described) == expected


def test_only_the_current_layer_has_weights(tmp_path):
    model, held = layered(tmp_path, "llama"), []

    def visit(layer):
        sizes = {n: p.untyped_storage().nbytes() for n, p in model._model.named_parameters()}
        held.append({n.split(".")[2] for n, size in sizes.items() if "proj" in n and size > 4})
        layer.run()

    model.sweep(TOKENS, visit)
    assert held == [{"0"}, {"1"}]


def test_the_budget_goes_to_the_most_harm_for_each_multiply_add():
    large, small, mild = (
        Site((name,), size, False) for name, size in zip("abc", (8, 2, 3), strict=True)
    )
    harms = {large: 8.0, small: 4.0, mild: 0.3}
    assert most_sensitive(harms, 10) == {small, large}
    assert most_sensitive(harms, 9) == {small, mild}
    assert most_sensitive(harms, 1) == set()
