"""Checks all that a table says of each request, short of its entries. Later stages trust what this writes."""

import triton.language as tl

from pagefill.jit.triton_language import anywhere, inline, kernel, read, within
from pagefill.planner.stages.ranges import seen_by_any, walk
from pagefill.planner.stages.words import FAR, FORM, REQUEST, RULE


@inline
def bounds_are_bad(
    cu_q: tl.tensor, stride: tl.tensor, count: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    bad = tl.zeros([BLOCK], tl.int1)
    for first in range(0, count + 1, BLOCK):
        b = first + tl.arange(0, BLOCK).to(tl.int64)
        start = read(cu_q, b * stride, b <= count)
        stop = tl.where(b < count, read(cu_q, (b + 1) * stride, b < count), tokens)
        bad |= (start > stop) | ((b == 0) & (start != 0))
    return anywhere(bad)


@kernel
def describe_requests(
    requests: tl.tensor,
    count: tl.int32,
    tokens: tl.int32,
    form: tl.int32,
    rule: tl.int32,
    cu_q: tl.int64,
    cu_q_stride: tl.int64,
    starts: tl.int64,
    starts_stride: tl.int64,
    lens: tl.int64,
    lens_stride: tl.int64,
    lens_count_last_page: tl.int32,
    packed: tl.int64,
    packed_stride: tl.int64,
    capacity: tl.int64,
    rows: tl.int64,  # what `starts` points into: table rows, entries of a page list, or slots
    row_stride: tl.int64,
    row_keys: tl.int64,
    rule_length: tl.int64,
    group: tl.int32,
    tile_rows: tl.int32,
    chunk_keys: tl.int32,
    causal: tl.int32,
    left: tl.int32,
    right: tl.int32,
    sinks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    garbled = bounds_are_bad(cu_q, cu_q_stride, count, tokens, BLOCK)
    spans = (form == FORM.PAGE_LIST) | (form == FORM.VARLEN)
    mask_so_far = tl.zeros([], tl.int64)
    chunks_so_far = tl.zeros([], tl.int64)
    for first in range(0, count + 1, BLOCK):
        # With a bad cu_seqlens_q, all tokens are padding, and flagged.
        b = first + tl.arange(0, BLOCK).to(tl.int64)
        q_start = read(cu_q, b * cu_q_stride, (b <= count) & ~garbled)
        q_len = tl.where(b == count, tokens, read(cu_q, (b + 1) * cu_q_stride, (b < count) & ~garbled))
        q_len -= q_start
        real = (b < count) & (q_len > 0)

        # A request owns one row of the table, or a span of rows.
        row = read(starts, b * starts_stride, real & (form != FORM.BLOCK_TABLE))
        row = tl.where(form == FORM.BLOCK_TABLE, b, row)
        end = read(starts, (b + 1) * starts_stride, real & spans)
        placed = tl.where(spans, (row >= 0) & (row <= end) & (end <= rows), within(row, 0, rows))
        room = tl.where(spans, tl.where(placed, end - row, 0), 1) * row_keys

        given = read(lens, b * lens_stride, real & (lens != 0))
        ragged = (lens_count_last_page != 0) & (room > 0)
        kv_len = tl.where((lens != 0) & (lens_count_last_page == 0), given, room)
        kv_len += tl.where(ragged, given - row_keys, 0)
        measured = within(kv_len, 0, FAR) & (kv_len <= room) & (placed | ~spans)
        measured &= within(given, 1, row_keys + 1) | ~ragged
        sound = measured & placed

        # A block of unknown size hides where the later ones start, so it counts as overrunning the mask.
        block = tl.where(measured, q_len * kv_len, rule_length + 1)
        block = tl.where(rule == RULE.TREE_MASK, q_len * q_len, block)
        block = tl.where(real, tl.minimum(block, rule_length + 1), 0)
        mask_stop = mask_so_far + tl.cumsum(block, 0)
        mask_so_far += tl.sum(block, 0)
        rule_stop = tl.where(rule == RULE.KEY_RANGES, q_start + q_len, mask_stop)
        sound &= (rule == RULE.NONE) | (rule_stop <= rule_length)

        gathered = real & (packed != 0) & (kv_len > 0)
        slot = read(packed, b * packed_stride, gathered)
        next_slot = read(packed, (b + 1) * packed_stride, gathered)
        fits = (slot >= 0) & (slot <= next_slot) & (next_slot <= capacity) & (kv_len <= next_slot - slot)
        sound &= fits | ~gathered

        flagged = (real & ~sound) | garbled
        sound &= real
        kv_len = tl.where(sound, kv_len, 0)
        entries = tl.where(sound, row, 0) * row_stride
        sink_stop, start, stop = seen_by_any(kv_len - q_len, kv_len - 1, kv_len, causal, left, right, sinks)
        chunks, _, _ = walk(sink_stop, start, stop, chunk_keys)

        request = requests + b * REQUEST.WORDS
        kept = b <= count
        tl.store(request + REQUEST.Q_START, q_start, kept)
        tl.store(request + REQUEST.Q_LEN, q_len, kept)
        tl.store(request + REQUEST.KV_LEN, kv_len, kept)
        tl.store(request + REQUEST.FLAGGED, flagged.to(tl.int64), kept)
        tl.store(request + REQUEST.BASE, tl.where(packed != 0, slot, entries), kept)
        tl.store(request + REQUEST.ENTRIES, entries, kept)
        tl.store(request + REQUEST.MASK, mask_stop - block, kept)
        tl.store(request + REQUEST.FIRST_TILE, q_start * group // tile_rows + b, kept)
        tl.store(request + REQUEST.FIRST_CHUNK, chunks_so_far + tl.cumsum(chunks, 0) - chunks, kept)
        chunks_so_far += tl.sum(chunks, 0)
