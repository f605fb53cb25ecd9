"""Drafts a whole record for each row tile, and sorts the tiles by their steps.

Records of the decode queue rank FAR lower, and so do unused numbers, which have no steps.
"""

import triton.language as tl

from pagefill.jit.triton_language import jit, jit_apart, pointer
from pagefill.kv.spans import FAR
from pagefill.planner.stages.args import (
    EXTENT,
    RECORD,
    REQUEST,
    ROW_MASK,
    RUN,
    WHOLE,
    Args,
    last_at_most,
    run_of,
    wide,
    words_at,
)
from pagefill.planner.stages.decode_queue import demote_decodes
from pagefill.planner.stages.distant import distant_keys
from pagefill.planner.stages.groups import Groups
from pagefill.planner.stages.ranges import join_sinks, seen_by_any, tidy, walk


@jit_apart
def draft_tiles(a: Args, groups: Groups, B: tl.constexpr) -> None:
    count, requests = a.layout.requests, words_at(a, a.layout.requests_at)
    tiles = a.layout.tiles + groups.tiles
    extra = a.layout.tiles - count - 1  # a request's tiles are numbered from its own number to this many more
    for first_tile in range(0, tiles, B.block):
        tile = first_tile + tl.arange(0, B.block)
        lowest = tl.minimum(tl.maximum(tile - extra, 0), count)
        candidates = tl.maximum(tl.minimum(extra, count), groups.count) + 1
        b = last_at_most(
            requests + REQUEST.FIRST_TILE, REQUEST.WORDS, tile, lowest, candidates, count + groups.count
        )
        is_group = b > count
        request = requests + b * REQUEST.WORDS
        q_start, q_len = tl.load(request + REQUEST.Q_START), tl.load(request + REQUEST.Q_LEN)
        kv_len, base = tl.load(request + REQUEST.KV_LEN), tl.load(wide(request + REQUEST.BASE))
        flagged, first_step = tl.load(request + REQUEST.FLAGGED), tl.load(request + REQUEST.FIRST_STEP)
        partial, members = tl.load(request + REQUEST.PARTIAL), tl.load(request + REQUEST.MEMBERS, is_group, 0)
        first_row = (tile - tl.load(request + REQUEST.FIRST_TILE)) * a.tile_rows
        used = (tile < tiles) & (first_row < q_len * a.group)
        first = first_row // a.group
        tokens = tl.where(used, tl.minimum(tl.cdiv(first_row + a.tile_rows, a.group), q_len) - first, 0)

        if B.ruled:  # the checkers have finished
            for share in range(a.checks.shares):
                flagged |= tl.load(
                    words_at(a, a.layout.faults_at) + b * a.checks.shares + share, b < count, 0
                )
            kv_len = tl.where(flagged == 0, kv_len, 0)
            erase_row_masks(a, q_start + first, tl.where(flagged == 0, 0, tokens))
            extent = joint_extents(a, q_start + first, tl.where((kv_len > 0) & ~is_group, tokens, 0), B)
            sink_stop, start, stop, unmasked_start, unmasked_stop = extent
            start, stop = tl.where(is_group, 0, start), tl.where(is_group, kv_len, stop)
            unmasked_stop = tl.minimum(unmasked_stop, kv_len)
        else:
            low = tl.where(is_group, kv_len, kv_len - q_len + first)
            high = low + tokens - 1
            sink_stop, start, stop = seen_by_any(low, high, kv_len, a.masking)
            # With the two ends swapped, this is what they all see.
            shared, unmasked_start, unmasked_stop = seen_by_any(high, low, kv_len, a.masking)
            unmasked_start, unmasked_stop = join_sinks(0, shared, unmasked_start, unmasked_stop)
        if B.mixed_precision:
            distant_start, distant = distant_keys(a, b, kv_len - q_len, first_row)
            if a.distant.takes:  # as the only request of the copy, which every row sees whole
                used &= distant > 0
                b, base = b * 0, distant_start.to(tl.int64)
                kv_len, stop, unmasked_stop = distant, distant, distant
            else:
                sink_stop = tl.where(distant > 0, a.distant.first_key, 0)
                start = sink_stop + distant
        start, stop = tidy(start, stop)
        steps, sink_steps, gap = walk(sink_stop, start, stop, a.tile_keys)
        steps = tl.maximum(steps - first_step, 1)
        unmasked_start, unmasked_stop = tidy(
            tl.cdiv(unmasked_start, a.tile_keys), unmasked_stop // a.tile_keys
        )

        sound = (b < count) & (flagged == 0)
        tl.store(words_at(a, a.layout.ranking_at) + tile, tl.where(used, steps, -FAR), tile < tiles)
        draft = words_at(a, a.layout.drafts_at) + tile * RECORD.WORDS
        partial = tl.where(partial == WHOLE, WHOLE, partial + first_row)
        store_four(draft + RECORD.FIRST_STEP, first_step, steps, partial, members, used)
        store_four(draft + RECORD.Q_START, q_start, q_len, first_row, flagged, used)
        store_four(draft + RECORD.KV_LEN, kv_len, tl.where(sound, b, 0), sink_steps, gap, used)
        store_four(draft + RECORD.UNMASKED_START, unmasked_start, unmasked_stop, start, stop, used)
        tl.store(draft + RECORD.SINK_STOP, sink_stop, used)
        tl.store(draft + RECORD.MERGE, -1, used)
        tl.store(wide(draft + RECORD.BASE), tl.where(sound | is_group, base, 0), used)
    if a.has_decode_queue:
        tl.debug_barrier()
        demote_decodes(a, tiles, B)


