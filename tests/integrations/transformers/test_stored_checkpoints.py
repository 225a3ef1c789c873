"""Checkpoints written by past releases. Add one with each new format version; change none."""

import json
from pathlib import Path

import pytest
import torch

from mxfp4_linear import MXFP4Linear, load_model
from tests.checkpoints import log_probabilities
from weight_tools.checkpoint.scheme import FORMAT_VERSION

FOLDERS = sorted((Path(__file__).parents[2] / "stored_checkpoints").iterdir())


def test_every_version_has_one():
    versions = {folder.name.partition("-")[0] for folder in FOLDERS}
    assert versions == {f"v{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_it_still_means_the_same(folder):
    expected = json.loads((folder / "expected.json").read_text())
    modules = load_model(folder).named_modules()
    declared = {name: m.activations for name, m in modules if isinstance(m, MXFP4Linear)}
    assert declared == expected["activations"]
    last = log_probabilities(load_model(folder, "cpu", "bf16", dtype=torch.float32))[0, -1]
    assert last[:8].tolist() == pytest.approx(expected["log_probabilities"], abs=1e-4)
