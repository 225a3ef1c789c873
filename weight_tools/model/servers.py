"""What servers do to a model's layers. A checkpoint must allow for it, to be served."""

import re
from collections.abc import Collection

# Layers that read one input, and the name under which servers run them as one.
_FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("w13", ("w1", "w3")),
)
_FUSED_BY_PART = {part: fused for fused, parts in _FUSED for part in parts}
_FIRST_BY_PART = {part: parts[0] for _, parts in _FUSED for part in parts}

# Whatever a checkpoint says, vLLM builds these unquantized or reads their weights itself.
_UNQUANTIZED = {
    "sparse-attention indexer": re.compile(r"(^|\.)indexer\."),
    "residual mixing weights": re.compile(r"(^|[._])res_proj$|(^|\.)altup\."),
}
# Latent attention's first projections, which every rank computes whole.
_REPLICATED = re.compile(r"\.(fused_qkv_a_proj|q_a_proj|kv_a_proj_with_mqa|indexer\.\w+)$")
_QKV = re.compile(r"qkv|query_key_value|c_attn", re.IGNORECASE)


def is_replicated(layer: str) -> bool:
    return _REPLICATED.search(layer) is not None


def may_hold_qkv(layer: str) -> bool:
    return _QKV.search(layer.rpartition(".")[2]) is not None


def fused_name(name: str) -> str:
    """The layer that would hold `name`, were its siblings there too."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + _FUSED_BY_PART.get(leaf, leaf)


def parts_of(leaf: str) -> list[str]:
    return [part for part, fused in _FUSED_BY_PART.items() if fused == leaf]


def fuse(names: Collection[str]) -> dict[str, list[str]]:
    """`names`, grouped by the server's layer that holds them."""
    groups: dict[str, list[str]] = {}
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        # Without the first part, the others' names are a coincidence, as RWKV's key and value are.
        is_fused = leaf in _FIRST_BY_PART and parent + dot + _FIRST_BY_PART[leaf] in names
        groups.setdefault(fused_name(name) if is_fused else name, []).append(name)
    return {parts[0] if len(parts) == 1 else name: parts for name, parts in groups.items()}


def reason_to_keep(name: str) -> str | None:
    return next((reason for reason, rx in _UNQUANTIZED.items() if rx.search(name)), None)
