import subprocess
import sys

import pytest
import torch

from mxfp4_linear import backends, ops
from mxfp4_linear.planning import devices
from mxfp4_linear.tools.workload import Workload


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_starts_no_gpu_and_loads_no_optional_library():
    run_python("""
import sys, weight_tools
assert "mxfp4_linear" not in sys.modules
import torch
from mxfp4_linear import MXFP4Linear, plan
MXFP4Linear.from_linear(torch.nn.Linear(32, 8))(torch.ones(1, 32))
plan(1, 4096, 4096, "mi355x"), plan(1, 4096, 4096, "h100")
assert not torch.cuda.is_initialized()
assert not {"aiter", "vllm", "transformers"} & sys.modules.keys()
""")


def test_ops_have_their_own_namespace_and_can_be_registered_twice():
    run_python("""
import gc, importlib, torch
from mxfp4_linear import MXFP4Linear, ops, registration
layer, x = MXFP4Linear.from_linear(torch.nn.Linear(32, 8)), torch.ones(1, 32)
before = layer(x)
importlib.reload(registration), importlib.reload(ops), gc.collect()
assert torch.equal(layer(x), before)
assert torch.ops.mxfp4_linear.linear.default.name() == "mxfp4_linear::linear"
""")


@pytest.mark.parametrize("m", [512, 700])
def test_long_inputs_are_cut_into_launches(m, monkeypatch):
    monkeypatch.setattr(ops, "_LAUNCH_ELEMENTS", 256 * 400)
    tokens = Workload(41, 70, "cpu", bias=True).tokens(m)
    tokens.check(tokens.workload.layer(tokens.x))


def test_a_backend_gets_aligned_contiguous_rows(monkeypatch):
    layer, seen = Workload(8, 40, "cpu").layer, []
    backend = backends.backend_of(devices.family_named("cpu"))
    monkeypatch.setattr(backend, "runner", lambda problem, plan: lambda x, *_: seen.append(x))
    ops.use_table()  # forgets the runners of earlier calls
    for x in torch.ones(81)[1:].view(2, 40), torch.ones(40, 2).T:
        layer(x)
    ops.use_table()
    assert [(x.data_ptr() % 16, x.stride()) for x in seen] == [(0, (40, 1))] * 2


def test_two_results_never_share_memory(device):
    layer = Workload(64, 4096, device).layer
    first, second = (layer(torch.randn(4, 4096, device=device).bfloat16()) for _ in range(2))
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
    assert not torch.equal(first, second)
