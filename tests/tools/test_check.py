import pytest

from mxfp4_linear import MXFP4Linear, load_model, plan
from mxfp4_linear.tools.check import check
from tests.checkpoints import DOWN, convert, rewrite, tensors_of, tiny_checkpoint
from weight_tools.checkpoint.tensors import StoredTensor
from weight_tools.convert import Recipe


def shapes(result):
    return {x.name.rpartition(".")[2]: (x.n, x.k) for x in result.layers if ".1." in x.name}


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
@pytest.mark.parametrize(("tp", "qkv"), [(1, 128), (2, 64), (4, 48)])
def test_shapes_on_each_rank(tmp_path, monkeypatch, architecture, tp, qkv):
    monkeypatch.delattr(StoredTensor, "read")  # headers are all that it may look at
    result = check(tiny_checkpoint(tmp_path, architecture), "H100", tp)
    assert result.ok and result.problems == []
    assert shapes(result) == {
        "qkv_proj": (qkv, 64),
        "o_proj": (64, 64 // tp),
        "gate_up_proj": (256 // tp, 64),
        "down_proj": (64, 128 // tp),
    }


@pytest.mark.parametrize(
    ("device", "activations"), [("mi355x", "mxfp4"), ("h100", "bf16"), ("cpu", "bf16")]
)
def test_paths_are_the_planners(tmp_path, device, activations):
    for layer in check(tiny_checkpoint(tmp_path), device).layers:
        paths = [plan(m, layer.n, layer.k, device, activations).path for m in (1, 2048)]
        assert [layer.decode, layer.prefill, layer.activations] == [*paths, activations]


def test_memory_is_what_a_loaded_model_takes(tmp_path):
    model = load_model(tiny_checkpoint(tmp_path, "phi3", intermediate_size=100))
    packed = {
        n: m.codes.nbytes + m.scales.nbytes
        for n, m in model.named_modules()
        if isinstance(m, MXFP4Linear)
    }
    result = check(tmp_path, "cpu")
    assert result.weight_bytes_per_gpu == sum(packed.values()) + sum(
        p.nbytes for p in model.parameters()
    )
    [down] = [layer for layer in result.layers if layer.name == DOWN]
    assert down.padding == pytest.approx(1 - 64 * 100 * 17 / 32 / packed[DOWN], abs=1e-4)


def test_experts_are_counted_as_they_will_be_held(tmp_path):
    source = tiny_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=96)
    ours = check(source, "h100", 2)
    experts = [(x.n, x.k, x.count) for x in ours.layers if "0.mlp.experts" in x.name]
    assert ours.ok and experts == [
        (128, 64, 4),
        (64, 64, 4),
    ]  # the first rank has two blocks of three
    packed = sum(x.bytes for x in ours.layers if x.count > 1)
    left = check(rewrite(source, hidden_act="gelu"), "h100", 2)
    assert "the nonlinearity gelu" in left.unquantized["model.layers.0.mlp.experts"]
    in_bf16 = 2 * 4 * 3 * 96 * 64 * 2 // 2
    assert left.weight_bytes_per_gpu == ours.weight_bytes_per_gpu - packed + in_bf16


def only_problem(*arguments, **options):
    result = check(*arguments, **options)
    assert not result.ok
    return result.problems[0]


def test_heads_that_do_not_divide(tmp_path):
    problem = only_problem(tiny_checkpoint(tmp_path), "h100", 8)
    assert "4 attention heads" in problem and problem.endswith("that work: 1, 2, 4")


def test_a_shard_may_cut_a_scale_block_but_not_a_transform(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", intermediate_size=96)
    convert(source, tmp_path / "plain")
    assert (
        shapes(result := check(tmp_path / "plain", "cpu", 2))["down_proj"] == (64, 48) and result.ok
    )
    convert(source, tmp_path / "rotated", Recipe(transform="hadamard"))
    problem = only_problem(tmp_path / "rotated", "cpu", 2)
    assert (
        "mlp.down_proj" in problem
        and "cuts its transform" in problem
        and problem.endswith("of 1, 3")
    )


def test_ignoring_part_of_a_fused_layer_leaves_all_of_it(tmp_path):
    result = check(tiny_checkpoint(tmp_path), "cpu", ignore=["q_proj"])
    assert result.ok and "qkv_proj" not in shapes(result)


def test_what_would_fail_at_load(tmp_path):
    tensors = tensors_of(tiny_checkpoint(tmp_path))
    assert "config.json makes it" in only_problem(rewrite(tmp_path, intermediate_size=96), "cpu")
    del tensors[f"{DOWN}.weight"]
    assert DOWN in only_problem(rewrite(tmp_path, tensors, intermediate_size=128), "cpu")
    assert "'awq'" in only_problem(
        rewrite(tmp_path, quantization_config={"quant_method": "awq"}), "cpu"
    )


def test_a_model_that_does_not_fit(tmp_path):
    tiny_checkpoint(tmp_path)
    header = (
        b'{"model.embed_tokens.weight":{"dtype":"BF16","shape":[524288,131072],"data_offsets":[0,%d]}}'
        % 2**37
    )
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 2**37)  # sparse: it takes no room
    rewrite(tmp_path, model_type="novel", num_hidden_layers=0)
    assert "128 GiB on each GPU, and h100 has 80" in only_problem(tmp_path, "h100")
    assert check(tmp_path, "h100", 2).ok and check(tmp_path, "mi355x").ok
