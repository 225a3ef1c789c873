"""Imported once by the process from which CPU engines fork, so that each starts in seconds."""

import gc
import importlib
import os

from tests.integrations.vllm.host import CPU_ENVIRONMENT, import_vllm

os.environ.update(CPU_ENVIRONMENT)
import_vllm()
importlib.import_module("vllm.v1.worker.cpu_worker")
gc.freeze()  # or each of vLLM's many collections walks all that has been imported
