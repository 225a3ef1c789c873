"""Many ranks."""

import pytest

from tests.integrations.vllm import twins
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, save_model

# 352 is 11 blocks, so two ranks share the sixth.
ODD = {"family": "Llama", "intermediate_size": 352, "attention_bias": True, "mlp_bias": True}


def transformed_but_for_down_proj(name, weight):
    return (twins.packed if "down_proj" in name else twins.per_block)(name, weight)


SOURCES = {
    "per-block": {
        "store": transformed_but_for_down_proj,
        "quantization_config": twins.ct_config(
            transform="per-block", transformed=["re:.*self_attn", "re:.*(gate|up)_proj"]
        ),
    },
    "unquantized": {},
    "fp8": {"store": twins.fp8, "quantization_config": twins.FP8_CONFIG},
}


def assert_matches_twin(host, folder, source, **parallel):
    twin = save_model(folder, **ODD, **SOURCES[source])
    decoded = host.start(folder, **parallel).run(decode)
    unrounded = save_model(folder / "control", layers="none", **ODD)
    assert gap(decoded, twin) < MATCH < MISMATCH < gap(decoded, unrounded)


@pytest.mark.parametrize(
    "source",
    ["per-block", *(pytest.param(name, marks=pytest.mark.slow) for name in ("unquantized", "fp8"))],
)
def test_tensor_parallel_with_odd_shards_and_biases(new_host, tmp_path, source):
    # With an empty cache, both ranks build the native kernel at once.
    host = new_host(XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert_matches_twin(host, tmp_path, source, tensor_parallel_size=2)
    assert host.log.count("decode path: native x 8") == 2


@pytest.mark.slow
def test_pipeline_parallel(new_host, tmp_path):
    host = new_host(VLLM_ENABLE_V1_MULTIPROCESSING="1")
    assert_matches_twin(host, tmp_path, "per-block", pipeline_parallel_size=2)
    assert host.log.count("runs 4 linear layers") == 2


def start_ray():
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER  # so it stays on loopback
    # Ray's API server asks the cloud providers' metadata addresses where it runs, even with usage
    # reports off. vLLM has no need of it.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init("local", num_cpus=2, resources={"NPU": 2}, object_store_memory=100 << 20)


def stop_ray():
    import ray

    ray.shutdown()


@pytest.mark.slow
def test_ray_backend(new_host, tmp_path):
    pytest.importorskip("ray")
    host = new_host(VLLM_USE_RAY_V2_EXECUTOR_BACKEND="1")
    host.call(start_ray)
    try:
        ray = {"distributed_executor_backend": "ray", "tensor_parallel_size": 2}
        assert_matches_twin(host, tmp_path, "per-block", **ray)
        assert "RayWorkerProc" in host.log
    finally:
        host.stop()
        host.call(stop_ray)


@pytest.mark.slow
def test_a_shard_that_cuts_a_transforms_block_is_refused(host, tmp_path):
    save_model(tmp_path, **ODD)
    with pytest.raises(Exception, match="initialization failed"):
        host.start(tmp_path, {"transform": "hadamard"}, tensor_parallel_size=2)
    assert "layers.0.mlp.down_proj has 176 of its 352 inputs" in host.log
    assert "use a tensor-parallel size of 1, 11" in host.log
    assert "Loading weights took" not in host.log
