"""Fails unless the installed vLLM finds the method and can import all of it. Needs no GPU."""

import importlib
import pkgutil

import vllm
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

from mxfp4_linear.integrations import vllm as adapter
from mxfp4_linear.integrations.serving import NAME

load_general_plugins()
get_quantization_config(NAME)()
for module in pkgutil.iter_modules(adapter.__path__, f"{adapter.__name__}."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(f"{NAME} loads in vLLM {vllm.__version__}")
