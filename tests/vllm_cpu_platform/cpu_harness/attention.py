"""Causal attention over vLLM's paged KV cache, one request at a time."""

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
)

# It picks among compiled kernels, and in vLLM 0.27 refuses an FP8 cache without AVX-512.
cpu_attn._get_attn_isa = lambda *_, **__: "vec"


def _split(kv_cache):
    """Key and value views, each [block, slot, kv_head, head_size]."""
    halves = kv_cache.unbind(0) if kv_cache.dim() == 5 else kv_cache.chunk(2, dim=-1)
    return [half.transpose(1, 2) for half in halves]


def _scales(layer):
    return layer._k_scale_float, layer._v_scale_float


class TorchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class TorchImpl(CPUAttentionBackendImpl):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        plain = (
            self.attn_type == AttentionType.DECODER
            and self.sliding_window in (-1, (-1, -1))
            and self.alibi_slopes is None
            and self.sinks is None
            and not self.logits_soft_cap
            and self.kv_cache_dtype in ("auto", "fp8")
        )
        if not plain:
            raise NotImplementedError("The CPU harness has plain causal attention only.")

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        real = (slot_mapping >= 0).nonzero().squeeze(1)  # padding has slot -1
        slots = slot_mapping[real]
        for cache, new, scale in zip(_split(kv_cache), (key, value), _scales(layer), strict=True):
            size = cache.shape[1]
            if self.kv_cache_dtype == "fp8":
                new = (new / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)
            cache[slots // size, slots % size] = new[real]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # profiling run
            return output.zero_()
        keys, values = _split(kv_cache)
        size = keys.shape[1]
        starts = attn_metadata.query_start_loc.tolist()
        for i, length in enumerate(attn_metadata.seq_lens.tolist()):
            lo, hi = starts[i], starts[i + 1]
            seen = torch.arange(length)
            where = attn_metadata.block_table_tensor[i, seen // size], seen % size
            cached = [keys[where], values[where]]
            if self.kv_cache_dtype == "fp8":
                pairs = zip(cached, _scales(layer), strict=True)
                cached = [t.view(torch.float8_e4m3fn).float() * scale for t, scale in pairs]
            q, k, v = (t.transpose(0, 1).float() for t in (query[lo:hi], *cached))
            causal = seen <= seen[length - (hi - lo) :, None]
            output[lo:hi] = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, causal, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output


class TorchBackend(CPUAttentionBackend):
    forward_includes_kv_cache_update = False

    @classmethod
    def supports_batch_invariance(cls):
        return True  # no request's attention sees another's rows

    @staticmethod
    def get_impl_cls():
        return TorchImpl

    @staticmethod
    def get_builder_cls():
        return TorchBuilder
