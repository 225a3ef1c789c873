"""The modelled time of an experts' GEMM on an H100, under routing at random.

`benchmarks/fit_hopper_experts.py` fits the constants, to times of whole calls.
"""

import math
from typing import NamedTuple

from mxfp4_linear.planning.experts import hopper_tiles, load
from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.hopper.model import soft_max
from mxfp4_linear.planning.problem import Plan, ceil_div
from mxfp4_linear.planning.staging import bf16_terms


class Work(NamedTuple):
    """What a GEMM does. A piece is one tile of pairs by one tile of N; sizes are in millions."""

    pieces: float  # on the busiest multiprocessor
    rounds: float  # of the pieces that are resident there at once
    warps: int
    steps: int  # of one piece, as are the next three
    weights: float
    x_values: float
    outputs: float
    heights: tuple[tuple[int, float], ...]  # each with its share of the pieces
    weight_bytes: float  # of the experts that are reached
    reread_bytes: float
    result_bytes: float


class Rates(NamedTuple):
    """One kernel's constants, in microseconds: for each million of a thing, or for each time."""

    launch: float
    decode: float  # weights
    multiply: float  # multiply-adds
    least_height: float  # a shorter tile multiplies no faster
    x_values: float
    outputs: float
    warp_step: float
    warp_piece: float
    step_latency: float
    piece_latency: float
    alone: float  # how much slower a warpgroup works when no other fills its waits
    weight_bytes: float
    reread_bytes: float
    result_bytes: float
    tail: float  # the share of one piece's time for which memory is not kept busy
    piece_sharpness: float  # how nearly latency or throughput alone sets a multiprocessor's time
    sharpness: float  # the same for memory against the multiprocessors


RATES = {
    "pair": Rates(
        launch=1.97,
        decode=2,
        multiply=0.226,
        least_height=12.1,
        x_values=3.14,
        outputs=45.1,
        warp_step=0.006,
        warp_piece=0.0305,
        step_latency=0.0572,
        piece_latency=0.0558,
        alone=7.32,
        weight_bytes=0.299,
        reread_bytes=0.00466,
        result_bytes=0.328,
        tail=0.0922,
        piece_sharpness=80.6,
        sharpness=2.69,
    ),
    "token": Rates(
        launch=1.97,
        decode=0.796,
        multiply=0.0934,
        least_height=4.99,
        x_values=0.98,
        outputs=18.8,
        warp_step=0.0015,
        warp_piece=0.0351,
        step_latency=0.254,
        piece_latency=0.0417,
        alone=10.1,
        weight_bytes=0.299,
        reread_bytes=0.0967,
        result_bytes=0.309,
        tail=0.216,
        piece_sharpness=1.78,
        sharpness=1.16,
    ),
    "grouped": Rates(
        launch=4.84,
        decode=11.6,
        multiply=0.191,
        least_height=15.9,
        x_values=6.4,
        outputs=177,
        warp_step=0.00115,
        warp_piece=0.00217,
        step_latency=0.214,
        piece_latency=0.457,
        alone=1.02,
        weight_bytes=0.332,
        reread_bytes=0.0125,
        result_bytes=1.07,
        tail=0.132,
        piece_sharpness=4.91,
        sharpness=5.45,
    ),
    "grouped_fp8": Rates(
        launch=8.77,
        decode=10.7,
        multiply=0.179,
        least_height=15.9,
        x_values=3.43,
        outputs=262,
        warp_step=0.00114,
        warp_piece=0.00218,
        step_latency=0.177,
        piece_latency=0.469,
        alone=0.929,
        weight_bytes=0.447,
        reread_bytes=0.0123,
        result_bytes=1.62,
        tail=0.155,
        piece_sharpness=5.55,
        sharpness=10.2,
    ),
}


def kernel_of(projection: Projection, tile: Plan) -> str:
    if tile.path != tiles.DECODE:
        return "grouped_fp8" if tile.path == tiles.FP8 else "grouped"
    return "pair" if projection.is_first else "token"


def work_of(projection: Projection, tile: Plan) -> Work:
    dense, slots, terms = projection.dense, 1, bf16_terms(projection.dense)
    if tile.path != tiles.DECODE:
        by_height = load.tiles_by_height(projection, hopper_tiles.heights(tile))
        row_tiles = matrices = sum(by_height.values())
        heights = tuple((height * terms, count / row_tiles) for height, count in by_height.items())
        spread = load.spread_of_tiles(projection, tile.block_m)
    else:
        slots, matrices = hopper_tiles.slots(projection), load.pairs_here(projection)
        row_tiles = matrices if projection.is_first else projection.tokens
        heights, spread = ((terms, 1.0),), 0.0
    steps = ceil_div(dense.k, tiles.step_width(tile) // slots)
    columns, height = steps * tiles.step_width(tile), sum(h * share for h, share in heights)
    tiles_n, room = ceil_div(dense.n, tile.block_n), hopper_tiles.resident(projection, tile)
    likely = [max(row_tiles + spread * each, 1) * tiles_n for each in (-1.3, -0.5, 0, 0.5, 1.3)]
    busiest = [math.ceil(pieces / tiles.MULTIPROCESSORS - 1e-3) for pieces in likely]
    matrix_bytes = dense.n * dense.k * tiles.BYTES_PER_WEIGHT / 1e6
    reached = load.experts_reached(projection)
    return Work(
        pieces=sum(busiest) / len(busiest),
        rounds=sum(ceil_div(pieces, room) for pieces in busiest) / len(busiest),
        warps=tile.warps,
        steps=steps,
        weights=tile.block_n * columns / 1e6,
        x_values=height * columns / 1e6,
        outputs=height * tile.block_n / 1e6,
        heights=heights,
        weight_bytes=reached * matrix_bytes,
        reread_bytes=max(matrices - reached, 0) * matrix_bytes,
        result_bytes=2 * load.pairs_here(projection) * projection.features / 1e6,
    )


def modelled(work: Work, rates: Rates) -> float:
    height = sum(max(each, rates.least_height) * share for each, share in work.heights)
    arithmetic = (
        work.weights * (rates.decode + rates.multiply * height) + work.outputs * rates.outputs
    )
    throughput = arithmetic + work.x_values * rates.x_values
    throughput += work.warps * (work.steps * rates.warp_step + rates.warp_piece)
    latency = rates.alone * arithmetic * 4 / work.warps
    latency += work.steps * rates.step_latency + rates.piece_latency
    computing = soft_max(rates.piece_sharpness, work.pieces * throughput, work.rounds * latency)
    moving = work.weight_bytes * rates.weight_bytes + work.reread_bytes * rates.reread_bytes
    moving += work.result_bytes * rates.result_bytes
    return rates.launch + soft_max(rates.sharpness, computing, moving) + rates.tail * latency
