"""Maps the checkpoint that a server is about to load, and refuses what it would misread."""

import json
from dataclasses import replace
from pathlib import Path

from mxfp4_linear.integrations.transformers.architecture import InvalidConfig
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_or_guess
from weight_tools.checkpoint.files import CONFIG, INDEX
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model import guess, ledger
from weight_tools.model.entries import Role
from weight_tools.model.map import ModelMap


def served_map(checkpoint: Checkpoint, generates: bool, must_balance: bool = False) -> ModelMap:
    """The server has a model of its own, so transformers' counts only as far as the two agree.

    With `must_balance`, any disagreement is an error.
    """
    try:
        model = map_or_guess(checkpoint)
    except InvalidConfig as error:
        if must_balance:
            raise
        return guess.guess_map(checkpoint, str(error))
    if must_balance:
        model.ledger.require_balance()
    if not isinstance(model, TransformersMap):
        return model
    missing, left_over = list(model.ledger.missing), list(model.ledger.left_over)
    if missing and left_over:
        why = f"transformers' model has {missing[0]}, and the checkpoint {left_over[0]}"
        return guess.guess_map(checkpoint, why)
    # A server may leave out towers, and one that only pools needs nothing after the blocks.
    needed = [key for key in missing if _role(model, key) != Role.TOWER]
    if needed := [key for key in needed if generates or model.is_in_blocks(key)]:
        raise ledger.lacking(needed)
    if strays := [key for key in left_over if generates or model.is_in_blocks(key)]:
        raise ledger.unexplained(strays)
    return _with_granites_experts(model)


def _with_granites_experts(model: ModelMap) -> ModelMap:
    """Older transformers cannot take Granite's stacks apart, but their names tell enough."""
    weights = model.checkpoint.weights
    stacks = {key: weights[key] for key in model.others if guess.GRANITE_STACK.fullmatch(key)}
    if not stacks:
        return model
    entries, others = guess.guess_entries(model.checkpoint, stacks)
    others |= {key: role for key, role in model.others.items() if key not in stacks}
    return replace(model, entries=model.entries | entries, others=others)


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
