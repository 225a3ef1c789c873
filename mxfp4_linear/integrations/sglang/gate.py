"""Stands in for SGLang's check of `--quantization`, which on ROCm takes only its own methods."""

import logging
from collections.abc import Callable
from typing import Any

from mxfp4_linear.integrations.serving import NAME

TARGET = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"

logger = logging.getLogger(f"sglang.{NAME}")


def verify(original: Callable[[Any], None], model_config: Any) -> None:
    """It runs in the launcher and again in each rank, before any weights are downloaded."""
    if model_config.quantization != NAME:
        return original(model_config)
    from sglang import __version__

    from mxfp4_linear.integrations.serving.options import read_options
    from mxfp4_linear.integrations.serving.server import SGLANG
    from weight_tools.checkpoint.formats import read_scheme

    if notice := SGLANG.judge(__version__):
        logger.warning(notice)
    read_options(model_config.model_override_args, SGLANG)
    has_mxfp4 = read_scheme(quantization_of(model_config), {}).has_mxfp4
    if model_config.is_draft_model:
        # A draft's layers are named apart from its tensors, in a way of each model's own.
        if has_mxfp4 or model_config.is_draft_quantization_explicit:
            raise ValueError(
                f"{NAME} runs no speculative draft model in SGLang: give "
                "--speculative-draft-model-path a checkpoint that SGLang loads by itself, and "
                f"leave {NAME} out of --speculative-draft-model-quantization"
            )
        logger.info("%s leaves the draft model to SGLang, as its checkpoint has it", NAME)
        model_config.quantization = None
        return original(model_config)
    from mxfp4_linear.integrations.sglang import hooks

    return hooks.install()


def quantization_of(model_config: Any) -> dict[str, Any] | None:
    from sglang.srt.model_loader.checkpoint_quantization import resolve_checkpoint_quant_spec

    found = resolve_checkpoint_quant_spec(model_config.hf_config)
    return found and found.config
