"""The record of one matrix: what the model uses it for, and where."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, NamedTuple

from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.reader import Checkpoint, Weight, unpacked_name

MAX_EXPERTS = 4096

# Which side of a layer tensor parallelism divides.
Split = Literal["output", "input", "none"]

# What a tensor of experts holds, by each name that checkpoints give it.
EXPERT_PARTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
    "w1": ("gate_proj",),
    "w3": ("up_proj",),
    "w2": ("down_proj",),
}


class Role(StrEnum):
    """Each but the first is also the reason to leave a layer unquantized."""

    BLOCK = "linear layer or expert in the stack of blocks"
    EMBEDDING = "embedding"
    HEAD = "output head"
    ROUTER = "router"
    TOWER = "vision or audio tower"
    OUTSIDE = "outside the stack of blocks"
    UNKNOWN = "not known to be a linear layer"
    UNUSED = "not used by the model"


class Slot(NamedTuple):
    """A linear module of the model, and the rows of the matrix that are its weight."""

    path: str
    rows: range


class Expert(NamedTuple):
    stack: str  # what the checkpoint calls the module of all the layer's experts
    number: int
    part: str  # gate_proj, up_proj or down_proj


@dataclass(frozen=True)
class Entry:
    matrix: Matrix
    role: Role
    slots: tuple[Slot, ...] = ()  # several where the model ties or divides the matrix
    expert: Expert | None = None
    split: Split | None = None  # None where the model does not say
    stock_can_load: bool = True  # whether plain transformers would load it rightly once packed

    @property
    def name(self) -> str:
        """The checkpoint's, without ".weight"."""
        return self.matrix.name

    @property
    def key(self) -> str:
        """Of the checkpoint's `Weight` that holds the matrix."""
        return unpacked_name(self.matrix.stored.name)

    @property
    def spellings(self) -> list[str]:
        """Every name by which a config or a user may know the layer."""
        names = [self.name, *(slot.path for slot in self.slots)]
        if self.expert:
            names.append(".".join(map(str, self.expert)))
        return list(dict.fromkeys(names))


@dataclass(frozen=True)
class ExpertTensor:
    """A stored tensor of experts: one expert's matrix, or all experts' in a stack."""

    weight: Weight
    stack: str
    parts: Sequence[str]
    path: str | None = None  # of the model's module
    number: int | None = None  # None for a stack
    bias: Weight | None = None  # where it must be cut along with the weight
    transposed: bool = False  # [K, N], unless it is packed
    interleaved: bool = False  # gate's and up's rows alternate

    def entries(self, checkpoint: Checkpoint, role: Role) -> Iterator[Entry]:
        """One for each expert and part."""
        if self.number is not None:
            yield from self._of_expert(checkpoint, role, self.number, self.weight, self.bias)
            return
        count = self.weight.shape[0]
        if count > MAX_EXPERTS:
            raise ValueError(f"{self.stack} has {count} experts, above the limit of {MAX_EXPERTS}")
        if self.bias and self.bias.shape[:1] != (count,):
            raise ValueError(f"{self.bias.key} does not hold one bias for each expert")
        for number in range(count):
            weight, bias = self.weight.select(number), self.bias and self.bias.select(number)
            yield from self._of_expert(checkpoint, role, number, weight, bias)

    def _of_expert(
        self, checkpoint: Checkpoint, role: Role, number: int, weight: Weight, bias: Weight | None
    ) -> Iterator[Entry]:
        stored_name = weight.key.removesuffix(".weight")
        is_cut = self.number is None or len(self.parts) > 1
        for place, part in enumerate(self.parts):
            name, path = f"{self.stack}.{number}.{part}", f"{self.path}.{number}.{part}"
            names = [name, stored_name] if is_cut else [stored_name, name]
            matrix = checkpoint.matrix(weight, names + [path] * bool(self.path), self.transposed)
            if matrix.n % len(self.parts) or (bias and bias.shape != (matrix.n,)):
                raise ValueError(f"{weight.key} and its bias do not divide into {self.parts}")
            if is_cut:
                rows = self._rows(matrix.rows, place)
                matrix = replace(
                    matrix, rows=rows, stack=self.stack, stack_bias=bias.values if bias else None
                )
            slots = (Slot(path, range(matrix.n)),) if self.path else ()
            split: Split = "input" if part == "down_proj" else "output"
            yield Entry(matrix, role, slots, Expert(self.stack, number, part), split)

    def _rows(self, rows: range, place: int) -> range:
        parts = len(self.parts)
        height = len(rows) // parts
        return rows[place::parts] if self.interleaved else rows[place * height :][:height]
