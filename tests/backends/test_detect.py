from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear import backends


@pytest.mark.parametrize(
    ("hip", "name", "major", "minor", "family"),
    [
        ("7.1", "gfx950:sramecc+:xnack-", 9, 5, "gfx950"),
        ("7.1", "gfx942:sramecc+:xnack-", 9, 4, "gfx942"),
        ("7.1", "gfx90a:sramecc+:xnack-", 9, 0, "portable"),  # reports 9.0, like a Hopper
        (None, "NVIDIA H100 80GB HBM3", 9, 0, "sm90"),
        (None, "NVIDIA B200", 10, 0, "portable"),
    ],
)
def test_what_torch_calls_cuda(monkeypatch, hip, name, major, minor, family):
    properties = SimpleNamespace(gcnArchName=name, major=major, minor=minor)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert backends.detect(torch.device("cuda")).name == family


def test_other_devices_are_named():
    with pytest.raises(ValueError, match="unsupported device 'mps'"):
        backends.detect(torch.device("mps"))
