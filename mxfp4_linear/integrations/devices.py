"""The torch device that a user names."""

import platform

import torch

from mxfp4_linear import backends


def usable_device(device: torch.device | str | int) -> torch.device:
    """The torch device that a user named; "auto" is the GPU if there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device(device)
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N") from None
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"no device {str(found)!r}: torch sees {torch.cuda.device_count()} GPUs; use cpu"
        )
    backends.detect(found)
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"
