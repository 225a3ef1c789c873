import os
import subprocess
import sys

import pytest
import torch

from mxfp4_linear import MXFP4Linear, reference
from mxfp4_linear.backends import cpu
from mxfp4_linear.kernels import cpu as native
from mxfp4_linear.notices import info_once, warn_once
from mxfp4_linear.ops import calls, packing
from mxfp4_linear.ops.experts import experts
from mxfp4_linear.ops.linear import linear
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from tests.expert_cases import VARIED
from weight_tools import codec
from weight_tools.layouts import cpu as layout

HERE = torch.backends.cpu.get_cpu_capability()
NATIVE_SETS = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}.get(HERE, [])
DTYPES = torch.bfloat16, torch.float16, torch.float32
ACTIVATIONS = "bf16", "mxfp4", "mxfp8"
needs_native = pytest.mark.skipif(not NATIVE_SETS, reason="needs AVX2")


@pytest.fixture
def use_cpu(monkeypatch):
    """Makes torch report another instruction set, as it does on another CPU."""

    def forget():
        calls.forget()
        for cached in cpu._unavailable, native.load:
            cached.cache_clear()

    def use(name):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: name)
        forget()

    yield use
    forget()


@pytest.fixture(params=[*NATIVE_SETS, "DEFAULT"])
def any_cpu(request, use_cpu):
    use_cpu(request.param)


@pytest.fixture(params=NATIVE_SETS)
def native_cpu(request, use_cpu):
    use_cpu(request.param)


def pruned(*shape, scale_bytes=range(255)):
    """Half of its blocks are zeros of both signs, under each of these scale bytes in turn."""
    q = codec.quantize(torch.randn(shape))
    is_zero = torch.rand(q.scales.shape) < 0.5
    q.codes.unflatten(-1, (-1, 16))[is_zero] &= 0x88
    turns = torch.arange(is_zero.sum()) % len(scale_bytes)
    q.scales[is_zero] = torch.tensor(scale_bytes, dtype=torch.uint8)[turns]
    return q


def make_layer(n, k, **options):
    return MXFP4Linear(codec.quantize(torch.randn(n, k)), torch.randn(n), **options)


def assert_follows_contract(layer, x):
    rounded = reference.round_activations(x, layer.activations, layer.transform).double()
    weight = codec.dequantize(layer.quantized_weight(), torch.float64)
    exact = rounded @ weight.T + layer.bias
    summing = 2**-21 * (rounded.abs() @ weight.abs().T + layer.bias.abs())
    y = layer(x)
    assert y.dtype == x.dtype
    assert ((y - exact).abs() <= torch.finfo(x.dtype).eps / 2 * exact.abs() + summing).all()


@pytest.mark.parametrize("n, k", [(1, 1), (17, 33), (64, 256), (130, 640)])
def test_layout_round_trip(n, k):
    q = codec.quantize(torch.randn(n, k))
    back = layout.unshuffle(*layout.shuffle(q), n, k)
    assert torch.equal(back.codes, q.codes) and torch.equal(back.scales, q.scales)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tile_edge(any_cpu, dtype, activations):
    for n, k in (1, 1), (12, 96), (65, 129), (200, 700):
        layer = make_layer(n, k, activations=activations)
        for m in *range(1, 14), 258, 259, 530:
            assert_follows_contract(layer, torch.randn(m, k).to(dtype))


def test_a_weight_of_several_slow_tiles(any_cpu):
    assert_follows_contract(make_layer(600, 4096), torch.randn(2, 3, 4096))


