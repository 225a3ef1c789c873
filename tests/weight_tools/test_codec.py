import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from tests import oracle
from weight_tools import MXFP4Tensor, dequantize, quantize
from weight_tools.codec import RULES, require_finite, round_to_mxfp4, round_to_mxfp8


def assert_matches_torchao(x, rule):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    mode = ScaleCalculationMode["RCEIL" if rule == "ceil" else rule.upper()]
    scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, mode)
    ours = quantize(x, rule)
    assert torch.equal(ours.scales, scales.view(torch.uint8))
    assert torch.equal(ours.codes, codes.view(torch.uint8))


@pytest.mark.parametrize("rule", ["floor", "even", "ceil"])
def test_every_block_maximum_gets_torchaos_scale(rule):
    maxima = oracle.finite_bf16()
    maxima = maxima[(maxima.abs() >= 2.0**-120) & (maxima.abs() < 2.0**127)]
    assert_matches_torchao(maxima[:, None] * torch.linspace(-1, 1, 32).bfloat16(), rule)


@pytest.mark.parametrize("rule", ["floor", "even", "ceil"])
def test_every_value_under_every_scale_gets_torchaos_code(rule):
    # Just under 2, so that each binade is met whole; the other mantissas straddle the rules.
    for exponent in range(-120, 127):
        mantissas = (1.9921875, 1.0, 1.5, 1.5078125, 1.7421875, 1.75)[: 1 if exponent % 41 else 6]
        for mantissa in mantissas:
            assert_matches_torchao(oracle.blocks_under(mantissa * 2.0**exponent), rule)


def test_agrees_with_other_tools_wherever_they_agree(external_data):
    with safe_open(external_data / "fixtures/codec-vectors.safetensors", "pt") as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        groups = json.loads(file.metadata()["groups"])
    x = stored["input"]

    def theirs(peer):
        return MXFP4Tensor(stored[f"{peer}.codes"], stored[f"{peer}.scales"], x.shape)

    first, *others = map(theirs, ("torchao_even", "compressed_tensors", "quark"))
    agreed = torch.stack([other.scales == first.scales for other in others]).all(0)[:, 0]
    assert agreed[slice(*groups["gaussian"])].all() and agreed.sum() > 190
    for rule, peer in ("even", "quark"), ("floor", "torchao_floor"), ("ceil", "torchao_rceil"):
        ours, expected = quantize(x, rule), theirs(peer)
        rows = agreed & (expected.scales[:, 0] > 0)
        assert torch.equal(ours.scales[rows], expected.scales[rows])
        assert torch.equal(dequantize(ours)[rows], dequantize(expected)[rows])


def test_low_nibble_comes_first_and_ties_go_to_even():
    q = quantize(torch.tensor([6, -0.5, 0.25, 0.75, 2.5, 3.5, 5, -6.9]))
    assert q.codes[:4].tolist() == [0x97, 0x20, 0x64, 0xF6]
    assert q.codes[4:].count_nonzero() == 0
    assert q.scales.tolist() == [127]


def test_every_code_at_every_scale_decodes_as_ml_dtypes_does():
    import ml_dtypes

    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    nibbles = np.stack([codes.numpy() & 15, codes.numpy() >> 4], -1).reshape(256, 512)
    expected = nibbles.view(ml_dtypes.float4_e2m1fn).astype(float)
    expected *= scales.numpy()[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(float)
    values = dequantize(MXFP4Tensor(codes, scales, (256, 512)), torch.float64)
    np.testing.assert_array_equal(values.numpy(), expected)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    leading=st.lists(st.integers(0, 3), max_size=3),
    k=st.integers(0, 100),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    exponent=st.integers(-12, 12),
)
def test_any_shape_rounds_as_the_oracle_does(leading, k, dtype, exponent):
    x = (torch.randn(*leading, 2 * k) * 2.0**exponent).to(dtype)[..., ::2]
    q, blocks = quantize(x), -(-k // 32)
    assert (q.codes.shape, q.scales.shape) == ((*leading, blocks * 16), (*leading, blocks))
    assert q.shape == x.shape
    np.testing.assert_array_equal(dequantize(q), oracle.mxfp4(oracle.numbers(x)))
    np.testing.assert_array_equal(round_to_mxfp4(x), oracle.mxfp4(oracle.numbers(x)))
    np.testing.assert_array_equal(round_to_mxfp8(x), oracle.mxfp8(oracle.numbers(x)))


def test_fp32_is_not_rounded_twice():
    just_over_a_tie = torch.tensor([6, 2.5 + 2.0**-22, 0.25 + 2.0**-25, 5 + 2.0**-21])
    assert dequantize(quantize(just_over_a_tie)).tolist() == [6, 3, 0.5, 6]


@pytest.mark.parametrize("amax", [448.0, 450.0, 2.0**-120, 1.5 * 2.0**100])
def test_mxfp8_of_every_value(amax):
    x = oracle.blocks_under(amax)
    np.testing.assert_array_equal(round_to_mxfp8(x), oracle.mxfp8(oracle.numbers(x)))


@pytest.mark.parametrize("magnitude", [1.0, 2.0**100, 2.0**-100])
def test_search_finds_the_least_error(magnitude):
    w = torch.randn(2000, 32).pow(3) * magnitude
    errors = {r: (dequantize(quantize(w, r)).double() - w).square().sum(1) for r in RULES}
    for rule in "floor", "even", "ceil":
        assert (errors["search"] <= errors[rule] * (1 + 1e-9)).all()
        assert errors["search"].sum() < errors[rule].sum()


def test_search_clips_one_outlier_to_keep_many_small_values():
    w = torch.tensor([4.0] + [0.25] * 31)
    assert dequantize(quantize(w, "search")).tolist() == [3.0] + [0.25] * 31


@pytest.mark.parametrize("rule", RULES)
def test_extremes_stay_finite_and_non_finite_blocks_are_marked(rule):
    w = torch.zeros(5, 64)
    w[:, 3] = torch.tensor([3.4e38, 1e-44, float("inf"), -float("inf"), float("nan")])
    q = quantize(w, rule)
    assert q.scales.tolist() == [[252, 1], [1, 1], [255, 1], [255, 1], [255, 1]]
    assert dequantize(q)[:, 3].isfinite().tolist() == [True, True, False, False, False]
    for bad in w, q:
        with pytest.raises(ValueError, match="up_proj holds non-finite"):
            require_finite(bad, "up_proj")


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="unknown scale rule 'nearest'"):
        quantize(torch.ones(4), "nearest")
    with pytest.raises(ValueError, match="int64"):
        quantize(torch.arange(4))
    with pytest.raises(ValueError, match=r"scales for shape \[2, 33\] must be uint8 \[2, 2\]"):
        MXFP4Tensor(torch.zeros(2, 32).byte(), torch.zeros(2, 1).byte(), (2, 33))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_a_gpu_gives_the_cpus_bits(rule):
    values = oracle.finite_bf16()
    w = torch.cat((values[: len(values) // 32 * 32].view(-1, 32), torch.randn(200_000, 32)))
    on_cpu, on_gpu = quantize(w, rule), quantize(w.cuda(), rule)
    assert torch.equal(on_gpu.codes.cpu(), on_cpu.codes)
    assert torch.equal(on_gpu.scales.cpu(), on_cpu.scales)
    assert torch.equal(dequantize(on_gpu).cpu(), dequantize(on_cpu))
