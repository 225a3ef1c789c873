"""Imported once by the process from which CPU engines fork, so that each starts in seconds."""

import gc
import importlib
import os

from tests.integrations.vllm.host import CPU_ENVIRONMENT

os.environ.update(CPU_ENVIRONMENT)
for module in "entrypoints.llm", "v1.worker.cpu_worker", "model_executor.models.transformers":
    importlib.import_module(f"vllm.{module}")

# vLLM would start a new interpreter to inspect each of these classes.
registry = importlib.import_module("vllm").ModelRegistry
for family in "Llama", "Transformers", "Qwen3", "Qwen3Moe", "DeepseekV2", "OPT":
    name = f"{family}ForCausalLM"
    registry.register_model(name, registry.models[name].load_model_cls())

gc.freeze()  # or each of vLLM's many collections walks all that has been imported
