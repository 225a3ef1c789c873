"""One module for each format of `quantization_config`."""

from typing import Any

from pydantic import BaseModel, ValidationError

from weight_tools.checkpoint.formats import native
from weight_tools.checkpoint.formats.compressed_tensors import CompressedTensors
from weight_tools.checkpoint.formats.quark import Quark
from weight_tools.checkpoint.scheme import (
    FORMAT_VERSION,
    RECORD,
    LayerScheme,
    Scheme,
    Shapes,
    Unquantized,
    unsupported,
)


class _Record(BaseModel):
    format_version: int


class _Common(BaseModel):
    quant_method: str | None = None
    quant_algo: str | None = None
    bits: int | None = None
    quantization: "_Common | None" = None  # as ModelOpt's own file has it

    @property
    def algorithm(self) -> str | None:
        return (self.quantization or self).quant_algo


def read_scheme(config: Any, shapes: Shapes | None = None) -> Scheme:
    """The scheme that a `quantization_config` describes. What we would misread is refused.

    `shapes` holds the checkpoint's tensors by name. Only Quark's rotations need it.
    """
    if config is None or config == {}:
        return Unquantized()
    try:
        common = _Common.model_validate(config)
        if RECORD in config:
            _require_known_version(_Record.model_validate(config[RECORD]).format_version)
        match common.quant_method:
            case "compressed-tensors":
                return CompressedTensors(config)
            case "quark":
                return Quark(config, shapes)
            case "fp8" | "fbgemm_fp8":
                return native.fp8(config)
            case None | "modelopt" if common.algorithm == "FP8":
                return native.Uniform("modelopt", LayerScheme("fp8"))
            case "mxfp4" if "config_groups" in config:  # vLLM relabels Kimi-K3's checkpoints
                return CompressedTensors(config)
            case "mxfp4" | "gpt_oss_mxfp4":
                return native.gpt_oss()
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(["quantization_config", *map(str, first["loc"])])
        raise ValueError(f"config.json is malformed at {place}: {first['msg']}") from None
    details = [common.algorithm, f"int{common.bits}" if common.bits else None]
    raise unsupported(
        " ".join([f"the quantization method {common.quant_method!r}", *filter(None, details)])
    )


def _require_known_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade mxfp4-linear"
        )
