"""Quantization that is fitted to sample text, one decoder layer at a time."""

from weight_tools.calibration.calibrator import TextCalibrator
from weight_tools.calibration.sample import Sample
from weight_tools.calibration.sites import DecoderLayer, Model

__all__ = ["DecoderLayer", "Model", "Sample", "TextCalibrator"]
