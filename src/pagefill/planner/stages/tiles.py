"""Drafts a whole record for each row tile, and ranks it by its steps.

Records of the decode queue rank FAR lower, and so do unused numbers, which have no steps.
"""

import triton.language as tl

from pagefill.jit.triton_language import inline, kernel
from pagefill.planner.stages.decode_queue import decode_limit
from pagefill.planner.stages.ranges import join_sinks, seen_by_any, tidy, walk
from pagefill.planner.stages.words import EXTENT, FAR, PART, RECORD, REQUEST, ROW_MASK, find_request


@inline
def reduce_extents(
    extents: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The extent of each run of `count` tokens from `first`."""
    sink_stop = tl.zeros([BLOCK, 16], tl.int32)
    start = sink_stop + FAR
    stop = sink_stop
    unmasked_start = sink_stop
    unmasked_stop = start
    for i in range(0, tl.max(count, 0), 16):
        index = i + tl.arange(0, 16)[None, :]
        extent = extents + (first[:, None] + index) * EXTENT.WORDS
        real = index < count[:, None]
        sink_stop = tl.maximum(sink_stop, tl.load(extent + EXTENT.SINK_STOP, real, other=0))
        start = tl.minimum(start, tl.load(extent + EXTENT.START, real, other=FAR))
        stop = tl.maximum(stop, tl.load(extent + EXTENT.STOP, real, other=0))
        unmasked_start = tl.maximum(unmasked_start, tl.load(extent + EXTENT.UNMASKED_START, real, other=0))
        unmasked_stop = tl.minimum(unmasked_stop, tl.load(extent + EXTENT.UNMASKED_STOP, real, other=FAR))
    hull = tl.max(sink_stop, 1), tl.min(start, 1), tl.max(stop, 1)
    return hull[0], hull[1], hull[2], tl.max(unmasked_start, 1), tl.min(unmasked_stop, 1)


@inline
def erase_row_masks(row_masks: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    for i in range(0, tl.max(count, 0) * ROW_MASK.WORDS, 16):
        word = i + tl.arange(0, 16)[None, :]
        tl.store(
            row_masks + first[:, None] * ROW_MASK.WORDS + word, 0, word < count[:, None] * ROW_MASK.WORDS
        )


@kernel
def draft_tiles(
    plan: tl.tensor,
    requests: tl.tensor,
    extents: tl.tensor,
    drafts: tl.tensor,
    ranking: tl.tensor,
    count: tl.int32,
    tiles: tl.int32,
    row_masks_at: tl.int32,
    has_decode_queue: tl.int32,
    heads: tl.int32,
    workers: tl.int32,
    group: tl.int32,
    tile_rows: tl.int32,
    tile_keys: tl.int32,
    causal: tl.int32,
    left: tl.int32,
    right: tl.int32,
    sinks: tl.int32,
    RULED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    b = find_request(requests, count, REQUEST.FIRST_TILE, tile)
    request = requests + b * REQUEST.WORDS
    q_start = tl.load(request + REQUEST.Q_START)
    q_len = tl.load(request + REQUEST.Q_LEN)
    first_row = (tile - tl.load(request + REQUEST.FIRST_TILE)) * tile_rows
    used = first_row < q_len * group
    flagged = tl.load(request + REQUEST.FLAGGED) != 0
    sound = (b < count) & ~flagged
    kv_len = tl.load(request + REQUEST.KV_LEN, sound, other=0)
    base = tl.load(request + REQUEST.BASE, sound, other=0)

    first = first_row // group
    tokens = tl.where(used, tl.minimum(tl.cdiv(first_row + tile_rows, group), q_len) - first, 0)
    if RULED:
        erase_row_masks(plan + row_masks_at, q_start + first, tl.where(flagged, tokens, 0))
        extent = reduce_extents(extents, q_start + first, tl.where(sound, tokens, 0), BLOCK)
        sink_stop, start, stop, unmasked_start, unmasked_stop = extent
        unmasked_stop = tl.minimum(unmasked_stop, kv_len)
    else:
        low = kv_len - q_len + first
        high = low + tokens - 1
        sink_stop, start, stop = seen_by_any(low, high, kv_len, causal, left, right, sinks)
        # With the two ends swapped, this is what they all see.
        shared, unmasked_start, unmasked_stop = seen_by_any(high, low, kv_len, causal, left, right, sinks)
        unmasked_start, unmasked_stop = join_sinks(0, shared, unmasked_start, unmasked_stop)
    start, stop = tidy(start, stop)
    steps, sink_steps, gap = walk(sink_stop, start, stop, tile_keys)
    steps = tl.maximum(steps, 1)
    unmasked_start, unmasked_stop = tidy(tl.cdiv(unmasked_start, tile_keys), unmasked_stop // tile_keys)

    rank = tl.where(used, steps, -FAR)
    if not RULED:  # a rule hides how much work a request is
        limit = decode_limit(
            requests,
            count * has_decode_queue,
            heads,
            workers,
            group,
            tile_rows,
            tile_keys,
            causal,
            left,
            right,
            sinks,
        )
        rank -= tl.where(used & (q_len * group <= tile_rows) & (steps <= limit), FAR, 0)
    tl.store(ranking + tile, rank, tile < tiles)
    draft = drafts + tile * RECORD.WORDS
    tl.store(draft + RECORD.Q_START, q_start, used)
    tl.store(draft + RECORD.Q_LEN, q_len, used)
    tl.store(draft + RECORD.KV_LEN, kv_len, used)
    tl.store(draft + RECORD.FIRST_ROW, first_row, used)
    tl.store(draft + RECORD.FIRST_STEP, 0, used)
    tl.store(draft + RECORD.STEPS, steps, used)
    tl.store(draft + RECORD.SINK_STEPS, sink_steps, used)
    tl.store(draft + RECORD.GAP, gap, used)
    tl.store(draft + RECORD.UNMASKED_START, unmasked_start, used)
    tl.store(draft + RECORD.UNMASKED_STOP, unmasked_stop, used)
    tl.store(draft + RECORD.SEEN_START, start, used)
    tl.store(draft + RECORD.SEEN_STOP, stop, used)
    tl.store(draft + RECORD.SINK_STOP, sink_stop, used)
    tl.store(draft + RECORD.PART, tl.where(flagged, PART.FLAGGED, PART.WHOLE), used)
    tl.store(draft + RECORD.MERGE, 0, used)
    tl.store(draft + RECORD.REQUEST, tl.where(sound, b, 0), used)
    tl.store(draft + RECORD.BASE, base.to(tl.int32), used)
    tl.store(draft + RECORD.BASE + 1, (base >> 32).to(tl.int32), used)
