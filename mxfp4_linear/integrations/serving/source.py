"""Maps the checkpoint that a server is about to load, and refuses what it would misread."""

import json
import re
from dataclasses import replace
from pathlib import Path

from mxfp4_linear.integrations.transformers.architecture import InvalidConfig
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_or_guess
from weight_tools.checkpoint.files import CONFIG, INDEX
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model import guess, ledger
from weight_tools.model.entries import EXPERT_PARTS, ExpertTensor, Role
from weight_tools.model.map import ModelMap

_GRANITE_STACK = re.compile(r"(.*\.block_sparse_moe)\.(input|output)_linear\.weight")


def served_map(checkpoint: Checkpoint, generates: bool) -> ModelMap:
    """The server has a model of its own, so transformers' counts only as far as the two agree."""
    try:
        model = map_or_guess(checkpoint)
    except InvalidConfig as error:
        return guess.guess_map(checkpoint, str(error))
    if not isinstance(model, TransformersMap):
        return model
    missing, left_over = list(model.ledger.missing), list(model.ledger.left_over)
    if missing and left_over:
        why = f"transformers' model has {missing[0]}, and the checkpoint {left_over[0]}"
        return with_servers_experts(guess.guess_map(checkpoint, why))
    # A server may leave out towers, and one that only pools needs nothing after the blocks.
    needed = [key for key in missing if _role(model, key) != Role.TOWER]
    if needed := [key for key in needed if generates or model.is_in_blocks(key)]:
        raise ledger.lacking(needed)
    if strays := [key for key in left_over if generates or model.is_in_blocks(key)]:
        raise ledger.unexplained(strays)
    return with_servers_experts(model)


def with_servers_experts(model: ModelMap) -> ModelMap:
    """Older transformers cannot take Granite's stacks apart, but a server has no need of that."""
    entries, others = dict(model.entries), dict(model.others)
    for key in model.others:
        if found := _GRANITE_STACK.fullmatch(key):
            parts = EXPERT_PARTS["gate_up_proj" if found[2] == "input" else "down_proj"]
            stack = ExpertTensor(model.checkpoint.weights[key], f"{found[1]}.experts", parts)
            entries |= {entry.name: entry for entry in stack.entries(model.checkpoint, Role.BLOCK)}
            del others[key]
    return replace(model, entries=entries, others=others)


def require_plain_json(folder: Path) -> None:
    """Servers fail on a byte order mark, or lose the file's stop tokens without a word."""
    for path in (folder / name for name in (CONFIG, "generation_config.json", INDEX)):
        if path.is_file():
            with path.open("rb") as file:
                if json.detect_encoding(file.read(4)) != "utf-8":
                    raise ValueError(
                        f"servers cannot read {path}: save it as UTF-8 without a byte order mark"
                    )


def _role(model: TransformersMap, key: str) -> Role:
    path = key.rpartition(".")[0]
    return model.roles.of(path) if path in model.roles.modules else Role.BLOCK
