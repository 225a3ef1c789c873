"""Weights at rest: the MXFP4 codec, device layouts, transforms and checkpoints."""

from weight_tools.codec import MXFP4Tensor, dequantize, quantize

__all__ = ["MXFP4Tensor", "dequantize", "quantize"]
