"""`python -m tests.gfx950`, which also serves to start several processes on an empty cache."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.gfx950.__main__ import main


def result_of(capsys, arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    (line,) = capsys.readouterr().out.splitlines()
    assert not stop.value.code
    return json.loads(line)


def test_one_shape(capsys):
    result = result_of(capsys, "3 100 96 --activations mxfp8 --bias --transform hadamard")
    assert (result["path"], result["matches"]) == ("triton_decode", True)
    assert result["results_checked"] == 300
    assert result["instructions"] > 0 and result["bytes_read"] > 100 * 96 // 2


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ("2000 4100 544", "aiter_asm"),
        pytest.param("2000 4100 544 --no-aiter --bias", "triton_prefill", marks=pytest.mark.slow),
        pytest.param("4096 8192 3696", "aiter_asm", marks=pytest.mark.slow),
    ],
)
def test_a_large_shape_is_sampled(capsys, arguments, path):
    result = result_of(capsys, arguments)
    assert (result["path"], result["matches"]) == (path, True)
    assert 0 < result["results_checked"] < 2000 * 4100 / 8


def test_a_mistake_gets_one_line():
    with pytest.raises(SystemExit, match="only mi355x and mi300x are emulated"):
        main(["1", "1", "1", "--device", "h100"])


def test_ranks_finish_on_an_empty_cache_though_one_is_killed_while_compiling(tmp_path):
    command = [sys.executable, "-m", "tests.gfx950", "3", "40", "96"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    victim, *others = (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(3)
    )
    try:
        while not any(tmp_path.glob("*/*.ttir")) and victim.poll() is None:
            time.sleep(0.01)
        victim.kill()
        assert victim.wait() < 0
        for rank in others:
            assert json.loads(rank.communicate(timeout=600)[0])["matches"]
    finally:
        for rank in victim, *others:
            rank.kill()
