import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.integrations.vllm.host import CPU_ENVIRONMENT


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
def test_real_vllm_layers_load_into_the_layout_and_run_decode_and_asm_prefill(tmp_path):
    environment = os.environ | CPU_ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.gfx950.vllm_ranks", tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=900)
    expected = [
        [layer, packed_shape, path, 0]
        for layer, packed_shape in (("fused_qkv", [768, 384]), ("row_shard", [576, 384]))
        for path in ("triton_decode", "aiter_asm")
    ]
    assert json.loads((tmp_path / "results.json").read_text()) == [expected, expected]
