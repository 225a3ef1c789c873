"""Imported once by the process from which CPU engines fork, so that each starts in seconds."""

import importlib
import os

from tests.integrations.vllm.host import CPU_ENVIRONMENT

os.environ.update(CPU_ENVIRONMENT)
for module in "entrypoints.llm", "v1.worker.cpu_worker", "model_executor.models.transformers":
    importlib.import_module(f"vllm.{module}")
