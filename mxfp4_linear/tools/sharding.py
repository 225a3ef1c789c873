"""How vLLM divides a checkpoint's layers among tensor-parallel ranks."""

import re
from dataclasses import dataclass

from weight_tools.checkpoint import names
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.reader import Checkpoint

_SPLIT_BY_INPUT = re.compile(
    r"\.(o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo|output_linear)$"
)
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|eh_proj|indexer\.\w+)$")
_KEY_OR_VALUE = re.compile(r"\.(k_proj|v_proj|wk|wv)$")
_QKV = re.compile(r"\.(qkv_proj|query_key_value|c_attn|Wqkv|wqkv)$")


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Heads | None":
        query = checkpoint.setting("num_attention_heads") or checkpoint.setting("n_head")
        usual = 1 if checkpoint.setting("multi_query") else query
        counts = query, checkpoint.setting("num_key_value_heads") or usual
        return (
            cls(*counts) if all(isinstance(count, int) and count > 0 for count in counts) else None
        )

    def objection(self, tp: int) -> str | None:
        """Key-value heads are divided among the ranks, or repeated on them."""
        if self.query % tp:
            return f"{self.query} attention heads do not divide among {tp} ranks"
        if self.key_value % tp and tp % self.key_value:
            return f"{self.key_value} key-value heads neither divide among nor repeat on {tp} ranks"
        return None


def is_replicated(layer: str) -> bool:
    return _REPLICATED.search(layer) is not None or names.reason_to_keep(layer) == names.ROUTER


def shard_shape(matrix: Matrix, tp: int, heads: Heads | None) -> tuple[int, int]:
    """N and K on each rank, rounded up where `objection` has one."""
    n, k = matrix.n, matrix.k
    if is_replicated(matrix.name):
        return n, k
    if _SPLIT_BY_INPUT.search(matrix.name):
        return n, -(-k // tp)
    if heads and _KEY_OR_VALUE.search(matrix.name):
        return -(-n // min(tp, heads.key_value)), k
    if heads and _QKV.search(matrix.name):
        key_value = n * 2 * heads.key_value // (heads.query + 2 * heads.key_value)
        return -(-(n - key_value) // tp) + key_value // min(tp, heads.key_value), k
    return -(-n // tp), k


def objection(matrix: Matrix, tp: int, heads: Heads | None) -> str | None:
    """Why `matrix` cannot be divided among `tp` ranks. Attention's heads are judged apart."""
    name = matrix.name
    if is_replicated(name) or (heads and (_KEY_OR_VALUE.search(name) or _QKV.search(name))):
        return None
    if not _SPLIT_BY_INPUT.search(name):
        return f"N={matrix.n} does not divide among {tp} ranks" if matrix.n % tp else None
    if matrix.k % tp:
        return f"K={matrix.k} does not divide among {tp} ranks"
    transform = matrix.scheme and matrix.scheme.transform
    if transform and matrix.k // tp % transform.size:
        return f"a shard of K={matrix.k // tp} cuts its transform's blocks of {transform.size}"
    return None
