"""How much work to expect, if every token picks its experts at random."""

import functools
import math

from mxfp4_linear.planning.experts_problem import Projection


def pairs_here(projection: Projection) -> float:
    """Those whose expert is on this device."""
    _, experts, named = projection.routing
    return projection.pairs * min(experts / named, 1)


def experts_reached(projection: Projection) -> float:
    return sum(experts for count, experts in _counts(projection) if count)


def tiles_by_height(projection: Projection, heights: tuple[int, ...]) -> dict[int, float]:
    """How many tiles take each of the falling `heights`. An expert's last takes the least."""
    tiles = dict.fromkeys(heights, 0.0)
    for count, experts in _counts(projection):
        whole, rest = divmod(count, heights[0])
        tiles[heights[0]] += whole * experts
        if rest:
            tiles[min(height for height in heights if height >= rest)] += experts
    return tiles


def spread_of_tiles(projection: Projection, height: int) -> float:
    """The standard deviation of their number, as if the experts' counts were independent."""
    counts = [(-(-count // height), experts) for count, experts in _counts(projection)]
    mean = sum(tiles * experts for tiles, experts in counts) / sum(experts for _, experts in counts)
    return math.sqrt(sum((tiles - mean) ** 2 * experts for tiles, experts in counts))


def _counts(projection: Projection) -> list[tuple[int, float]]:
    top_k, experts, named = projection.routing
    return _binomial(projection.tokens, min(top_k / named, 1), experts)


@functools.lru_cache(maxsize=256)
def _binomial(tokens: int, chance: float, experts: int) -> list[tuple[int, float]]:
    """Each likely number of tokens, with how many experts get just so many."""
    if chance == 1:
        return [(tokens, experts)]
    mean, reach = tokens * chance, 2 + 4 * math.sqrt(tokens * chance)

    def probability(count: int) -> float:
        ways = math.lgamma(tokens + 1) - math.lgamma(count + 1) - math.lgamma(tokens - count + 1)
        return math.exp(ways + count * math.log(chance) + (tokens - count) * math.log1p(-chance))

    likely = range(max(int(mean - reach), 0), min(int(mean + reach), tokens) + 1)
    return [(count, experts * probability(count)) for count in likely]
