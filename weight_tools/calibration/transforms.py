"""Fits each linear's block transform with no text, from one pass of seeded tokens."""

import random

import torch
from torch import Tensor

from weight_tools.calibration.sites import DecoderLayer, Model, site_inputs
from weight_tools.calibration.wush import wush
from weight_tools.codec import BLOCK
from weight_tools.progress import Progress, silent

# Cached transforms are kept under this. Raise it with any change to what `fit_transforms` returns.
VERSION = 1
# Many short windows: a window's first token is an attention sink, which all the others depend on.
_WINDOWS, _LENGTH = 128, 32


def fit_transforms(
    model: Model, vocabulary: int, bos: int | None = None, progress: Progress = silent
) -> dict[str, Tensor]:
    """Each linear's transform, [K / 32, 32, 32] in bf16 on the CPU.

    Linears that read one input get one tensor. Those that the pass does not call exactly once, or
    whose K is no multiple of 32, get none. `bos` is the token that the model's texts begin with.
    """
    transforms: dict[str, Tensor] = {}

    def fit(layer: DecoderLayer) -> None:
        for site, x in site_inputs(layer).items():
            if x.shape[-1] % BLOCK == 0:
                matrices = wush(layer.weight(site), x.reshape(-1, x.shape[-1])).cpu()
                transforms.update(dict.fromkeys(site.names, matrices))
        progress("Fitting transforms", layer.index + 1, len(model))

    progress("Fitting transforms", 0, len(model))
    model.sweep(_seeded_tokens(vocabulary, bos), fit)
    return transforms


def _seeded_tokens(vocabulary: int, bos: int | None) -> Tensor:
    # Python promises this sequence for every release; torch promises nothing of its generators.
    draw = random.Random(0).random
    ids = [int(draw() * vocabulary) for _ in range(_WINDOWS * _LENGTH)]
    tokens = torch.tensor(ids, device="cpu").view(_WINDOWS, _LENGTH)
    if bos is not None and 0 <= bos < vocabulary:
        tokens[::2, 0] = bos  # prompts come with it and without
    return tokens
