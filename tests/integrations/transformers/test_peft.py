"""LoRA adapters on a frozen MXFP4 base."""

import copy

import peft
import pytest
import torch
from torch import nn

from mxfp4_linear import MXFP4Linear, load_model, quantize_model, save_model
from mxfp4_linear.tools.convert import convert
from tests.checkpoints import TOKENS, distance, save, tiny_checkpoint, tiny_model, twin


def lora(targets=("q_proj", "v_proj", "o_proj"), **options):
    return peft.LoraConfig(r=4, target_modules=targets, **options)


@pytest.fixture
def adapter(tmp_path):
    config = lora("all-linear", init_lora_weights=False, lora_alpha=1)
    peft.get_peft_model(tiny_model(dtype=torch.float32), config).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


@pytest.mark.parametrize("through_peft", [True, False])
def test_an_adapter_gives_its_twins_logits(tmp_path, adapter, device, through_peft):
    original = tiny_model(dtype=torch.float32)
    model = load_model(save(original, tmp_path / "source"), device, "bf16")
    if through_peft:
        model = peft.PeftModel.from_pretrained(model, adapter)
    else:
        model.load_adapter(str(adapter))
    expected = peft.PeftModel.from_pretrained(twin(original), adapter, torch_device="cpu")
    assert distance(model, expected) < 1e-4 and distance(model, twin(original)) > 0.05
    model.save_pretrained(tmp_path / "again")
    assert (
        distance(peft.PeftModel.from_pretrained(twin(original), tmp_path / "again"), model) < 1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "llama4_text"])
def test_the_inputs_gradient_matches_the_twins(tmp_path, architecture):
    original = tiny_model(architecture, torch.float32)
    gradients, embedded = [], original.get_input_embeddings()(TOKENS).detach().requires_grad_()
    for model in load_model(save(original, tmp_path)), twin(original), original:
        loss = model(inputs_embeds=embedded, labels=TOKENS).loss
        gradients.append(torch.autograd.grad(loss, embedded)[0])
    ours, expected, unquantized = gradients
    assert (ours - expected).norm() < 1e-4 * expected.norm() < 1e-2 * (ours - unquantized).norm()


@pytest.mark.parametrize(("architecture", "activations"), [("llama", "mxfp4"), ("mixtral", "bf16")])
def test_twenty_steps_lower_the_loss(tmp_path, device, architecture, activations):
    base = load_model(save(tiny_model(architecture), tmp_path), device, activations)
    frozen = copy.deepcopy(base.model.layers[0].self_attn.k_proj.state_dict())
    model, tokens = peft.get_peft_model(base, lora()).train(), TOKENS.to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(base.model.layers[0].self_attn.k_proj.state_dict(), frozen)


def test_a_merge_that_rounding_would_undo_is_refused(tmp_path, adapter):
    base = load_model(save(tiny_model(dtype=torch.float32), tmp_path / "source"))
    model = peft.PeftModel.from_pretrained(base, adapter)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="runs without being merged"):
        model.merge_and_unload()
    assert distance(model, before) == 0


def test_quantizing_any_module_leaves_its_adapter_alone():
    model = quantize_model(peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), lora(["0"])))
    packed = [name for name, m in model.named_modules() if isinstance(m, MXFP4Linear)]
    assert packed == ["base_model.model.0.base_layer"]


def test_a_saved_adapter_names_its_base_and_not_the_cache(tmp_path):
    repository = tmp_path / "cache" / "models--someone--tiny"
    tiny_checkpoint(repository / "snapshots" / ("a" * 40))
    model = load_model(
        "someone/tiny", revision="a" * 40, cache_dir=repository.parent, local_files_only=True
    )
    peft.get_peft_model(model, lora()).save_pretrained(
        tmp_path / "lora", save_embedding_layers=False
    )
    for name in "adapter_config.json", "README.md":
        text = (tmp_path / "lora" / name).read_text()
        assert "someone/tiny" in text and str(tmp_path) not in text


def test_an_adapters_folder_is_named_as_one(tmp_path, adapter):
    with pytest.raises(ValueError, match=r"is an adapter.*merge it into its base model first"):
        convert(adapter, tmp_path / "dest")


def assert_both_loaders_refuse(folder, original, parameter, message):
    source, adapter = save(original, folder / "source"), folder / "lora"
    config = lora(["q_proj"], target_parameters=[parameter])
    peft.get_peft_model(original, config).save_pretrained(adapter)
    for load in peft.PeftModel.from_pretrained, type(original).load_adapter:
        with pytest.raises(ValueError, match=message):
            load(load_model(source), str(adapter))


@pytest.mark.parametrize("function", ["silu", "mish"])  # as one module, and one by one
def test_an_adapter_for_routed_experts_is_refused_and_not_loaded_in_part(tmp_path, function):
    original = tiny_model("mixtral", torch.float32, hidden_act=function)
    message = r"routed experts \(.*layers\.0\.mlp\.experts\)"
    assert_both_loaders_refuse(tmp_path, original, "experts.down_proj", message)


def test_an_adapter_for_a_layers_weight_is_refused_and_not_loaded_in_part(tmp_path):
    message = r"`weight` \(.*layers\.0\.self_attn\.o_proj\)"
    assert_both_loaders_refuse(tmp_path, tiny_model(dtype=torch.float32), "o_proj.weight", message)


def test_the_base_is_saved_only_without_its_adapter(tmp_path, adapter):
    original = tiny_model(dtype=torch.float32)
    base = load_model(save(original, tmp_path / "source"))
    model = peft.PeftModel.from_pretrained(base, adapter)
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        save_model(base, tmp_path / "dest")
    save_model(model.unload(), tmp_path / "dest")
    assert distance(load_model(tmp_path / "dest"), twin(original)) < 1e-4


def test_an_adapter_that_replaces_a_layer_needs_it_ignored(tmp_path):
    original = tiny_model(dtype=torch.float32)
    source, base = save(original, tmp_path / "source"), twin(original, keep=["o_proj"])
    trained = peft.get_peft_model(base, lora(["q_proj"], modules_to_save=["o_proj"]))
    for name, parameter in trained.named_parameters():
        parameter.data *= -1 if "modules_to_save" in name else 1
    trained.save_pretrained(adapter := str(tmp_path / "lora"))
    with pytest.raises(ValueError, match=r"replace .*layers\.0\.self_attn\.o_proj.*ignore list"):
        load_model(source).load_adapter(adapter)
    model = load_model(source, ignore=["o_proj"])
    assert distance(model, trained) > 0.05
    model.load_adapter(adapter)
    assert distance(model, trained) < 1e-4
