import subprocess
import sys


def test_the_images_check_passes_here_and_fails_where_vllm_does_not_find_us(monkeypatch):
    command = [sys.executable, "-m", "mxfp4_linear.integrations.vllm"]
    assert "mxfp4_linear loads in vLLM" in subprocess.check_output(command, text=True)
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert subprocess.run(command, capture_output=True).returncode
