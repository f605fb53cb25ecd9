"""The attention kernel. A program takes one item of the plan, and one slice of V's columns."""

import math

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.keys import locate, look_up
from pagefill.backends.triton.device.row_mask import tile_mask
from pagefill.backends.triton.device.rows import (
    Item,
    PackedRows,
    key_field,
    load_item,
    rows_of_item,
    store_result,
)
from pagefill.backends.triton.device.scores import Queries, prepare_queries, score
from pagefill.backends.triton.device.softmax import Softmax, finalize_softmax, init_softmax, softmax_step
from pagefill.jit.triton_language import clip, jit, pointer, within
from pagefill.planner.stages.args import HEADER, RECORD


@jit
def attend(a: Args, B: tl.constexpr) -> None:
    plan = pointer(a.plan, tl.int32, 16)
    item_index = tl.program_id(0) // B.slices
    if item_index // a.kv_heads >= tl.load(plan + HEADER.RECORDS):
        return
    record = plan + HEADER.WORDS + item_index // a.kv_heads * RECORD.WORDS
    item = load_item(plan, record, item_index % a.kv_heads)
    rows = rows_of_item(plan, item, B)
    column = tl.arange(0, B.value_width)
    if B.slices > 1:
        column += tl.program_id(0) % B.slices * B.value_width

    partial = tl.load(record + RECORD.PARTIAL)
    state = main_loop(a, item, rows, column, B)
    out, lse = finalize_softmax(a, item, rows, state, B)
    if B.features.invariant or partial < 0:
        store_result(a, rows, column, out, lse, B)
    else:
        index = (partial + tl.arange(0, B.tile_rows)) * a.kv_heads + item.head
        target = pointer(a.partial_out, tl.float32, 16) + index[:, None] * B.value_size + column[None, :]
        tl.store(target, out, rows.real[:, None] & (column < B.value_size)[None, :])
        tl.store(pointer(a.partial_lse, tl.float32, 16) + index, lse, rows.real)


@jit
def main_loop(a: Args, item: Item, rows: PackedRows, column: tl.tensor, B: tl.constexpr) -> Softmax:
    """All the item's tiles, in key order: masked ones, the unmasked run, and more masked ones."""
    q = prepare_queries(a, item, rows, B)
    state = init_softmax(B)
    first = tl.load(item.record + RECORD.FIRST_STEP)
    stop = first + tl.load(item.record + RECORD.STEPS)
    unmasked_start = key_field(item, RECORD.UNMASKED_START)
    unmasked_stop = key_field(item, RECORD.UNMASKED_STOP)
    if B.features.key_indices:
        state = indexed_tiles(a, item, q, state, first, stop, column, B)
    elif B.features.window or B.rule != "none":
        sink_steps = key_field(item, RECORD.SINK_STEPS)
        gap = key_field(item, RECORD.GAP)
        shift = tl.where(unmasked_start < sink_steps, 0, gap)  # unmasked tiles never straddle a gap
        low = clip(unmasked_start - shift, first, stop)
        high = clip(unmasked_stop - shift, low, stop)
        # Pass 0 takes the masked steps before `low`. Pass 1 takes the unmasked run, and the steps after it.
        for late in tl.range(2, num_stages=1):  # a loop, so that the code is there only once
            first_tile = low + shift
            stop_tile = tl.where(late == 1, high, low) + shift
            state = unmasked_tiles(a, item, q, state, first_tile, stop_tile, column, B)
            start = tl.where(late == 1, high, first)
            end = tl.where(late == 1, stop, low)
            state = masked_tiles(a, item, rows, q, state, start, end, sink_steps, gap, column, B)
    else:
        high = clip(unmasked_stop, first, stop)
        state = unmasked_tiles(a, item, q, state, first, high, column, B)
        state = masked_tiles(a, item, rows, q, state, high, stop, 0, 0, column, B)
    return state  # type: ignore[no-any-return]


@jit
def unmasked_tiles(
    a: Args,
    item: Item,
    q: Queries,
    state: Softmax,
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> Softmax:
    # The table is read a tile ahead. That hides its latency, and leaves all the pipeline's stages to K and V.
    entry = look_up(a, item, start, start < stop, B.grain, B)
    for tile in range(start, stop):
        locations = locate(a, tile, entry, B.grain, B)
        entry = look_up(a, item, tile + 1, tile + 1 < stop, B.grain, B)
        s = score(a, item, q, tile, locations, None, B)
        state = softmax_step(a, item, state, s, locations, None, column, B)
    return state


@jit
def indexed_tiles(
    a: Args,
    item: Item,
    q: Queries,
    state: Softmax,
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> Softmax:
    """With `key_indices`, which no planner has checked. A slot beyond the pool makes the rows NaN."""
    indices, pool = a.options.key_indices, a.pages * B.page_size
    listed = pointer(indices.data, tl.int32, 4) + item.base * indices.outer + item.head * indices.inner
    highest = tl.full([B.tile_keys], -1, tl.int32)
    for tile in range(start, stop):
        key = tile * B.tile_keys + tl.arange(0, B.tile_keys)
        slot = tl.load(listed + key * indices.head, key < item.kv_len, other=-1)
        seen, highest = within(slot, 0, pool), tl.maximum(highest, slot)
        locations = locate(a, tile, slot.to(tl.uint32), 1, B)
        s = tl.where(seen[None, :], score(a, item, q, tile, locations, seen, B), -math.inf)
        state = softmax_step(a, item, state, s, locations, seen, column, B)
    row_sum = tl.where(tl.max(highest, 0) < pool, state.row_sum, math.nan)
    return Softmax(state.row_max, state.reference, row_sum, state.out)


@jit
def masked_tiles(
    a: Args,
    item: Item,
    rows: PackedRows,
    q: Queries,
    state: Softmax,
    start: tl.tensor,
    stop: tl.tensor,
    sink_steps: tl.tensor,
    gap: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> Softmax:
    for step in tl.range(start, stop, num_stages=B.edge_stages, disable_licm=True):
        tile = step + tl.where(step < sink_steps, 0, gap)
        mask, seen = tile_mask(a, item, rows, tile, B)
        entry = look_up(a, item, tile, seen, 1, B)
        locations = locate(a, tile, entry, 1, B)
        s = score(a, item, q, tile, locations, seen, B)
        s = tl.where(mask, s, -math.inf)
        state = softmax_step(a, item, state, s, locations, seen, column, B)
    return state
