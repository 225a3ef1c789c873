"""SGLang's check of `--quantization`, with `is_hip` pretended."""

import argparse
import sys

from transformers import LlamaConfig

from tests.integrations.sglang.host import call


def on_rocm(folder):
    from sglang.srt.configs import model_config
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    # Not a global: SGLang rebinds every module's references to a function that it hooks.
    unhooked = model_config.ModelConfig._verify_quantization
    load_plugins()
    assert "mxfp4_linear.integrations.sglang.config" not in sys.modules
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    name = parser.parse_args(["--model-path", "x", "--quantization", "mxfp4_linear"]).quantization
    model_config.is_hip = lambda: True
    config, refusals = model_config.ModelConfig(str(folder), quantization=name), []
    for attempt in (
        lambda: unhooked(config),
        lambda: model_config.ModelConfig(str(folder), quantization="w8a8_int8"),
    ):
        try:
            attempt()
        except ValueError as error:
            refusals.append(str(error))
    return config.quantization, refusals


def test_the_rocm_gate_lets_us_through_and_no_other(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    accepted, refusals = call(tmp_path / "log", on_rocm, tmp_path).result
    assert accepted == "mxfp4_linear"
    assert refusals == [
        f"{name} quantization is currently not supported in ROCm."
        for name in ("mxfp4_linear", "w8a8_int8")
    ]