@pytest.mark.parametrize("shape", [(2, 2), (32, 32), (128, 128), (24, 16, 16), (12, 32, 32)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_transforms(any_cpu, shape, dtype):
    # Small integers make the transform's sums exact, so no rounding hangs on their order.
    matrices = torch.randint(-8, 9, shape) / 8
    for activations in ACTIVATIONS:
        layer = make_layer(20, 384, activations=activations, transform=matrices.bfloat16())
        assert_follows_contract(layer, (torch.randint(-100, 100, (7, 384)) / 16).to(dtype))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_every_bit_pattern_as_the_codec_does(any_cpu, dtype, activations):
    patterns = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = patterns[patterns.isfinite()]
    x = torch.cat([finite, finite[torch.randperm(len(finite))]]).view(-1, 32)
    identity = MXFP4Linear(codec.quantize(torch.eye(32)), activations=activations)
    # The very largest values round up to infinity in MXFP8, and so spoil their row.
    expected = reference.linear(x, torch.eye(32), activations=activations)
    torch.testing.assert_close(identity(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scales", [range(2, 253), range(253)])
def test_every_code_under_every_scale(any_cpu, scales):
    codes = torch.arange(16, dtype=torch.uint8).mul(17).expand(len(scales), 16)
    q = codec.MXFP4Tensor(
        codes, torch.tensor(scales, dtype=torch.uint8)[:, None], (len(scales), 32)
    )
    layer, x = MXFP4Linear(q), torch.eye(32, dtype=torch.bfloat16)
    expected = codec.dequantize(q, torch.bfloat16).T
    assert torch.equal(layer(x), expected)
    assert torch.equal(torch.cat([layer(rows) for rows in x.split(2)]), expected)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_row_stays_in_its_row(any_cpu, activations, poison):
    layer, x = make_layer(70, 100, activations=activations), torch.randn(8, 100).bfloat16()
    clean = layer(x)
    x[3, 99] = poison
    y = layer(x)
    others = torch.arange(8) != 3
    assert not y[3].isfinite().any() and torch.equal(y[others], clean[others])


@needs_native
@pytest.mark.parametrize("dtype, activations", [(torch.bfloat16, "bf16"), (torch.float32, "mxfp8")])
def test_bits_depend_on_neither_batch_threads_nor_instruction_set(use_cpu, dtype, activations):
    layer, x = make_layer(200, 2880, activations=activations), torch.randn(300, 2880).to(dtype)
    expected, threads = layer(x), torch.get_num_threads()
    try:
        for name in NATIVE_SETS:
            use_cpu(name)
            for m in 1, 4, 5, 8, 9, 300:
                torch.set_num_threads(1 + m % 3)
                assert torch.equal(layer(x[:m]), expected[:m])
    finally:
        torch.set_num_threads(threads)


def test_batch_invariant_with_a_transform(any_cpu):
    layer = make_layer(40, 512, transform="hadamard", batch_invariant=True)
    x = torch.randn(33, 512)
    assert torch.equal(layer(x), torch.cat([layer(row) for row in x.split(1)]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n, k", [(1, 1), (17, 33), (64, 256), (70, 1000)])
def test_padding_and_blocks_of_zeros_keep_to_the_fast_path(native_cpu, notices, n, k, dtype):
    # Sums this large would overflow in the units of a tiny scale.
    x = (torch.randn(9, k) * 100).to(dtype)
    for q in codec.quantize(torch.randn(n, k)), pruned(n, k), pruned(n, k, scale_bytes=[0, 1]):
        layer = MXFP4Linear(q, torch.randn(n), activations="bf16")
        for m in range(1, 10):
            assert_follows_contract(layer, x[:m])
            assert torch.equal(layer(x[:m]), layer(x)[:m])
    assert not notices.messages


@pytest.mark.parametrize("scale_byte", [1, 25])
def test_experts_take_the_slower_path_only_for_a_tiny_block(native_cpu, notices, scale_byte):
    up, down = pruned(3, 80, 70), pruned(3, 70, 40)
    inputs = torch.randn(1, 70), torch.tensor([[2, 0]]), torch.ones(1, 2)
    experts(*inputs, packing.pack_experts(up, down, Nonlinearity.named("silu"), "bf16"))
    assert not notices.messages
    down.codes[2, 69, 0], down.scales[2, 69, 0] = 1, scale_byte
    experts(*inputs, packing.pack_experts(up, down, Nonlinearity.named("silu"), "bf16"))
    at_packing, at_the_call = notices.messages
    assert "N=70, K=40" in at_packing and "loop for few rows" in at_the_call


def test_the_slower_path_is_taken_for_just_the_scales_that_packing_warns_of(native_cpu, notices):
    for byte in range(256):
        warn_once.cache_clear()
        notices.clear()
        codes, scales = torch.ones(1, 16, dtype=torch.uint8), torch.tensor([[byte]]).byte()
        weight, _ = (packing.pack(codec.MXFP4Tensor(codes, scales, (1, 32)), "bf16") for _ in "12")
        is_extreme = not 26 <= byte <= 152
        assert ["scale byte outside" in text for text in notices.messages] == [True] * is_extreme
        info_once.cache_clear()
        linear(torch.ones(1, 32), weight)
        assert ("loop for few rows" in notices.text) == is_extreme


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [1, 4, 7, 9])
def test_one_weight_among_blocks_of_zeros_under_every_scale(native_cpu, dtype, m):
    """Each place in a block gets its turn as the only one that is not zero."""
    x = torch.ones(m, 64, dtype=dtype)
    for byte in range(256):
        codes, scales = (torch.zeros(64, width, dtype=torch.uint8) for width in (32, 2))
        scales[:, 1], place = byte, byte % 32
        codes[byte % 61, 16 + place // 2] = (1, 2, 12)[byte % 3] << 4 * (place % 2)
        q = codec.MXFP4Tensor(codes, scales, (64, 64))
        expected = codec.dequantize(q).sum(1).to(dtype).expand(m, -1)
        y = linear(x, packing.pack(q, "bf16"))
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("code_byte", [0x00, 0x22])
def test_a_nan_scale_gives_nan_in_its_column(native_cpu, notices, dtype, code_byte):
    q = codec.quantize(torch.randn(40, 64))
    q.codes[7, 16:], q.scales[7, 1] = code_byte, codec.NAN_SCALE
    weight = packing.pack(q, "bf16")
    assert "slower path" in notices.text
    for m in 1, 9:
        y = linear(torch.ones(m, 64, dtype=dtype), weight)
        assert torch.equal(y.isnan(), (torch.arange(40) == 7).expand(m, -1))


@pytest.mark.parametrize(
    "instruction_set, compiler, cause",
    [
        ("DEFAULT", "cc", "no AVX2"),
        ("AVX2", "no-such-cc", "C compiler"),
        ("AVX2", "false", "build"),
    ],
)
def test_the_slow_path_is_announced_once(
    use_cpu, notices, monkeypatch, tmp_path, instruction_set, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    use_cpu(instruction_set)
    for n in 8, 24:
        assert_follows_contract(make_layer(n, 64, activations="bf16"), torch.randn(3, 64))
    (message,) = notices.messages
    assert "slow path" in message and cause in message


@pytest.mark.parametrize("weight_exponent", [-100, -60, -20])
def test_products_near_the_least_normal_number_are_kept(any_cpu, weight_exponent):
    q = codec.quantize(torch.randn(64, 512) * 2.0**weight_exponent)
    layer = MXFP4Linear(q, activations="bf16", batch_invariant=True)
    x = (torch.randn(2, 512) * 2.0 ** (-126 - weight_exponent)).bfloat16()
    alone, exact = layer(x[:1]), x[:1].double() @ codec.dequantize(q, torch.float64).T
    assert (alone - exact).norm() < 2**-8 * exact.norm()
    x[1] = 1e-39
    assert torch.equal(layer(x)[:1], alone)


@needs_native
@pytest.mark.parametrize("scale_bytes", [(2, 6), (25, 29), (60, 64), (118, 153), (60, 250)])
@pytest.mark.parametrize("x_exponent", [-135, -120, -60, -20, 0, 60, 95, 120])
def test_few_rows_get_the_bits_of_many_at_any_magnitude(use_cpu, scale_bytes, x_exponent):
    """Few rows scale their sums, and many their weights."""
    codes = torch.randint(256, (64, 160), dtype=torch.uint8)
    scales = torch.randint(*scale_bytes, (64, 10), dtype=torch.uint8).sort().values
    layer = MXFP4Linear(codec.MXFP4Tensor(codes, scales, (64, 320)), activations="bf16")
    x = torch.randn(15, 320) * 2.0**x_exponent
    x[0, 32:] = 0  # so that one block's sum must outlast the others' scales
    for name in NATIVE_SETS:
        use_cpu(name)
        few = torch.cat([layer(rows) for rows in x.split([1, 3, 4, 7])])
        torch.testing.assert_close(few, layer(x), rtol=0, atol=0, equal_nan=True)


@needs_native
def test_a_damaged_cached_kernel_is_built_again(tmp_path):
    code = "from mxfp4_linear.kernels import cpu; cpu.load('AVX2')"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    (library,) = tmp_path.glob("*/*.so")
    size = library.stat().st_size
    os.truncate(library, size // 2)
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert size in [path.stat().st_size for path in tmp_path.glob("*/*.so")]


@needs_native
def test_without_a_home_the_kernel_still_runs(use_cpu, notices, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    use_cpu("AVX2")
    assert_follows_contract(make_layer(8, 64, activations="bf16"), torch.randn(3, 64))
    (message,) = notices.messages
    assert "compiled on every start" in message


@pytest.mark.parametrize("name", VARIED)
def test_experts(any_cpu, name):
    inputs = VARIED[name].tokens(20)
    VARIED[name].check(VARIED[name].module()(*inputs), *inputs)


@needs_native
def test_the_bits_of_experts_depend_on_neither_threads_nor_instruction_set(use_cpu):
    case = VARIED["gpt-oss"]
    module, (x, ids, weights) = case.module(), case.tokens(300)
    x, threads = torch.randn_like(x), torch.get_num_threads()
    expected = module(x, ids, weights)
    try:
        for name in NATIVE_SETS:
            use_cpu(name)
            torch.set_num_threads(3)
            assert torch.equal(module(x, ids, weights), expected)
    finally:
        torch.set_num_threads(threads)
