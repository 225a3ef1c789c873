"""Quantization that is fitted to what a model computes, one decoder layer at a time."""

from weight_tools.calibration.cache import cached_transforms
from weight_tools.calibration.calibrator import TextCalibrator
from weight_tools.calibration.sample import Sample, SampleSource
from weight_tools.calibration.sites import DecoderLayer, Model, RoutedExperts, Visit
from weight_tools.calibration.transforms import fit_transforms

__all__ = [
    "DecoderLayer",
    "Model",
    "RoutedExperts",
    "Sample",
    "SampleSource",
    "TextCalibrator",
    "Visit",
    "cached_transforms",
    "fit_transforms",
]
