import re
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mxfp4_linear import backends
from mxfp4_linear.backends.shortcuts import is_unobserved
from mxfp4_linear.ops import calls
from mxfp4_linear.ops import linear as linear_op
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
from mxfp4_linear import MXFP4Linear
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.ops import registration
layer, x = MXFP4Linear.from_linear(torch.nn.Linear(32, 8)), torch.ones(1, 32)
before = layer(x)
importlib.reload(registration), importlib.reload(linear_op), gc.collect()
assert torch.equal(layer(x), before)
assert torch.ops.mxfp4_linear.linear.default.name() == "mxfp4_linear::linear"
""")


@pytest.mark.parametrize("m", [512, 700])
def test_long_inputs_are_cut_into_launches(m, monkeypatch):
    monkeypatch.setattr(calls, "LAUNCH_ELEMENTS", 256 * 400)
    tokens = Workload(41, 70, "cpu", bias=True).tokens(m)
    tokens.check(tokens.workload.layer(tokens.x))
    tokens.check(tokens.workload.layer(tokens.x.view(2, -1, 70)).view(m, 41))


def test_a_backend_gets_aligned_contiguous_rows(monkeypatch):
    layer, seen = Workload(8, 40, "cpu").layer, []
    backend = backends.backend_of(devices.family_named("cpu"))
    monkeypatch.setattr(backend, "runner", lambda problem, plan: lambda x, *_: seen.append(x))
    linear_op.use_table()  # forgets the runners of earlier calls
    for x in torch.ones(81)[1:].view(2, 40), torch.ones(40, 2).T:
        layer(x)
    linear_op.use_table()
    assert [(x.data_ptr() % 16, x.stride()) for x in seen] == [(0, (40, 1))] * 2


def test_two_results_never_share_memory(device):
    layer = Workload(64, 4096, device).layer
    first, second = (layer(torch.randn(4, 4096, device=device).bfloat16()) for _ in range(2))
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
    assert not torch.equal(first, second)


def seen_by_mode(kind, hook):
    def names(call, x):
        seen = []

        def record(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

        with type("Recorder", (kind,), {hook: record})():
            call(x)
        return str(seen)

    return names


def seen_by_profiler(call, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(x)
    return str([event.name for event in profile.events()])


def seen_by_compiler(call, x):
    graphs = []
    torch.compile(call, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    return graphs[0].code


def seen_by_subclass(call, x):
    seen = []

    class Recorder(torch.Tensor):
        @classmethod
        def __torch_function__(cls, op, types, args=(), kwargs=None):
            seen.append(op)
            return super().__torch_function__(op, types, args, kwargs)

    call(x.as_subclass(Recorder))
    return str(seen)


OBSERVERS = {
    "dispatch mode": seen_by_mode(TorchDispatchMode, "__torch_dispatch__"),
    "function mode": seen_by_mode(TorchFunctionMode, "__torch_function__"),
    "profiler": seen_by_profiler,
    "compiler": seen_by_compiler,
    "subclass": seen_by_subclass,
    "tracer": lambda call, x: str(torch.jit.trace(call, x, check_trace=False).graph),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_whatever_watches_ops_sees_ours(device, observer):
    tokens = Workload(64, 256, device).tokens(4)
    layer = tokens.workload.layer
    assert is_unobserved(tokens.x)
    seen = OBSERVERS[observer](lambda x: x.neg() if is_unobserved(x) else layer(x), tokens.x)
    assert re.search(r"mxfp4_linear(\.|::)linear", seen)


def test_vmap_gives_each_slice_its_own_result(device):
    layer, x = Workload(64, 256, device).layer, torch.randn(3, 4, 256, device=device).bfloat16()
    assert not torch.vmap(lambda row: torch.tensor(is_unobserved(row)))(x).any()
    assert torch.equal(torch.vmap(layer)(x), torch.stack([layer(rows) for rows in x]))
