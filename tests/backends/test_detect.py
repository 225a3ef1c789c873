from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear import backends
from mxfp4_linear.planning.devices import family_named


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


def test_a_triton_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.5.1+rocm7.1")
    backends._require_triton.cache_clear()
    with pytest.raises(ValueError, match=r"need Triton 3\.6 or newer, and 3\.5\.1\+rocm7\.1 is"):
        backends.backend_of(family_named("mi355x"))
    monkeypatch.setattr("triton.__version__", "3.6.0rc1+git12ab")
    assert backends.backend_of(family_named("mi355x"))
