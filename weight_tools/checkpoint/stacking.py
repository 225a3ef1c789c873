"""Writes experts as gpt-oss stores them: stacked, with gate and up rows interleaved."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from weight_tools.checkpoint.shards import Job, Result
from weight_tools.checkpoint.tensors import Spec
from weight_tools.codec import BLOCK

_PIECE = re.compile(r"(?P<experts>.*\bexperts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\b")
_SUFFIXES = {"weight": "_blocks", "weight_scale": "_scales", "bias": "_bias"}


def is_piece(name: str) -> bool:
    return _PIECE.match(name) is not None


def stack_experts(jobs: Sequence[Job]) -> list[Job]:
    """`jobs`, with those of single experts' projections merged into one for each stack."""
    others, stacks = [], dict[tuple[str, bool], dict[int, list[Job]]]()
    for job in jobs:
        if piece := _PIECE.match(job.name):
            stack = f"{piece['experts']}.{'down' if piece['part'] == 'down' else 'gate_up'}_proj"
            by_expert = stacks.setdefault((stack, job.name.endswith(".bias")), {})
            by_expert.setdefault(int(piece["index"]), []).append(job)
        else:
            others.append(job)
    return others + [
        _stack(stack, [sorted(by_expert[i], key=lambda job: job.name) for i in sorted(by_expert)])
        for (stack, _), by_expert in stacks.items()
    ]


def _stack(stack: str, experts: list[list[Job]]) -> Job:
    """Each of `experts` is [gate, up] or [down]."""
    outputs = {}
    for key, spec in experts[0][0].outputs.items():
        rows, *row = spec.shape
        if key.endswith(".weight"):
            row = [row[0] * 2 // BLOCK, BLOCK // 2]
        outputs[_stacked_name(stack, key)] = Spec(
            spec.dtype, (len(experts), rows * len(experts[0]), *row)
        )
    return Job(next(iter(outputs)), outputs, partial(_fill, stack, experts, outputs))


def _fill(stack: str, experts: list[list[Job]], outputs: Mapping[str, Spec]) -> Result:
    stacked: dict[str, Tensor] = {
        key: torch.empty(spec.shape, dtype=spec.dtype) for key, spec in outputs.items()
    }
    errors: dict[str, float] = {}
    for index, parts in enumerate(experts):
        for offset, job in enumerate(parts):
            tensors, own_errors = job.run()
            errors |= own_errors
            for key, tensor in tensors.items():
                rows = stacked[_stacked_name(stack, key)][index, offset :: len(parts)]
                rows.copy_(tensor.reshape(rows.shape))
    return stacked, errors


def _stacked_name(stack: str, key: str) -> str:
    return stack + _SUFFIXES[key.rpartition(".")[2]]
