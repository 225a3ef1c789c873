"""How a server would divide a checkpoint's layers among tensor-parallel ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weight_tools.model import servers
from weight_tools.model.entries import Entry, Role, Split
from weight_tools.model.map import ModelMap


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    size: int

    def objection(self, tp: int) -> str | None:
        """Key-value heads are divided among the ranks, or repeated on them."""
        if self.query % tp:
            return f"{self.query} attention heads do not divide among {tp} ranks"
        if self.key_value % tp and tp % self.key_value:
            return f"{self.key_value} key-value heads neither divide among nor repeat on {tp} ranks"
        return None


class Ranks:
    def __init__(self, model: ModelMap) -> None:
        self._model, setting = model, model.checkpoint.setting
        self._width = setting("hidden_size") or setting("n_embd") or setting("d_model")
        query = setting("num_attention_heads") or setting("n_head") or setting("n_heads")
        is_shared = setting("multi_query") and not setting("new_decoder_architecture")
        key_value = setting("num_key_value_heads") or (1 if is_shared else setting("num_kv_heads"))
        counts = query, key_value or query, setting("head_dim") or self._width
        self.heads = None
        if all(isinstance(count, int) and count > 0 for count in counts):
            self.heads = Heads(query, counts[1], setting("head_dim") or self._width // query)

    def split(self, layer: str, parts: Sequence[Entry]) -> Split:
        first = parts[0]
        if first.role in (Role.EMBEDDING, Role.HEAD):
            is_by_token = first.matrix.n >= (self._model.checkpoint.setting("vocab_size") or 0)
            return "output" if is_by_token else "none"
        if first.role in (Role.ROUTER, Role.OUTSIDE) or servers.is_replicated(layer):
            return "none"
        if len(parts) > 1:
            return "output"
        return first.split or ("input" if first.matrix.n == self._width else "output")

    def shape(self, layer: str, parts: Sequence[Entry], tp: int) -> tuple[int, int]:
        """N and K on each rank, rounded up where `objections` has one."""
        n, k = sum(part.matrix.n for part in parts), parts[0].matrix.k
        split = self.split(layer, parts)
        if split != "output":
            return n, k if split == "none" else -(-k // tp)
        repeated, heads = self._keys_and_values(layer, parts)
        return -(-(n - repeated) // tp) + -(-repeated // min(tp, heads)), k

    def objections(self, tp: int) -> Iterator[tuple[str, str]]:
        """The layers that cannot be divided among `tp` ranks, and why."""
        if self.heads and (reason := self.heads.objection(tp)):
            yield "attention", reason
        for layer, parts in self._model.layers.items():
            if parts[0].role != Role.BLOCK or self._keys_and_values(layer, parts)[0]:
                continue
            # We could deal experts out unevenly, but vLLM refuses before it asks us.
            for part in parts[:3]:
                split = part.split if part.expert else self.split(layer, parts)
                side, size = ("K", part.matrix.k) if split == "input" else ("N", part.matrix.n)
                if split != "none" and size % tp:
                    yield part.name, f"{side}={size} does not divide among {tp} ranks"

    def _keys_and_values(self, layer: str, parts: Sequence[Entry]) -> tuple[int, int]:
        """The rows of a layer that belong to key-value heads, and the number of those heads."""
        heads, rows = self.heads, {part.name.rpartition(".")[2]: part.matrix.n for part in parts}
        if heads and layer.endswith("qkv_proj") and "q_proj" in rows and "k_proj" in rows:
            count = max(1, heads.query * rows["k_proj"] // rows["q_proj"])
            count = heads.key_value if rows["k_proj"] == heads.key_value * heads.size else count
            return rows["k_proj"] + rows.get("v_proj", 0), count
        is_whole = heads and [*rows.values()] == [(heads.query + 2 * heads.key_value) * heads.size]
        if heads and is_whole and servers.may_hold_qkv(layer):
            return 2 * heads.key_value * heads.size, heads.key_value
        # Mamba-2's groups are repeated in the same way.
        setting = self._model.checkpoint.setting
        groups = setting("mamba_n_groups") or setting("n_groups")
        state = setting("mamba_d_state") or setting("ssm_state_size") or setting("state_size")
        if layer.endswith(".in_proj") and isinstance(groups, int) and isinstance(state, int):
            return 2 * groups * state, max(groups, 1)
        return 0, 1
