"""Kernels for gfx950 and gfx942, on weights in the layout of `weight_tools.layouts.aiter`."""
