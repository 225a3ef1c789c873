import pytest

from mxfp4_linear.integrations.serving.server import SGLANG, VLLM


@pytest.mark.parametrize(
    "version",
    ["0.22.0", "0.22.1rc1.dev511+gc621af169.rocm723", "0.23.1.dev1", "0.35.0+rocm101", "0.36.0"],
)
def test_releases_in_the_tested_range_run_without_a_word(version):
    assert VLLM.judge(version) is None


@pytest.mark.parametrize(
    "version", ["0.36.1rc1.dev40+gabc", "0.37.0", "1.0.0", "0.1.dev1+gab", "dev"]
)
def test_newer_and_unknown_ones_get_a_notice(version):
    assert f"this is {version}" in VLLM.judge(version)


@pytest.mark.parametrize("version", ["0.21.0", "0.9.2+rocm64", "0.21.1rc1.dev5"])
def test_older_ones_are_refused(version):
    with pytest.raises(ValueError, match=r"needs vLLM 0\.22"):
        VLLM.judge(version)


def test_sglang_is_judged_by_its_own_numbers():
    assert SGLANG.judge("1.0.1") is None and "with SGLang 1.0; this is" in SGLANG.judge("1.1.0")
    with pytest.raises(ValueError, match=r"needs SGLang 1\.0 or newer, not 0\.30\.0"):
        SGLANG.judge("0.30.0")
