"""One backend per device family, imported when a weight first lands on such a device."""

import functools
import importlib
import importlib.util

import torch
from packaging.version import Version

from mxfp4_linear.backends.base import Backend
from mxfp4_linear.planning import devices
from mxfp4_linear.planning.devices import Family

OLDEST_TRITON = "3.6"


def detect(device: torch.device) -> Family:
    """The family of a torch device."""
    if device.type == "cpu":
        return devices.family_named("cpu")
    if device.type == "meta":
        return devices.PORTABLE
    if device.type != "cuda":  # torch says "cuda" on ROCm too
        raise ValueError(f"unsupported device {str(device)!r}: use cpu, or cuda (NVIDIA and AMD)")
    properties = torch.cuda.get_device_properties(device)
    nvidia_name = f"sm{properties.major}{properties.minor}"
    name = devices.architecture_of(properties.gcnArchName) if torch.version.hip else nvidia_name
    return devices.BY_NAME.get(name, devices.PORTABLE)


def backend_of(family: Family) -> Backend:
    if family.name != "cpu":
        _require_triton()
    backend: Backend = importlib.import_module(f"{__name__}.{family.module}").BACKEND
    return backend


@functools.cache
def _require_triton() -> None:
    """pip cannot ask for it, since ROCm's build goes by another name."""
    found = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    if not found or Version(found).release < Version(OLDEST_TRITON).release:
        raise ValueError(
            f"the GPU kernels need Triton {OLDEST_TRITON} or newer, and "
            f"{found or 'none'} is installed: a GPU build of torch 2.10 or newer brings one"
        )
