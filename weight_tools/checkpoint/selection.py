"""Which of a checkpoint's matrices go into MXFP4, and why the others do not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from weight_tools.checkpoint import names
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.codec import BLOCK


@dataclass
class Selection:
    chosen: dict[str, Matrix]
    kept: dict[str, str]  # the reason for each layer, or tensor, that stays unquantized
    notes: list[str]

    def keep(self, name: str, reason: str) -> None:
        del self.chosen[name]
        self.kept[name] = reason

    def split_fusions(self) -> list[str]:
        """vLLM's fused layers, and sets of experts, that are only partly chosen."""
        chosen = {_group(name) for name in self.chosen}
        return sorted(chosen.intersection(map(_group, self.kept)))


def select(
    checkpoint: Checkpoint, ignore: Iterable[str] = (), padding: bool = True, complete: bool = False
) -> Selection:
    """Without `padding`, a matrix whose K is not whole blocks is kept too.

    What an MXFP4 source has left unquantized is kept, unless we are to `complete` its work.
    """
    as_source = checkpoint.scheme.has_mxfp4 and not complete
    patterns = names.IgnoreList(ignore)
    selection = Selection({}, {}, [])
    for name, matrix in checkpoint.matrices.items():
        pattern = patterns.match(name)
        reason = f"ignored by {pattern!r}" if pattern else _reason(matrix, padding, as_source)
        if reason:
            selection.kept[name] = reason
        else:
            selection.chosen[name] = matrix
    known = {matrix.stored.name for matrix in checkpoint.matrices.values()}
    for name, tensor in checkpoint.remainder(selection.chosen).items():
        layer = name.removesuffix(".weight")
        is_vector = math.prod(tensor.shape) == max(tensor.shape, default=1)
        if not (is_vector or name in known or layer in selection.kept or name.endswith("bias")):
            patterns.match(layer)
            unknown = f"a tensor {list(tensor.shape)} of no known kind of linear layer"
            selection.kept[layer] = names.reason_to_keep(layer) or unknown
    selection.notes += patterns.complaints()
    return selection


def _reason(matrix: Matrix, padding: bool, as_source: bool) -> str | None:
    role = names.reason_to_keep(matrix.name)
    if matrix.is_mxfp4 and role != names.EMBEDDING:
        return None
    if role:
        return role
    if as_source:
        return "not MXFP4 in the source"
    if not names.is_linear(matrix.name):
        return "not known to be a linear layer"
    if matrix.k % BLOCK and not padding:
        return f"K={matrix.k} is no multiple of {BLOCK}"
    return None


def _group(name: str) -> str:
    expert = names.EXPERT.match(name)
    return expert["experts"] if expert else names.fused_name(name)
