"""What a report says of the software that it was made with."""

import platform
from importlib import metadata

import torch

_PACKAGES = ("mxfp4-linear", "torch", "triton", "triton-rocm", "vllm", "amd-aiter")


def installed_versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in installed.items() if package}
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    versions |= {name: version for name, version in toolkits.items() if version}
    return versions | {"python": platform.python_version(), "system": platform.platform()}
