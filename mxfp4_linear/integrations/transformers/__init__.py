"""transformers models with MXFP4 layers: quantized in place, loaded and saved."""

from mxfp4_linear.integrations.transformers.loading import MXFP4LinearConfig, load_model
from mxfp4_linear.integrations.transformers.quantizing import quantize_model
from mxfp4_linear.integrations.transformers.saving import save_model

__all__ = ["MXFP4LinearConfig", "load_model", "quantize_model", "save_model"]
