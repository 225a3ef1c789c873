"""Finds the checkpoint's matrices that a server's layer holds, whatever the server calls it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from weight_tools.model import servers
from weight_tools.model.entries import Entry
from weight_tools.model.map import ModelMap


class Matcher:
    """By the server's own renaming where it declares one, else by the nearest name."""

    def __init__(self, model: ModelMap) -> None:
        blocks = model.checkpoint.setting("num_hidden_layers")
        self._blocks = blocks if isinstance(blocks, int) and blocks > 0 else None
        self._exact: dict[str, Sequence[Entry]] = {}
        self._alike: dict[tuple[str, ...], dict[str, Sequence[Entry]]] = {}
        for layer, parts in model.layers.items():
            if parts[0].expert:
                stacks = [slot.path.rsplit(".", 2)[0] for slot in parts[0].slots]
                self._add([layer, *stacks], parts)
        for entry in model.entries.values():
            if not entry.expert:
                self._add(entry.spellings, [entry])

    def rename(self, renamed: Callable[[list[str]], Iterable[str]]) -> None:
        """Learn the server's names. `renamed` gives them for a checkpoint's keys."""
        for name, parts in list(self._exact.items()):
            self._add([key.removesuffix(".weight") for key in renamed([f"{name}.weight"])], parts)

    def linear(self, layer: str, k: int, fused: Mapping[str, Sequence[str]]) -> list[Entry]:
        """`fused` is the server's table of the layers that it runs as one."""
        parent, dot, leaf = layer.rpartition(".")
        parts = [parent + dot + part for part in (*fused.get(leaf, ()), *servers.parts_of(leaf))]
        for find in self._exact.get, self._nearest:
            for names in [layer], parts:
                found = {e.name: e for name in names for e in find(name) or () if not e.expert}
                if found and all(entry.matrix.k == k for entry in found.values()):
                    return list(found.values())
        return []

    def experts(self, layer: str) -> list[Entry]:
        layer = layer.removesuffix(".routed_experts")
        found = self._exact.get(layer) or self._nearest(layer) or ()
        return [entry for entry in found if entry.expert]

    def _add(self, names: Iterable[str], parts: Sequence[Entry]) -> None:
        for name in names:
            self._exact[name] = parts
            self._alike.setdefault(_signature(name), {})[name] = parts

    def _nearest(self, layer: str) -> Sequence[Entry] | None:
        """Of the layers with the same numbers and last word, the one that shares the most words."""
        words = set(layer.split("."))
        scores: dict[str, tuple[int, int]] = {}
        first, *rest = signature = _signature(layer)
        # A hybrid may number its second kind of mixer on from the last block.
        if signature not in self._alike and self._blocks and first.isdecimal():
            signature = str(int(first) % self._blocks), *rest
        candidates = self._alike.get(signature, {})
        for name in candidates:
            own = set(name.split("."))
            scores[name] = len(words & own), -len(own - words)
        best = {
            candidates[name][0].name: candidates[name]
            for name, score in scores.items()
            if score == max(scores.values())
        }
        return best.popitem()[1] if len(best) == 1 else None


def _signature(name: str) -> tuple[str, ...]:
    return *re.findall(r"(?:^|\.)(\d+)(?=\.)", name), name.rpartition(".")[2]
