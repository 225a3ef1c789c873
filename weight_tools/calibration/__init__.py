"""Quantization that is fitted to what a model computes, one decoder layer at a time."""

from weight_tools.calibration.cache import cached_transforms
from weight_tools.calibration.calibrator import TextCalibrator
from weight_tools.calibration.sample import Sample, SampleSource
from weight_tools.calibration.sites import DecoderLayer, Model
from weight_tools.calibration.transforms import fit_transforms

__all__ = [
    "DecoderLayer",
    "Model",
    "Sample",
    "SampleSource",
    "TextCalibrator",
    "cached_transforms",
    "fit_transforms",
]
