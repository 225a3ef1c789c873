import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from mxfp4_linear import MXFP4Linear, reference
from mxfp4_linear.ops import fused
from mxfp4_linear.ops.rows import run_map
from mxfp4_linear.planning import Problem
from mxfp4_linear.reference import rows as row_reference
from weight_tools.codec import quantize
from weight_tools.transforms import hadamard

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
EPS = 1e-5
# producer, whether it adds a residual, K, activations, dtype, transform
CASES = [
    ("rms_norm", True, 4096, "mxfp4", "bfloat16", None),
    ("rms_norm", False, 100, "bf16", "bfloat16", None),
    ("rms_norm", True, 2880, "mxfp4", "bfloat16", "shared"),
    ("rms_norm", True, 1184, "mxfp4", "bfloat16", "per block"),
    ("rms_norm", False, 16384, "mxfp8", "float16", None),
    ("layer_norm", True, 8192, "mxfp4", "bfloat16", None),
    ("layer_norm", False, 333, "bf16", "float32", None),
    ("layer_norm", True, 640, "mxfp8", "float16", "wide"),
    ("silu_mul", False, 14336, "mxfp4", "bfloat16", None),
    ("silu_mul", False, 3696, "bf16", "float16", None),
    ("silu_mul", False, 1184, "mxfp8", "bfloat16", "per block"),
    ("silu_mul", False, 640, "mxfp8", "float16", "wide"),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


def takes_one_kernel(case):
    return case[0] == "silu_mul" or case[-1] not in ("per block", "wide")


each_fused_case = pytest.mark.parametrize("case", [*filter(takes_one_kernel, CASES)], ids=str)


def operands(case, m, device="cpu"):
    """The producer's tensors (x, residual, weight, bias), and the transform."""
    producer, has_residual, k, _, dtype, transform = case

    def new(*shape, wanted=True):
        return torch.randn(shape).to(device, getattr(torch, dtype)) if wanted else None

    is_norm = producer != "silu_mul"
    is_affine = is_norm and dtype != "float32"  # so that one case has neither weight nor bias
    matrices = {
        None: None,
        "shared": hadamard(),
        "wide": hadamard(128),
        "per block": (torch.eye(32) + 0.1 * torch.randn(k // 32, 32, 32)).bfloat16(),
    }[transform]
    tensors = (
        new(m, k if is_norm else 2 * k),
        new(m, k, wanted=has_residual),
        new(k, wanted=is_affine),
        new(k, wanted=is_affine and producer == "layer_norm"),
    )
    return tensors, None if matrices is None else matrices.to(device)


def problem_of(case, m, transform):
    _, _, k, activations, dtype, _ = case
    return Problem(
        m, 256, k, activations, dtype, None, 0 if transform is None else transform.shape[-1]
    )


def produce(implementation, producer, x, residual, weight, bias):
    x, other = x.chunk(2, dim=-1) if producer == "silu_mul" else (x, residual)
    return implementation(x, x.dim() - 1, producer, other, weight, bias, EPS)


def in_float64(producer, *tensors):
    x, residual, weight, bias = (None if each is None else each.double() for each in tensors)
    if producer == "silu_mul":
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up
    x = x if residual is None else x + residual
    if producer == "rms_norm":
        return functional.rms_norm(x, x.shape[-1:], weight, EPS)
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def relative_error(y, expected):
    return ((y.double() - expected).norm() / expected.double().norm()).item()


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no GEMM to run")
@each_case
def test_fusing_keeps_the_result(device, case):
    producer, _, k, activations, _, form = case
    for m in 0, 1, 19, 600:
        tensors, transform = operands(case, m, device)
        weight, bias = quantize(torch.randn(256, k, device=device)), torch.randn(256)
        layer = MXFP4Linear(weight, bias, activations=activations, transform=transform)
        y, summed = fused.linear(*tensors, EPS, producer, *layer.packed.flatten())
        made, expected_sum = produce(run_map, producer, *tensors)
        assert torch.equal(summed, expected_sum)
        if m:
            exact = in_float64(producer, *tensors)
            assert relative_error(made, exact) < 2 * torch.finfo(made.dtype).eps
        if m and device != "cpu":
            # A row's statistics may be summed in another order, and so flip a rare rounding.
            twin = produce(row_reference.map_rows, producer, *tensors)[0]
            assert relative_error(made, twin) < 1e-3
            assert relative_error(y, layer(made)) < (5e-3 if form or m < 600 else 1e-3)
        else:
            assert torch.equal(y, layer(made))


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * INTERPRETED]
)
class TestWhatTheGemmIsGiven:
    @staticmethod
    def staged(case, tensors, transform):
        from mxfp4_linear.backends import rows as launches
        from mxfp4_linear.backends.steps import bf16_feed

        producer, _, k, *_ = case
        x, other, weight, bias = tensors
        problem = problem_of(case, len(x), transform)
        feed = bf16_feed(problem, gemm=None)
        staged = feed.allocate(x).fill_(torch.nan)
        summed = None if other is None else torch.empty_like(x)
        run = launches.producer(problem, feed, producer, EPS, case[-1] == "per block")
        run(
            x,
            x[:, k:] if producer == "silu_mul" else other,
            weight,
            bias,
            summed,
            transform,
            staged,
            None,
        )
        assert summed is None or torch.equal(summed, x + other)
        values = staged.view(feed.terms, len(x), feed.width).float().sum(0)
        assert not values[:, k:].any()
        return values[:, :k]

    @each_fused_case
    def test_matches_the_twin(self, device, case):
        if INTERPRETED:  # which cannot round to bf16 or multiply it
            case = *case[:4], case[4].replace("bfloat", "float"), case[5]
        tensors, transform = operands(case, 19 if case[2] < 2000 else 2, device)
        transform = transform.half() if INTERPRETED and transform is not None else transform
        made, _ = produce(row_reference.map_rows, case[0], *tensors)
        expected = reference.round_activations(made, case[3], transform)
        close = torch.isclose(self.staged(case, tensors, transform), expected, rtol=1e-5, atol=1e-6)
        assert close.float().mean() > 0.998

    @pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
    def test_every_bf16_value_gets_the_codecs_code(self, device, activations):
        patterns = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
        finite = patterns[patterns.isfinite()]
        values = torch.cat([finite, finite[torch.randperm(len(finite))]])
        if INTERPRETED:  # whose conversion to bf16 loses subnormals
            values = values.where(values.abs() > 2**-100, 0).float()
        # The norm of a constant row is its bias.
        x = values.new_ones(1, len(values), device=device)
        case = (
            "layer_norm",
            False,
            len(values),
            activations,
            str(x.dtype).removeprefix("torch."),
            None,
        )
        staged = self.staged(case, (x, None, None, values.to(device)), None)
        assert torch.equal(staged.cpu(), reference.round_activations(values[None], activations))


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
class TestWithoutAGpu:
    def test_the_producers_in_tritons_interpreter(self):
        command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not gpu", __file__]
        subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)

    @each_fused_case
    def test_hopper_gets_one_producer_for_all_m_and_it_does_not_spill(self, case):
        from mxfp4_linear.backends import backend_of
        from mxfp4_linear.backends import rows as launches
        from mxfp4_linear.planning import choose, family_named
        from tests.backends.offline import compiling_for, resources

        hopper, (producer, _, k, *_) = family_named("h100"), case
        with compiling_for() as kernels:
            for m in 1, 16, 600:
                (x, other, weight, bias), transform = operands(case, m)
                problem = problem_of(case, m, transform)
                feed = backend_of(hopper).feed(problem, choose(problem, hopper))
                run = launches.producer(problem, feed, producer, EPS, case[-1] == "per block")
                summed, other = other, x[:, k:] if producer == "silu_mul" else other
                run(x, other, weight, bias, summed, transform, feed.allocate(x), None)
        assert len({kernel.hash for kernel in kernels}) == 1
        assert resources(kernels[0])["STACK"] == 0
