import subprocess
import sys

import pytest

from mxfp4_linear.integrations.vllm.releases import judge


@pytest.mark.parametrize(
    "version",
    ["0.22.0", "0.22.1rc1.dev511+gc621af169.rocm723", "0.23.1.dev1", "0.35.0+rocm101", "0.36.0"],
)
def test_releases_in_the_tested_range_run_without_a_word(version):
    assert judge(version) is None


@pytest.mark.parametrize(
    "version", ["0.36.1rc1.dev40+gabc", "0.37.0", "1.0.0", "0.1.dev1+gab", "dev"]
)
def test_newer_and_unknown_ones_get_a_notice(version):
    assert f"this is {version}" in judge(version)


@pytest.mark.parametrize("version", ["0.21.0", "0.9.2+rocm64", "0.21.1rc1.dev5"])
def test_older_ones_are_refused(version):
    with pytest.raises(ValueError, match=r"needs vLLM 0\.22"):
        judge(version)


def test_the_images_check_passes_here_and_fails_where_vllm_does_not_find_us(monkeypatch):
    command = [sys.executable, "-m", "mxfp4_linear.integrations.vllm"]
    assert "mxfp4_linear loads in vLLM" in subprocess.check_output(command, text=True)
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert subprocess.run(command, capture_output=True).returncode
