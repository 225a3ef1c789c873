"""Real vLLM in a process of its own: on the GPU, or on the CPU through the test platform."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from pydantic import ValidationError

LOCAL_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # lets a test send a function to its workers
}
CPU_ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "MXFP4_CPU_HARNESS": "1",
    # vLLM's input and sampling kernels are Triton. The interpreter runs them, and an empty
    # device list keeps vLLM from disabling Triton for want of a GPU.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",  # scalar C++ compiles several times sooner
}
# Triton attention is the one that needs no library beside vLLM and takes fp32.
GPU_ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "TRITON_F32_DEFAULT": "ieee",
}
SMALL_ENGINE = {
    "quantization": "mxfp4_linear",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.02,
}

_llm = None  # in the child


class Host:
    def __init__(self, log_file, device="cpu", shows_log=True, **environment):
        self.device, self._log_file, self._shows_log = device, log_file, shows_log
        log_file.touch()
        self._defaults = {} if device == "cpu" else {"attention_backend": "TRITON_ATTN"}
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        context.set_forkserver_preload(["tests.integrations.vllm.preload"])
        environment = (CPU_ENVIRONMENT if device == "cpu" else GPU_ENVIRONMENT) | environment
        self._pool = ProcessPoolExecutor(1, context, _enter, (log_file, environment))
        self._pool.submit(import_vllm)  # while the caller makes a model

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._shows_log:
            print(self.log[-6000:])  # pytest shows it if the test fails
        self.close()

    def close(self):
        with self._pool:
            self.stop()

    def stop(self):
        self.call(_stop)

    @property
    def log(self):
        return self._log_file.read_text()

    def call(self, function, *arguments):
        """`function(*arguments)` in vLLM's process."""
        return self._pool.submit(function, *arguments).result()

    def start(self, model, options=None, **arguments):
        """`options` are ours, and `arguments` are vLLM's."""
        ours = {"additional_config": {"mxfp4_linear": options}} if options else {}
        self.call(_start, str(model), SMALL_ENGINE | self._defaults | ours | arguments)
        return self

    def run(self, function, *arguments):
        """`function(llm, *arguments)` in vLLM's process."""
        return self.call(_run, function, *arguments)

    def on_model(self, function):
        """`function(model)` on each rank."""
        return self.run(_on_model, function)


def _enter(log_file, environment):
    os.environ.update(environment)
    with open(log_file, "a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())


def import_vllm():
    """Also the tests' model classes, each of which vLLM would start an interpreter to inspect."""
    from vllm import LLM, ModelRegistry  # noqa: F401

    families = ["Llama"]
    if "MXFP4_CPU_HARNESS" in os.environ:
        families += [
            "Transformers",
            "Qwen3",
            "Qwen3Moe",
            "Mixtral",
            "GraniteMoe",
            "DeepseekV2",
            "OPT",
        ]
    for name in (f"{family}ForCausalLM" for family in families):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _start(model, arguments):
    from vllm import LLM

    global _llm
    if arguments["enforce_eager"]:  # vLLM would still compile a few helpers, for half a minute
        torch.compiler.set_stance("force_eager")
    try:
        _llm = LLM(model, **arguments)
    except ValidationError as error:  # which cannot be pickled
        raise ValueError(str(error)) from error


def _stop():
    global _llm
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()
    _llm = None


def _run(function, *arguments):
    return function(_llm, *arguments)


def _on_model(llm, function):
    return llm.apply_model(function)
