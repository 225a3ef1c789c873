"""What a tensor's name says about its layer, and the patterns that select layers."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")

# Layers that read one input, by the name under which vLLM fuses them.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "w13": ("w1", "w3"),
}
_FUSED_BY_PART = {part: fused for fused, parts in FUSED.items() for part in parts}

TOWER = re.compile(
    r"(?:^|\.)(vision\w*|visual|vit|image_\w+|audio\w*|speech_encoder|embed_vision|embed_audio"
    r"|multi_?modal\w*|\w*projector|modality_projection|connector|merger|aligner|qformer|resampler"
    r"|sam_model)(?:\.|$)"
)
EXPERT = re.compile(r"(?P<experts>.*\bexperts)\.(?P<index>\d+)\.(?P<part>\w+)$")

EMBEDDING, HEAD, ROUTER = "embedding", "output head", "router"
_KEPT = {
    "vision or audio tower": TOWER,
    HEAD: re.compile(r"(^|\.)(lm_head|embed_out|shared_head|score|classifier)(\.|$)|^output$"),
    EMBEDDING: re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|shared|\w*attention_bias)(\.\d+)?$"),
    ROUTER: re.compile(r"(^|\.)(gate|shared_expert_gate|gate\.wg)$|(^|\.)router(\.|$)"),
    # Whatever a checkpoint says, vLLM builds an indexer's keys and the next two unquantized.
    "sparse-attention indexer": re.compile(r"(^|\.)indexer\."),
    "input of a speculative layer": re.compile(
        r"(^|\.)(eh_proj|mtp_linear_proj|mtp\w*\.\d+\.input_proj)(\.\d+)?$"
    ),
    "residual mixing weights": re.compile(r"(^|[._])res_proj$"),
}
_LINEAR = re.compile(
    r"(^|\.)(\w*proj\w*|\w*linear\w*|dense\w*|\w*fc\w*|lin\d|w\d+|w[qkvoi](_\w+)?|wkv\w*|Wqkv"
    r"|[qkvo]|qkv|\w+_lin|[cq]_attn|query|key|value|query_key_value|receptance)$"
)


def reason_to_keep(name: str) -> str | None:
    """Why the layer `name` is left unquantized by default, if its role says so."""
    return next((role for role, pattern in _KEPT.items() if pattern.search(name)), None)


def is_linear(name: str) -> bool:
    """Whether a matrix stored under this layer name is a linear layer's weight."""
    return _LINEAR.search(name) is not None


def fused_name(name: str) -> str:
    """The layer of vLLM's that holds `name`: itself, unless it is fused with others."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + _FUSED_BY_PART.get(leaf, leaf)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """The expression of a `re:` pattern."""
    try:
        return re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from None


class NameMap(Generic[T]):
    """Values by layer names as configs list them: exact, `re:` expressions, or globs."""

    def __init__(self, entries: Mapping[str, T]) -> None:
        self._exact = entries
        self._patterns = [
            (compile_pattern(key if key.startswith("re:") else fnmatch.translate(key)), value)
            for key, value in entries.items()
            if key.startswith("re:") or not {"*", "?", "["}.isdisjoint(key)
        ]

    def get(self, name: str, default: T) -> T:
        """An exact name wins, and after that the first pattern that matches."""
        if name in self._exact:
            return self._exact[name]
        return next((value for pattern, value in self._patterns if pattern.match(name)), default)


class NameSet:
    def __init__(self, entries: Iterable[str]) -> None:
        self._members = NameMap(dict.fromkeys(entries, True))

    def __contains__(self, name: str) -> bool:
        return self._members.get(name, False)


class IgnoreList:
    """A user's patterns of layers to leave alone. It remembers which ones matched nothing.

    A name or glob matches any run of a layer name's dotted parts, so `q_proj`, `layers.0` and
    `*.mlp.*` all work. `re:` matches from the start. A fused name stands for all its parts.
    """

    def __init__(self, patterns: Iterable[str] | str) -> None:
        given = [patterns] if isinstance(patterns, str) else patterns
        self._patterns = {pattern: self._compile(pattern) for pattern in given}
        # A tied head has no tensor of its own, and it is left alone in any case.
        self._unused = {text for text, rx in self._patterns.items() if not rx.match("lm_head")}

    def match(self, name: str) -> str | None:
        """The first pattern that selects the layer `name`."""
        spellings = name, fused_name(name), f"{name}.weight"
        found = [text for text, rx in self._patterns.items() if any(map(rx.match, spellings))]
        self._unused.difference_update(found)
        return found[0] if found else None

    def complaints(self) -> list[str]:
        return [f"the ignore pattern {text!r} matches no layer" for text in sorted(self._unused)]

    @staticmethod
    def _compile(pattern: str) -> re.Pattern[str]:
        if pattern.startswith("re:"):
            return compile_pattern(pattern)
        globs = pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"
        return re.compile("|".join(map(fnmatch.translate, globs)))
