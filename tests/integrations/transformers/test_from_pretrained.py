"""transformers' own entry points, with our config."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from mxfp4_linear import MXFP4Linear, MXFP4LinearConfig, load_model
from mxfp4_linear.integrations.transformers.modules import packed_modules
from mxfp4_linear.tools.convert import convert
from tests import checkpoints
from tests.checkpoints import DOWN, TOKENS, distance, tiny_checkpoint, tiny_model, twin


def ours(name, auto=AutoModelForCausalLM, activations="auto", **keywords):
    config = MXFP4LinearConfig(activations=activations)
    return auto.from_pretrained(name, quantization_config=config, **keywords)


def converted(folder, architecture="llama", dtype=torch.bfloat16, **options):
    source = checkpoints.save(tiny_model(architecture, dtype), folder / "source")
    convert(source, folder / "dest", **options)
    return folder / "dest"


SOURCES = {
    "bf16": tiny_checkpoint,
    "bf16 experts": lambda folder: tiny_checkpoint(folder, "llama4_text"),
    "fp8": lambda folder: checkpoints.fp8_checkpoint(folder, (48, 48))[0],
    "gpt-oss": lambda folder: checkpoints.gpt_oss_checkpoint(folder)[0],
    "compressed-tensors": lambda f: checkpoints.compressed_tensors_checkpoint(
        tiny_model(), f, "MXFP4"
    ),
    "quark": lambda folder: converted(folder, "mixtral", format="quark"),
    "hadamard": lambda folder: converted(folder, "gpt2", transform="hadamard"),
    "wush": lambda folder: converted(folder, transform="wush"),
    "fp32": lambda folder: converted(folder, dtype=torch.float32),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_it_equals_load_model_and_saves_as_usual(tmp_path, kind):
    source = SOURCES[kind](tmp_path / "source")
    model, expected = ours(source), load_model(source)
    assert model.is_quantized and any(packed_modules(model))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert distance(model, expected) == 0
    for folder in "saved", "saved", "again":
        model.save_pretrained(tmp_path / folder, max_shard_size="30kB")
        assert len(list((tmp_path / folder).glob("*.safetensors"))) > 1
        assert distance(ours(tmp_path / folder), expected) == 0


def test_what_it_saves_loads_without_us(tmp_path):
    model = ours(tiny_checkpoint(tmp_path / "source"))
    model.save_pretrained(tmp_path / "saved")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert not any(packed_modules(stock)) and distance(stock, model) < 0.1
    assert distance(stock, tiny_model()) > 0.3


def test_a_model_that_did_not_ask_is_left_alone(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path))
    assert not hasattr(model, "hf_quantizer") and distance(model, tiny_model()) < 0.05
    assert all(
        torch.equal(a, b)
        for a, b in zip(model.parameters(), tiny_model().parameters(), strict=True)
    )


def test_keywords_a_dict_and_a_pipeline(tmp_path):
    source, request = tiny_checkpoint(tmp_path), {"quant_method": "mxfp4_linear"}
    keywords = {"dtype": "float32", "attn_implementation": "eager"}
    request |= {"activations": "w4a16", "ignore": ["o_proj"]}
    pipe = transformers.pipeline(
        "text-generation", str(source), model_kwargs=keywords | {"quantization_config": request}
    )
    assert distance(pipe.model, twin(tiny_model(), keep=["o_proj"])) < 1e-4
    assert pipe("ab", max_new_tokens=2)[0]["generated_text"].startswith("ab")
    model = load_model(source, **keywords, use_cache=False, num_hidden_layers=1)
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert not model.config.use_cache and len(list(packed_modules(model))) == 7


def test_another_class_than_the_checkpoints(tmp_path):
    source, expected = converted(tmp_path), twin(tiny_model()).model(TOKENS).last_hidden_state
    base = ours(source, AutoModel, dtype=torch.float32)
    classifier = ours(source, AutoModelForSequenceClassification, dtype=torch.float32)
    for trunk in base, classifier.model:
        torch.testing.assert_close(trunk(TOKENS).last_hidden_state, expected, atol=1e-4, rtol=0)
    assert classifier(TOKENS).logits.isfinite().all()


def test_a_revision_is_what_is_loaded(tmp_path):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, layers in ("main", "a" * 40, 2), ("old", "b" * 40, 1):
        tiny_checkpoint(repository / "snapshots" / commit, num_hidden_layers=layers)
        (repository / "refs" / branch).write_text(commit)
    hub = {"cache_dir": tmp_path, "local_files_only": True}
    for load in ours, load_model:
        assert len(load("someone/tiny", **hub).model.layers) == 2
        assert len(load("someone/tiny", revision="old", **hub).model.layers) == 1
    with pytest.raises(FileNotFoundError, match="its revision 'new'"):
        load_model("someone/tiny", revision="new", **hub)
    with pytest.raises(ValueError, match="only a model on the Hub has revisions"):
        load_model(repository / "snapshots" / commit, revision="old")


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    with pytest.raises(ValueError, match="cannot offload to disk"):
        ours(source, device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path)
    shutil.copy(source / "model.safetensors", source / "model.other.safetensors")
    with pytest.raises(ValueError, match="leave out `variant`"):
        ours(source, variant="other")
    tensors = checkpoints.tensors_of(source)
    del tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"lacks model\.norm"):
        ours(checkpoints.rewrite(source, tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_model_split_between_the_gpu_and_the_cpu(tmp_path, architecture, is_automatic):
    original = tiny_model(architecture, num_hidden_layers=12)
    source = checkpoints.save(original, tmp_path / "source")
    keywords = {"device_map": "auto", "max_memory": {0: 250_000, "cpu": 10**9}}
    if not is_automatic:
        places = {f"model.layers.{i}": "cpu" if i % 3 else 0 for i in range(12)}
        places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": "cpu"}
        keywords = {"device_map": places | {"lm_head": "cpu"}}
    model = ours(source, activations="bf16", dtype=torch.float32, **keywords)
    assert {next(m.buffers()).device.type for m in packed_modules(model)} == {"cuda", "cpu"}
    assert distance(model, twin(original)) < 1e-3 < distance(model, original.float())
    model.save_pretrained(tmp_path / "saved")
    assert distance(load_model(tmp_path / "saved"), twin(original)) < 1e-3


def test_a_state_dict_with_a_layer_for_each_expert_still_loads(tmp_path):
    """As 0.1.0 stored a model's experts."""
    original = tiny_model("qwen3_moe", torch.float32)
    model = load_model(checkpoints.save(original, tmp_path))
    state = {key: t for key, t in model.state_dict().items() if ".experts." not in key}
    for name, weight in checkpoints.tensors_of(tmp_path).items():
        if ".experts." in name:
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
            linear.weight.data = -weight
            path = name.removesuffix("weight")
            state |= MXFP4Linear.from_linear(linear).state_dict(prefix=path)
            state[f"{path}mxfp4_format"] = torch.tensor([1, *weight.shape])
    for name, weight in original.named_parameters():
        weight.data *= -1 if ".experts." in name else 1
    assert distance(model, twin(original)) > 0.01
    model.load_state_dict(state)
    assert distance(model, twin(original)) < 1e-4


