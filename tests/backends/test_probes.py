"""The operands with one exact answer, and what judges a kernel by them."""

from functools import partial

import pytest
import torch

from mxfp4_linear import reference
from mxfp4_linear.backends.probes.common import fault_of
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.reference import rows as row_reference
from weight_tools.codec import dequantize

CPU, BF16 = torch.device("cpu"), torch.bfloat16
EXPECTED = torch.arange(6.0).view(3, 2)


@pytest.mark.parametrize("row", [0, 4, 7])  # in the first period, a later one and what is left over
@pytest.mark.parametrize("value", [-1.0, torch.nan])
def test_one_wrong_value_is_found_in_any_row(row, value):
    def fill(out):
        out[:] = EXPECTED.repeat(3, 1)[:8]

    def spoil(out):
        fill(out)
        out[row, 1] = value

    assert fault_of(fill, 8, EXPECTED) is None
    assert fault_of(spoil, 8, EXPECTED) == "1 of 16 results are wrong"


def test_a_wrong_sum_with_the_residual_is_found():
    problem = Problem(2, 8, 64)
    probe = LinearProbe(problem, family_named("cpu"), CPU)

    def fault(error):
        def run(x, residual, norm_weight, norm_bias, summed, weight, out):
            made, total = row_reference.map_rows(x, 1, "rms_norm", residual, norm_weight)
            out[:] = reference.linear(made, reference_weight(weight))
            summed[:] = total + error

        return probe.producer_fault(2, Plan("any"), "rms_norm", (BF16, BF16, None), lambda eps: run)

    assert (fault(0), fault(1)) == (None, "its sum with the residual is wrong")


@pytest.mark.parametrize("k", [333, 640])
def test_an_exact_layer_norm_passes_in_fp32(k):
    probe = LinearProbe(Problem(37, 8, k, "bf16", "float32"), family_named("cpu"), CPU)

    def fault(factor):
        def run(eps, x, residual, norm_weight, norm_bias, summed, weight, out):
            normed = (x - x.mean(1, keepdim=True)) * (x.var(1, False, True) + eps).rsqrt()
            made = factor * normed * norm_weight + norm_bias
            out[:] = reference.linear(made, reference_weight(weight))

        operands = None, torch.float32, torch.float32
        return probe.producer_fault(
            37, Plan("any"), "layer_norm", operands, lambda eps: partial(run, eps)
        )

    assert fault(1) is None and "wrong" in fault(1 + 2**-20)


def reference_weight(weight):
    layout = weight.spec.target.layout
    return dequantize(layout.unshuffle(weight.codes, weight.scales, weight.spec.n, weight.spec.k))


@pytest.mark.parametrize("activations", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("transform", [None, (torch.Size((32, 32)), BF16, CPU)], ids=bool)
@pytest.mark.parametrize("producer", [None, "rms_norm", "layer_norm", "silu_mul"])
def test_sums_over_128_quantized_inputs_need_13_bits_in_any_order(
    monkeypatch, activations, transform, producer
):
    """FP8 tensor cores keep no more than that, before they add into fp32."""
    operands, linear = [], reference.linear
    monkeypatch.setattr(reference, "linear", lambda *both: operands.append(both) or linear(*both))
    problem = Problem(1, 8, 2048, activations, transform_block=32 if transform else 0)
    probe = LinearProbe(problem, family_named("cpu"), CPU, transform)
    if producer:
        probe.producer_fault(1, Plan("any"), producer, (BF16,) * 3, lambda eps: lambda *_: None)
    else:
        probe.fault(problem, Plan("any"))
    x, w = (in_units(each).unflatten(1, (-1, 128)) for each in operands[0])
    total, spread = (torch.einsum("mck,nck->mnc", f(x), f(w)) for f in (torch.clone, torch.abs))
    # The most that a partial sum can reach: all the terms of one sign.
    assert 2**8 < ((spread + total.abs()) / 2).max() < 2**13


def in_units(values):
    """Of the largest power of two that divides them all."""
    whole = values.double() * 2**20
    assert torch.equal(whole, whole.round())
    lowest_bits = whole.long() & -whole.long()
    return whole / lowest_bits[lowest_bits > 0].min()
