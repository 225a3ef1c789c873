"""Sizes that come from files and options, with 1 GiB of address space beyond the imports."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.checkpoints import rewrite, tiny_checkpoint

CAPPED = """
import contextlib, resource, sys
import mxfp4_linear.cli, mxfp4_linear.tools.check, mxfp4_linear.tools.generate
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for line in sys.argv[1:]:
    print(end="\\0")
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(sys.stdout):
        mxfp4_linear.cli.main(line.split())
"""
GENERATE, CHECK = "generate {} --prompt=hi --device=cpu", "check {} --device=mi355x"


def setting(**settings):
    return lambda folder: rewrite(folder, **settings)


def swollen(name):
    return lambda folder: os.truncate(folder / name, 40 << 30)


def with_long_header(folder):
    (folder / "model.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")


def with_text_of_200_mb(folder):
    (folder / "text").write_text("word of the day " * 12_500_000)


CASES = {
    "makes it [68719476736, 64]": (GENERATE, setting(vocab_size=2**36)),
    "num_hidden_layers=1000000000, above": (GENERATE, setting(num_hidden_layers=10**9)),
    "depth=1000000000, above": (CHECK, setting(vision_config={"depth": 10**9})),
    "num_labels=1000000000, above": (GENERATE, setting(num_labels=10**9)),
    "nested deeper": (CHECK, setting(deep=json.loads("[" * 600 + "]" * 600))),
    "config.json is larger than the limit": (CHECK, swollen("config.json")),
    "generation_config.json is larger": (GENERATE, swollen("generation_config.json")),
    "tokenizer.json is larger": (GENERATE, swollen("tokenizer.json")),
    "header too large": (CHECK, with_long_header),
    "NUL bytes": ("eval {} --text=/dev/zero --windows=1000000000", setting()),
    "1 windows of 128": ("eval {0} --text={0}/text --windows=1 --device=cpu", with_text_of_200_mb),
    "limit for a tuned table": ("bench --table=/dev/zero --device=cpu", setting()),
    "error: out of memory": ("bench --shape=1,60000,60000 --device=cpu", setting()),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    source, lines = tiny_checkpoint(root / "source"), []
    for index, (command, change) in enumerate(CASES.values()):
        change(shutil.copytree(source, root / str(index)))
        lines.append(command.format(f"./{index}"))
    printed = subprocess.check_output([sys.executable, "-c", CAPPED, *lines], cwd=root, text=True)
    shutil.rmtree(root)
    return dict(zip(CASES, printed.split("\0")[1:], strict=True))


@pytest.mark.parametrize("message", CASES)
def test_the_last_line_says_what_happened(outputs, message):
    assert message in outputs[message].splitlines()[-1]
