"""Maps the checkpoint that a server is about to load, and refuses what it would misread."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxfp4_linear.integrations.transformers.architecture import InvalidConfig
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_or_guess
from weight_tools.checkpoint import files
from weight_tools.checkpoint.reader import Checkpoint, in_order
from weight_tools.checkpoint.tensors import read_header
from weight_tools.model import guess, ledger
from weight_tools.model.entries import Role
from weight_tools.model.map import ModelMap


def open_served(
    folder: Path,
    paths: Sequence[str],
    settings: dict[str, Any],
    quantization: dict[str, Any] | None,
    is_dummy: bool,
) -> Checkpoint:
    """The checkpoint in the `paths` that a server has chosen. Without headers, it has no tensors.

    `settings` and `quantization` are the server's copies of the config and of that section of it.
    """
    require_plain_json(folder)
    shards = [Path(path) for path in paths if path.endswith(".safetensors")]
    shards.sort(key=lambda shard: in_order(shard.name))
    # Overrides can change the config that a server holds, but not what the tensors were made for.
    path = folder / files.CONFIG
    config = files.read_json(path, files.MAX_CONFIG_BYTES) if path.is_file() else settings
    headers = {str(shard.relative_to(folder)): read_header(shard) for shard in shards}
    index = {key: name for key, name in files.read_index(folder).items() if name in headers}
    found = files.gather(folder, config, headers, index)
    if quantization:
        if not shards and not is_dummy:
            raise ValueError(
                f"the safetensors headers of {folder} cannot be read, and only they tell how "
                "a quantized checkpoint stores each layer: serve it from a local folder"
            )
        found = replace(found, config=config | {"quantization_config": quantization})
    return Checkpoint(found)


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
    for path in (folder / name for name in (files.CONFIG, "generation_config.json", files.INDEX)):
        if path.is_file():
            with path.open("rb") as file:
                if json.detect_encoding(file.read(4)) != "utf-8":
                    raise ValueError(
                        f"servers cannot read {path}: save it as UTF-8 without a byte order mark"
                    )


def _role(model: TransformersMap, key: str) -> Role:
    path = key.rpartition(".")[0]
    return model.roles.of(path) if path in model.roles.modules else Role.BLOCK
