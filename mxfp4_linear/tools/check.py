"""A preflight for serving a checkpoint, from its config and headers alone. It needs no GPU."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from mxfp4_linear import planning
from mxfp4_linear.integrations.transformers.architecture import UnknownArchitecture
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.planning.devices import Family, architecture_of, family_named, resolve_activations
from mxfp4_linear.tools import sharding
from weight_tools.checkpoint import names
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.selection import select
from weight_tools.codec import BLOCK, MXFP4Tensor, block_count

DECODE_TOKENS, PREFILL_TOKENS = 1, 2048
_EXPERTS_PATH = "vllm_moe"
_MEMORY_GIB = {"mi355x": 288, "mi350x": 288, "mi325x": 256, "mi300x": 192, "h200": 141, "h100": 80}
_LARGEST_TP = 64


@dataclass(frozen=True)
class Layer:
    """A layer as vLLM builds it on one rank, or `count` experts' projections of one shape."""

    name: str
    n: int
    k: int
    decode: str
    prefill: str
    activations: str
    count: int
    bytes: int
    padding: float  # the share of `bytes` that the device's layout adds


@dataclass
class Preflight:
    ok: bool
    device: str
    tp: int
    weight_bytes_per_gpu: int = 0
    layers: list[Layer] = field(default_factory=list)
    unquantized: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check(
    model: Location,
    device: str,
    tp: int = 1,
    *,
    activations: str = "auto",
    ignore: Iterable[str] = (),
) -> Preflight:
    """What `vllm serve MODEL --quantization mxfp4_linear` would do on `tp` of `device`."""
    family = family_named(device)
    resolve_activations(activations, family)
    if tp < 1:
        raise ValueError(f"the tensor-parallel size must be at least 1, not {tp}")
    result = Preflight(False, family.name, tp)
    try:
        checkpoint = Checkpoint.open(model, weights=False)
    except (ValueError, OSError) as error:
        result.problems.append(str(error))
        return result
    # The vLLM method quantizes the layers that gpt-oss leaves in bf16.
    selection = select(checkpoint, ignore, complete=checkpoint.scheme.method == "gpt-oss")
    result.unquantized, result.notes = selection.kept, selection.notes
    heads = sharding.Heads.of(checkpoint)
    for name, parts in _fuse(selection.chosen.values()).items():
        try:
            result.layers.append(_layer(name, parts, tp, heads, family, activations))
        except ValueError as error:
            result.problems.append(f"{name}: {error}")
    result.problems += [
        f"{name}: vLLM runs its parts as one layer; quantize or ignore all of them alike"
        for name in selection.split_fusions()
    ]
    result.problems += _sharding_problems(checkpoint, tp, heads)
    _compare_with_config(checkpoint, result)
    result.weight_bytes_per_gpu = sum(layer.bytes for layer in result.layers)
    for name, tensor in checkpoint.remainder(selection.chosen).items():
        is_divided = len(tensor.shape) > 1 and not sharding.is_replicated(
            name.removesuffix(".weight")
        )
        result.weight_bytes_per_gpu += tensor.nbytes // (tp if is_divided else 1)
    memory = _MEMORY_GIB.get(architecture_of(device), 0) << 30
    if 0 < memory < result.weight_bytes_per_gpu:
        result.problems.append(
            f"the weights take {result.weight_bytes_per_gpu / 2**30:.0f} GiB on each GPU, and "
            f"{device} has {memory >> 30}: raise --tp, or add pipeline parallelism"
        )
    result.ok = not result.problems
    return result


def _fuse(matrices: Iterable[Matrix]) -> dict[str, list[Matrix]]:
    fused: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        name = names.fused_name(matrix.name)
        if expert := names.EXPERT.match(name):
            name = f"{expert['experts']}.*.{expert['part']}"
        fused.setdefault(name, []).append(matrix)
    return {parts[0].name if len(parts) == 1 else name: parts for name, parts in fused.items()}


def _layer(
    name: str, parts: list[Matrix], tp: int, heads: sharding.Heads | None,
    family: Family, activations: str,
) -> Layer:  # fmt: skip
    schemes = {part.scheme if part.is_mxfp4 else None for part in parts}
    if len(schemes) > 1:
        raise ValueError("its parts were quantized differently: convert the source model again")
    [scheme] = schemes
    if scheme and activations == "auto":
        activations = scheme.activations
    activations = resolve_activations(activations, family)
    transform = scheme and scheme.transform
    experts = {found["index"] for part in parts if (found := names.EXPERT.match(part.name))}
    shapes = [sharding.shard_shape(part, tp, heads) for part in parts]
    n, k = sum(n for n, _ in shapes) // (len(experts) or 1), shapes[0][1]
    exact = n * k * (1 / 2 + 1 / BLOCK)
    if experts:
        if transform:
            raise ValueError(
                "vLLM cannot transform experts' inputs: convert the source model again"
            )
        size = round(exact) * len(experts)
        return Layer(name, n, k, _EXPERTS_PATH, _EXPERTS_PATH, activations, len(experts), size, 0.0)
    # A shard that begins or ends inside a block takes that block whole.
    starts = range(0, parts[0].k, k)
    width = (
        max(block_count(start % BLOCK + k) for start in starts) * BLOCK if len(starts) > 1 else k
    )
    block = transform.size if transform else 0
    decode, prefill = (
        planning.plan(m, n, width, family.name, activations, transform_block=block).path
        for m in (DECODE_TOKENS, PREFILL_TOKENS)
    )
    packed = _packed_bytes(family, n, width)
    matrices = parts[0].transform_tensor.nbytes // len(starts) if parts[0].transform_tensor else 0
    return Layer(
        name, n, k, decode, prefill, activations, 1, packed + matrices, round(1 - exact / packed, 4)
    )


@functools.cache
def _packed_bytes(family: Family, n: int, k: int) -> int:
    scales = torch.empty(n, block_count(k), dtype=torch.uint8, device="meta")
    q = MXFP4Tensor(scales.repeat(1, BLOCK // 2), scales, torch.Size((n, k)))
    return sum(part.nbytes for part in family.layout.shuffle(q))


def _sharding_problems(checkpoint: Checkpoint, tp: int, heads: sharding.Heads | None) -> list[str]:
    linears = [
        matrix
        for name, matrix in checkpoint.matrices.items()
        if names.is_linear(name) and not names.reason_to_keep(name)
    ]

    def objections(size: int) -> Iterator[tuple[str, str]]:
        if heads and (reason := heads.objection(size)):
            yield "attention", reason
        for matrix in linears:
            if reason := sharding.objection(matrix, size, heads):
                yield matrix.name, reason

    by_reason: dict[str, list[str]] = {}
    for name, reason in objections(tp):
        by_reason.setdefault(reason, []).append(name)
    if not by_reason:
        return []
    sizes = [str(size) for size in range(1, _LARGEST_TP + 1) if not any(objections(size))]
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}; "
        f"tensor-parallel sizes that work: {', '.join(sizes)}"
        for reason, (first, *others) in by_reason.items()
    ]


def _compare_with_config(checkpoint: Checkpoint, result: Preflight) -> None:
    try:
        Skeleton(checkpoint, checkpoint.dtype).require_layers()
    except UnknownArchitecture as error:
        result.notes.append(f"the shapes were not compared with config.json: {error}")
    except ValueError as error:
        result.problems.append(str(error))
