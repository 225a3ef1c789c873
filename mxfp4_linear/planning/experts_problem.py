"""What a planner of routed experts is asked, and what it answers.

A pair is one slot of one token, and so one row of an expert's input.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from mxfp4_linear.planning.problem import Evidence, Plan, Problem, ceil_div, power_of_two
from mxfp4_linear.reference.nonlinearity import IDENTITY, Nonlinearity
from weight_tools.codec import require_weight_shape

# On a GPU: each pair multiplied on its own, or the pairs sorted by expert first.
PAIRS, GROUPED = "triton_pairs", "triton_grouped"

FEW_PAIRS = 512  # so many are sorted by one launch, and more by two

MAX_EXPERTS = 4096  # the sort holds a count for each in one program
MAX_TOP_K = 64
MAX_TOKEN_VALUES = 2**25  # of all one token's pairs, so that a launch takes eight tokens or more
_MOST_UNSORTED_TOKENS = 64


class Routing(NamedTuple):
    top_k: int
    experts: int  # on this device
    named: int  # that ids can name; more than `experts` behind an expert map


@dataclass(frozen=True)
class Projection:
    """One of the experts' two GEMMs."""

    dense: Problem  # all the rows of its input, times one expert's packed matrix
    features: int  # of its result
    nonlinearity: Nonlinearity
    routing: Routing
    pairs: int

    @property
    def is_first(self) -> bool:
        return self.nonlinearity != IDENTITY

    @property
    def tokens(self) -> int:
        return self.pairs // self.routing.top_k

    @property
    def pairs_per_row(self) -> int:
        """Of its input."""
        return self.routing.top_k if self.is_first else 1

    @property
    def suits_pairs(self) -> bool:
        """That path sums in an order of its own, and reads an expert again for every pair."""
        return not self.dense.batch_invariant and self.tokens <= _MOST_UNSORTED_TOKENS

    def of_one(self, path: str) -> Problem:
        """Its GEMM for one expert's rows, of which there are so many on average."""
        rows = 1 if path == PAIRS else ceil_div(self.pairs, self.routing.named)
        return replace(self.dense, m=rows)

    def names(self, path: str, tile: Plan) -> tuple[str, str, str]:
        """Of its kernel, as in "triton_pairs:up:4x32x512w4s2"; of all on that loop; of the path."""
        kernel = f"{path}:{'up' if self.is_first else 'down'}:{tile.name.partition(':')[2]}"
        return kernel, path if tile.path == path else f"{path}:{tile.path}", path

    def withholds(self, path: str, tile: Plan) -> bool:
        unavailable = self.dense.unavailable
        return bool(unavailable) and not unavailable.isdisjoint(self.names(path, tile))

    def most_tiles(self, block_m: int) -> int:
        """Of `block_m` sorted pairs, under any routing: each expert can end in a short one."""
        experts = min(self.routing.experts, self.pairs)
        return experts + ceil_div(self.pairs - experts, block_m)


@dataclass(frozen=True)
class ExpertsProblem:
    """`m` tokens through experts of [intermediate, hidden] and back. Sizes are before padding."""

    m: int
    routing: Routing
    hidden: int
    intermediate: int
    activations: str = "bf16"
    dtype: str = "bfloat16"
    nonlinearity: Nonlinearity = field(default_factory=lambda: Nonlinearity.named("silu"))
    transform_blocks: tuple[int, int] = (0, 0)  # of the two inputs; 0 without a transform
    weights_on_input: bool = False
    batch_invariant: bool = False
    unavailable: frozenset[str] = frozenset()
    compute_units: int = 0

    def __post_init__(self) -> None:
        top_k, experts, _ = self.routing
        require_experts_shape(experts, self.hidden, self.intermediate, self.nonlinearity)
        most = min(MAX_TOP_K, MAX_TOKEN_VALUES // max(self.hidden, self.intermediate))
        if not 1 <= top_k <= most:
            raise ValueError(f"a token can go to 1 to {most} of these experts, not {top_k}")
        if self.weights_on_input and top_k != 1:
            raise ValueError(f"router weights on the input need one expert a token, not {top_k}")
        _ = self.up  # checks M and the dtype

    @property
    def pairs(self) -> int:
        return self.m * self.routing.top_k

    @property
    def up(self) -> Projection:
        rows = self.nonlinearity.packed_rows(self.intermediate)
        dense = self._dense(self.m, rows, self.hidden, self.transform_blocks[0])
        return Projection(dense, self.intermediate, self.nonlinearity, self.routing, self.pairs)

    @property
    def down(self) -> Projection:
        dense = self._dense(self.pairs, self.hidden, self.intermediate, self.transform_blocks[1])
        return Projection(dense, self.hidden, IDENTITY, self.routing, self.pairs)

    def _dense(self, m: int, n: int, k: int, transform_block: int) -> Problem:
        options = transform_block, self.batch_invariant, self.unavailable, self.compute_units
        return Problem(m, n, k, self.activations, self.dtype, None, *options)


@dataclass(frozen=True)
class ExpertsPlan:
    """A path, and the tile of each projection. A sort serves both, so they share `block_m`."""

    path: str
    up: Plan
    down: Plan
    source: Literal["table", "model"] = field(default="model", compare=False)
    evidence: Evidence = field(default="modelled", compare=False)


class ExpertsPlanner(Protocol):
    """One device family's knowledge. None of it needs the device."""

    @property
    def paths(self) -> dict[str, float]:
        """Each path, with the microseconds that it spends outside its two GEMMs."""

    def tiles(self, projection: Projection, path: str, /) -> Iterable[Plan]:
        """All the tiles that solve `projection` correctly on `path`."""

    def cost(self, projection: Projection, path: str, tile: Plan, /) -> float:
        """Modelled microseconds."""


def slots_in_tile(projection: Projection, tile: Plan) -> int:
    """How many of a token's slots share a tile of `kernels.experts.token_kernel`."""
    return min(power_of_two(projection.routing.top_k), tile.block_n // 32)


def require_experts_shape(
    experts: int, hidden: int, intermediate: int, nonlinearity: Nonlinearity
) -> None:
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"a layer can have 1 to {MAX_EXPERTS:,} experts, not {experts}")
    require_weight_shape(hidden, intermediate)
    require_weight_shape(nonlinearity.packed_rows(intermediate), hidden)
