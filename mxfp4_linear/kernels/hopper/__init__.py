"""The kernels of NVIDIA Hopper, which read `weight_tools.layouts.hopper`."""
