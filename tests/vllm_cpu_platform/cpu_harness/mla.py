"""Latent attention (MLA) in torch: prefill through `kv_b_proj`, decode on its absorbed copy."""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import MLAAttentionImpl

from cpu_harness.attention import TorchBuilder


class NoPrefillBackend:
    """Stands where vLLM keeps a GPU prefill kernel, which `forward_mha` below never asks for."""

    def __init__(self, **_):
        pass


class LatentBuilder(TorchBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        queries = common.query_start_loc.diff().tolist()
        decodes = next((i for i, length in enumerate(queries) if length > 1), len(queries))
        requests = list(zip(common.block_table_tensor, common.seq_lens.tolist(), strict=False))
        return SimpleNamespace(
            num_actual_tokens=common.num_actual_tokens,
            num_decodes=decodes,
            num_decode_tokens=decodes,
            num_prefills=len(queries) - decodes,
            decode=requests[:decodes],
            prefill=requests[decodes:],
            prefill_queries=queries[decodes:],
        )


def _context(cache, blocks, length):
    seen, size = torch.arange(length), cache.shape[-2]
    return cache.view(-1, size, cache.shape[-1])[blocks[seen // size], seen % size]


class LatentImpl(MLAAttentionImpl):
    supports_quant_query_input = False

    def __init__(self, num_heads, head_size, scale, *_, **mla):
        self.num_heads, self.scale, self.kv_b_proj = num_heads, scale, mla["kv_b_proj"]
        self.rank, self.nope = mla["kv_lora_rank"], mla["qk_nope_head_dim"]
        self.dcp_world_size = 1

    def do_kv_cache_update(self, latent, k_pe, kv_cache, slot_mapping, *_, **__):
        if kv_cache.numel():
            slots = slot_mapping.flatten()
            real = (slots >= 0).nonzero().squeeze(1)
            rows = torch.cat([latent, k_pe.squeeze(1)], dim=-1)
            size = kv_cache.shape[-2]
            cache = kv_cache.view(-1, size, rows.shape[-1])
            cache[slots[real] // size, slots[real] % size] = rows[real]

    def forward_mha(self, q, latent, k_pe, cache, metadata, k_scale, output, **_):
        sizes = metadata.prefill_queries
        pieces = zip(q.split(sizes), output.split(sizes), metadata.prefill, strict=True)
        for query, out, (blocks, length) in pieces:
            context = _context(cache, blocks, length)
            expanded = self.kv_b_proj(context[:, : self.rank])[0].view(length, self.num_heads, -1)
            rope = context[:, None, self.rank :].expand(-1, self.num_heads, -1)
            key, value = (
                torch.cat([expanded[..., : self.nope], rope], -1),
                expanded[..., self.nope :],
            )
            seen = torch.arange(length)
            heads = (t.transpose(0, 1) for t in (query, key, value))
            causal = seen <= seen[length - len(query) :, None]
            attended = scaled_dot_product_attention(*heads, causal, scale=self.scale)
            out.copy_(attended.transpose(0, 1).flatten(1))

    def forward_mqa(self, q, cache, metadata, layer):
        queries, rows = torch.cat(q, dim=-1) if isinstance(q, tuple) else q, []
        for query, (blocks, length) in zip(queries, metadata.decode, strict=True):
            context = _context(cache, blocks, length)
            rows.append((query @ context.T * self.scale).softmax(-1) @ context[:, : self.rank])
        return torch.stack(rows), None


class LatentBackend(MLACommonBackend):
    @staticmethod
    def get_name():
        return "TRITON_MLA"  # it must be one of vLLM's own names

    @staticmethod
    def get_impl_cls():
        return LatentImpl

    @staticmethod
    def get_builder_cls():
        return LatentBuilder
