"""Imported once by the process from which engines fork, so that each starts in seconds."""

import gc
import importlib
import os

from tests.integrations.sglang.host import ENVIRONMENT

os.environ.update(ENVIRONMENT)
for module in (
    "sglang.srt.entrypoints.engine",
    "sglang.srt.models.registry",
    "mxfp4_linear.integrations.serving.intake",
):
    importlib.import_module(module)
gc.freeze()
