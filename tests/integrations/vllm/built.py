"""Models as vLLM's own config and loader build them, with no engine. It runs in a `Host`."""

import traceback

import torch

from tests.integrations.vllm.host import SMALL_ENGINE


def join_ranks(store, rank=0, ranks=1):
    import vllm.config
    import vllm.distributed
    from cpu_harness import attention

    torch.set_grad_enabled(False)
    # Nothing is run, so any kind of attention will do.
    attention.TorchImpl.__init__ = attention.CPUAttentionBackendImpl.__init__
    for function in "gelu_new", "gelu_fast", "gelu_quick":
        setattr(torch.ops._C, function, None)
    vllm.platforms.current_platform.import_kernels()
    parallel = vllm.config.ParallelConfig(tensor_parallel_size=ranks)
    with vllm.config.set_current_vllm_config(vllm.config.VllmConfig(parallel_config=parallel)):
        vllm.distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        vllm.distributed.initialize_model_parallel(ranks, 1)


def build(folder, options=None, **arguments):
    import transformers
    import vllm
    from vllm.distributed import get_tensor_model_parallel_world_size
    from vllm.model_executor.model_loader import get_model

    # Or vLLM starts an interpreter to inspect the class.
    registry = vllm.ModelRegistry
    for name in transformers.PretrainedConfig.get_config_dict(folder)[0]["architectures"]:
        if name in registry.models:
            registry.register_model(name, registry.models[name].load_model_cls())
    settings = SMALL_ENGINE | {"max_model_len": 64} | arguments
    settings["tensor_parallel_size"] = get_tensor_model_parallel_world_size()
    settings["additional_config"] = {"mxfp4_linear": options} if options else {}
    config = vllm.EngineArgs(model=str(folder), **settings).create_engine_config()
    with vllm.config.set_current_vllm_config(config):
        return get_model(vllm_config=config)


def is_ours(layer):
    return type(getattr(layer, "quant_method", None)).__name__.startswith("MXFP4")


def matrix_of(layer):
    """What a linear layer multiplies by, found by calling it."""
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    return layer.quant_method.apply(layer, torch.eye(width)).T


def stacks_of(layer):
    """The up and down stacks of experts, whoever runs them, with the gate's rows first."""
    from mxfp4_linear.ops import packing
    from weight_tools import dequantize

    if is_ours(layer):
        return [dequantize(q) for q in packing.unpack_experts(layer.quant_method.weights)]
    up = layer.w13_weight
    if layer.moe_config.activation.value == "swigluoai":
        up = torch.cat((up[:, 0::2], up[:, 1::2]), 1)
    return [up, layer.w2_weight]


def inspect(function, folder, options=None, arguments=None):
    """`function(model)`. Errors come back as ValueError, since some of vLLM's cannot be pickled."""
    try:
        model = build(folder, options, **arguments or {})
    except Exception as error:
        traceback.print_exc()
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return function(model)
