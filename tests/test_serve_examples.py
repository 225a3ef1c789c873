"""The examples that can run on a CPU, against real vLLM."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.integrations.vllm.host import CPU_ENVIRONMENT

pytest.importorskip("openai", reason="vLLM is not installed; scripts/test installs it")

EXAMPLES = Path(__file__).parents[1] / "serve_examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["--enforce-eager", "--max-model-len=256", f"--kv-cache-memory-bytes={64 << 20}"]
ENVIRONMENT = os.environ | CPU_ENVIRONMENT
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_server_answers_the_client_sensibly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    command = [EXAMPLES / "one_gpu.sh", MODEL, f"--port={port}", "--max-num-seqs=4", *SMALL]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while not ("startup complete" in log.read_text() and is_listening(port)):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        client = [sys.executable, EXAMPLES / "client.py", f"--url=http://127.0.0.1:{port}/v1"]
        question = ["What is the capital of France?", "--max-tokens=12"]
        assert "Paris" in subprocess.check_output([*client, *question], text=True)
        assert "runs 120 linear layers" in log.read_text()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.slow
def test_throughput_comparison():
    sizes = ["--random-input-len=8", "--random-output-len=2", "--num-prompts=2", "--max-num-seqs=2"]
    command = [EXAMPLES / "compare_throughput.sh", MODEL, *sizes, *SMALL]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert re.findall(r"(.+): Throughput: .* tokens/s", output) == ["stock vLLM", "mxfp4_linear"]


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.sh")), ids=lambda path: path.name)
def test_scripts_without_arguments_give_their_usage(script):
    result = subprocess.run([script], env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert result.returncode != 0 and "usage:" in result.stderr