@jit
def store_four(
    at: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, w: tl.tensor, wanted: tl.tensor
) -> None:
    """Four adjacent fields."""
    tl.store(at, x, wanted)
    tl.store(at + 1, y, wanted)
    tl.store(at + 2, z, wanted)
    tl.store(at + 3, w, wanted)


@jit
def joint_extents(a: Args, first: tl.tensor, count: tl.tensor, B: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The extent of each run of `count` tokens from `first`."""
    sink_stop = tl.zeros([B.block, 4], tl.int32)
    start, stop = sink_stop + FAR, sink_stop
    unmasked_start, unmasked_stop = sink_stop, start
    for i in range(0, tl.max(count, 0), 4):
        index = i + tl.arange(0, 4)[None, :]
        extent = words_at(a, a.layout.extents_at) + (first[:, None] + index) * EXTENT.WORDS
        real = index < count[:, None]
        sink_stop = tl.maximum(sink_stop, tl.load(extent + EXTENT.SINK_STOP, real, other=0))
        start = tl.minimum(start, tl.load(extent + EXTENT.START, real, other=FAR))
        stop = tl.maximum(stop, tl.load(extent + EXTENT.STOP, real, other=0))
        unmasked_start = tl.maximum(unmasked_start, tl.load(extent + EXTENT.UNMASKED_START, real, other=0))
        unmasked_stop = tl.minimum(unmasked_stop, tl.load(extent + EXTENT.UNMASKED_STOP, real, other=FAR))
    hull = tl.max(sink_stop, 1), tl.min(start, 1), tl.max(stop, 1)
    return hull[0], hull[1], hull[2], tl.max(unmasked_start, 1), tl.min(unmasked_stop, 1)


@jit
def erase_row_masks(a: Args, first: tl.tensor, count: tl.tensor) -> None:
    word = tl.arange(0, ROW_MASK.WORDS)[None, :]
    for i in range(tl.max(count, 0)):
        row_mask = words_at(a, a.layout.row_masks_at) + (first[:, None] + i) * ROW_MASK.WORDS
        tl.store(row_mask + word, 0, i < count[:, None])


@jit
def sort_tiles(a: Args, tiles: tl.tensor, B: tl.constexpr) -> None:
    """Each counts those that go before it. Equal ones keep their order, since neighbours share keys in L2."""
    ranking = words_at(a, a.layout.ranking_at)
    for first in range(0, tiles, B.block):
        tile = first + tl.arange(0, B.block)
        mine, place = tl.load(ranking + tile, tile < tiles), tile * 0
        for others in range(0, tiles, B.block):
            other = others + tl.arange(0, B.block)
            theirs = tl.load(ranking + other, other < tiles, -FAR)
            for run in range(0, tl.minimum(tiles - others, B.block), RUN):
                least = tl.where(tl.arange(0, RUN)[:, None] < tile - others - run, mine, mine + 1)
                place += tl.sum((run_of(theirs, run) >= least).to(tl.int32), 0)
        tl.store(pointer(a.sorted, tl.int32, 4) + place, mine, tile < tiles)
        tl.store(pointer(a.order, tl.int64, 8) + place, tile, tile < tiles)
