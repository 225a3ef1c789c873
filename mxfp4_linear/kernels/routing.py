"""Which expert takes which row. A pair is one slot of one token: number token * top_k + slot.

For many tokens a stable counting sort makes a table of tiles, each with up to BM pairs of one
expert. It is int32: the number of tiles, and then for each tile its expert, its number of pairs,
and those pairs. It is the same on every run.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel

HEADER = tl.constexpr(4)  # words before the first tile, and before a tile's pairs


@triton.jit
def experts_of(
    ids_ptr, map_ptr, pairs, exist, ROUTING: tl.constexpr, PAST_L1: tl.constexpr = False
):
    """The int32 expert of each pair, or -1 if the pair does not exist or its expert is not here."""
    CACHE: tl.constexpr = ".cg" if PAST_L1 else ""
    ids = tl.load(ids_ptr + pairs, exist, -1, cache_modifier=CACHE)
    if map_ptr is not None:
        ids = tl.load(map_ptr + ids, (ids >= 0) & (ids < ROUTING.named), -1, cache_modifier=CACHE)
    return tl.where((ids >= 0) & (ids < ROUTING.experts), ids, -1).to(tl.int32)


@triton.jit
def tile_record(table_ptr, tile, BM: tl.constexpr):
    """Where a tile's part of the table starts."""
    return table_ptr + HEADER + tile * (HEADER + BM)


@triton.jit
def pairs_of(record, places, count):
    """The pairs at `places` of a tile that has `count`, and -1 past those."""
    # Not masked, so that this load need not wait for that of `count`.
    return tl.where(places < count, tl.load(record + HEADER + places), -1)


@triton.jit(do_not_specialize=["PAIRS"])
def count_kernel(
    ids_ptr,
    map_ptr,
    counts_ptr,
    PAIRS,
    ROUTING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """counts [experts] = how many pairs each has. A program owns one expert."""
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, PAIRS, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        experts = experts_of(ids_ptr, map_ptr, pairs, pairs < PAIRS, ROUTING)
        found += (experts == tl.program_id(0)).to(tl.int32)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(found))


@triton.jit
def _count_all(experts, COUNTS: tl.constexpr):
    """[COUNTS / 16, 16]: how often each expert is named.

    That is the product of two one-hot matrices, of the experts' high bits and of their low bits,
    which the matrix cores make sooner than tl.histogram's atomics do. Warps share the pairs.
    """
    by_warp = experts.reshape(8, experts.shape[0] // 8)
    high = by_warp[:, None, :] >> 4 == tl.arange(0, COUNTS // 16)[None, :, None]
    low = by_warp[:, :, None] & 15 == tl.arange(0, 16)[None, None, :]
    ones = tl.full((), 1, tl.bfloat16)
    zeros = tl.full((), 0, tl.bfloat16)
    return tl.sum(tl.dot(tl.where(high, ones, zeros), tl.where(low, ones, zeros)), 0).to(tl.int32)


@triton.jit(do_not_specialize=["PAIRS"])
def place_kernel(
    ids_ptr,
    map_ptr,
    counts_ptr,
    table_ptr,
    PAIRS,
    ROUTING: tl.constexpr,
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNTS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Fills the table. A program owns one expert's tiles. COUNTS is a power of two for all.

    Without `counts_ptr` there are at most BLOCK pairs, and every program counts them all itself.
    """
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    expert = tl.program_id(0)
    others = tl.arange(0, COUNTS // 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    if counts_ptr is None:
        experts = experts_of(
            ids_ptr, map_ptr, tl.arange(0, BLOCK), tl.arange(0, BLOCK) < PAIRS, ROUTING
        )
        count = tl.sum((experts == expert).to(tl.int32))
        if count == 0 and expert < ROUTING.experts - 1:
            return
        counts = _count_all(experts, COUNTS)
    else:
        count = tl.load(counts_ptr + expert)
        counts = tl.load(counts_ptr + others, others < expert, 0)
    first_tile = tl.sum(tl.where(others < expert, tl.cdiv(counts, BM), 0))
    if expert == ROUTING.experts - 1:
        tl.store(table_ptr, first_tile + tl.cdiv(count, BM))
    placed = 0
    for first in range(0, PAIRS, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_own = experts_of(ids_ptr, map_ptr, pairs, pairs < PAIRS, ROUTING) == expert
        ranks = placed + tl.cumsum(is_own.to(tl.int32)) - 1
        records, places = tile_record(table_ptr, first_tile + ranks // BM, BM), ranks % BM
        tl.store(records + HEADER + places, pairs, is_own)
        tl.store(records, expert, is_own & (places == 0))
        tl.store(records + 1, tl.minimum(count - ranks, BM), is_own & (places == 0))
        placed += tl.sum(is_own.to(tl.int32))


@triton.jit
def mix_kernel(
    ids_ptr,
    map_ptr,
    weights_ptr,
    rows_ptr,
    y_ptr,
    WIDTH: tl.constexpr,
    ROUTING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """y [tokens, WIDTH] = the sum over slots of weight * rows [pairs, WIDTH].

    A program owns BLOCK columns of one token.
    """
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = tl.program_id(0) // BLOCKS
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    TOP_K: tl.constexpr = ROUTING.top_k
    SLOTS: tl.constexpr = min(triton.next_power_of_2(TOP_K), 8)  # whose loads fly together
    for first in tl.static_range(0, TOP_K, SLOTS):
        slots = first + tl.arange(0, SLOTS)[:, None]
        pairs = token * TOP_K + slots
        is_here = experts_of(ids_ptr, map_ptr, pairs, slots < TOP_K, ROUTING) >= 0
        # Rows that were never written are read too, so that this load need not wait for the ids.
        rows = tl.load(rows_ptr + pairs * WIDTH + columns, (slots < TOP_K) & (columns < WIDTH), 0.0)
        rows = rows.to(tl.float32)
        if weights_ptr is not None:
            rows *= tl.load(weights_ptr + pairs, slots < TOP_K, 0.0).to(tl.float32)
        total += tl.sum(tl.where(is_here, rows, 0.0), 0)
    tl.store(y_ptr + token * WIDTH + columns, total, columns < WIDTH)
