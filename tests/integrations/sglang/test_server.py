"""The example's HTTP server, started as a user starts it."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.checkpoints import SMOLLM2
from tests.integrations.sglang.host import ENVIRONMENT

EXAMPLES = Path(__file__).parents[3] / "serve_examples"
SMALL = ["--device=cpu", "--max-total-tokens=1024", "--context-length=256"]
OPTIONS = '--json-model-override-args={"mxfp4_linear": {"ignore": ["layers.0"]}}'


def test_it_answers_the_openai_client_sensibly(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    command = [EXAMPLES / "sglang.sh", SMOLLM2, f"--port={port}", *SMALL, OPTIONS]
    environment = os.environ | ENVIRONMENT
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while "fired up and ready" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        client = [sys.executable, EXAMPLES / "client.py", f"--url=http://127.0.0.1:{port}/v1"]
        question = ["What is the capital of France?", "--max-tokens=12"]
        print(answer := subprocess.check_output([*client, *question], text=True))
        assert "Paris" in answer and "runs 116 linear layers" in log.read_text()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