def test_experts_with_an_unknown_nonlinearity_run_one_by_one(tmp_path, notices):
    original = tiny_model("mixtral", torch.float32, hidden_act="mish")
    model = load_model(checkpoints.save(original, tmp_path))
    assert distance(model, twin(original)) < 1e-4
    assert "one by one, which is slower: their nonlinearity is unknown" in notices.text


def test_lm_eval_scores_a_checkpoint_with_transforms_as_load_model_does(tmp_path, monkeypatch):
    dest = converted(tmp_path, dtype=torch.float32, transform="wush")
    pairs = [("The capital of France is", "Paris"), ("Two and two make", "four")]
    lines = (json.dumps({"question": question, "answer": answer}) for question, answer in pairs)
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{answer}}",
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    tokenizer = transformers.AutoTokenizer.from_pretrained(dest, eos_token="~")
    tokenizer.save_pretrained(dest)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "mxfp4_linear.integrations.lm_eval", "--device", "cpu"]
    command += ["--model", "mxfp4_linear", "--model_args", f"pretrained={dest},activations=bf16"]
    command += ["--tasks", "local.yaml", "--log_samples", "--output_path", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    samples = next(tmp_path.glob("out/*/samples_*")).read_text().splitlines()
    model, unquantized = load_model(dest, activations="bf16"), tiny_model(dtype=torch.float32)
    assert model.get_submodule(DOWN).transform is not None
    for (question, answer), sample in zip(pairs, samples, strict=True):
        tokens = torch.tensor([tokenizer(f"{question} {answer}").input_ids])
        own, other = (
            checkpoints.log_probabilities(each, tokens)[0, :-1].gather(1, tokens[0, 1:, None])
            for each in (model, unquantized)
        )
        score, answered = float(json.loads(sample)["filtered_resps"][0][0]), len(question) - 1
        assert abs(score - own[answered:].sum()) < 1e-3 < abs(score - other[answered:].sum())
