"""Flags each request that sees a key whose table entry is bad.

The check goes by *cells* of `cell_keys` keys: a cell is an entry, but under a rule it is one key. A chunk is
some runs of cells, a run to a row, so that the entries of a run can be compared. Most runs are of 1.

A request's chunks are dealt to `shares` checkers. Each writes a word of its own, so nothing is zeroed first.
"""

from typing import NamedTuple

import triton.language as tl

from pagefill.jit.triton_language import anywhere, clip, jit, jit_apart, pointer, read, read_at, within
from pagefill.kv.spans import FAR, key_span
from pagefill.planner.stages.args import EXTENT, HEADER, ROW_MASK, Args, words_at
from pagefill.planner.stages.ranges import seen_by_any, walk


class Checked(NamedTuple):
    """A request, with bounds that are safe to read by, whatever the table holds."""

    q_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    base: tl.tensor


@jit_apart
def check_entries(a: Args, checker: tl.tensor, B: tl.constexpr) -> None:
    any_fault = checker * 0
    for task in range(checker, a.table.requests * a.checks.shares, a.checks.checkers):
        b = task // a.checks.shares
        q_start = clip(read(a.table.cu_seqlens_q, b, b >= 0), 0, a.tokens)
        q_len = (clip(read(a.table.cu_seqlens_q, b + 1, b >= 0), q_start, a.tokens) - q_start).to(tl.int32)
        span = key_span(a.table, b, b >= 0)
        kv_len = tl.where(span.sound & (q_len > 0), span.length, 0).to(tl.int32)
        request = Checked(q_start.to(tl.int32), q_len, kv_len, span.base)

        sink_stop, start, stop = seen_by_any(kv_len - q_len, kv_len - 1, kv_len, a.masking)
        chunks, sink_chunks, gap = walk(sink_stop, start, stop, a.checks.chunk_keys)
        fault = checker * 0
        for step in range(task % a.checks.shares, chunks, a.checks.shares):
            chunk = step + tl.where(step < sink_chunks, 0, gap)
            faulty = has_fault(a, request, chunk, (sink_stop, start, stop), False, B)
            if B.ruled:  # noqa: SIM102 (this one is decided when compiling)
                # The fault may be unseen. Look within the request's extent, and then, slowly, by token.
                if faulty:
                    extent = joint_extent(words_at(a, a.layout.extents_at) + q_start * EXTENT.WORDS, q_len)
                    extent = tl.minimum(extent[0], kv_len), extent[1], tl.minimum(extent[2], kv_len)
                    faulty = has_fault(a, request, chunk, extent, False, B)
                    if faulty:
                        faulty = has_fault(a, request, chunk, extent, True, B)
            fault |= faulty.to(tl.int32)
        tl.store(words_at(a, a.layout.faults_at) + task, fault)
        any_fault |= fault
    tl.store(pointer(a.plan, tl.int8, 16) + 4 * HEADER.CHECKER_FAULTS + checker, any_fault)


@jit
def has_fault(
    a: Args, request: Checked, chunk: tl.tensor, extent: tl.tensor, BY_ROW_MASK: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    """Among a chunk's keys in [0, sink_stop) and [start, stop), or just those that some row mask has."""
    ROWS: tl.constexpr = B.cells // B.lanes
    sink_stop, start, stop = extent
    limit, entries, run = a.checks.limit, a.table.entries, a.checks.run if B.lanes > 1 else 1
    runs = chunk.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    bad = tl.zeros([ROWS, B.lanes], tl.int1)
    lowest, highest = tl.zeros([ROWS, B.lanes], tl.int64) + limit, tl.full([ROWS, B.lanes], -1, tl.int64)
    for first in range(0, tl.minimum(run, request.kv_len) if B.lanes > 1 else 1, B.lanes):
        lane = first + tl.arange(0, B.lanes)[None, :]
        cell = runs * run + lane
        key = cell * a.checks.cell_keys
        seen = (lane < run) & ((key < sink_stop) | ((start < key + a.checks.cell_keys) & (key < stop)))
        if BY_ROW_MASK:
            row_masks = words_at(a, a.layout.row_masks_at) + request.q_start * ROW_MASK.WORDS
            seen &= in_any_row_mask(key.to(tl.int32), row_masks, words_at(a, a.layout.bits_at), request.q_len)
        index = (cell.to(tl.int32) // a.checks.entry_cells).to(tl.int64) if B.ruled else cell
        entry = read_at(entries, request.base + index * entries.stride, seen)
        bad |= seen & ~within(entry, lane, limit)
        lowest = tl.where(seen, tl.minimum(lowest, entry - lane), lowest)
        highest = tl.where(seen, tl.maximum(highest, entry - lane), highest)
    if B.lanes > 1:
        origin = tl.max(highest, 1)
        bad |= ((origin >= 0) & ((origin != tl.min(lowest, 1)) | (origin % run != 0)))[:, None]
    return anywhere(bad)


@jit
def joint_extent(extents: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    sink_stop = tl.zeros([512], tl.int32)
    start = tl.full([512], FAR, tl.int32)
    stop = tl.zeros([512], tl.int32)
    for first in range(0, q_len, 512):
        extent = extents + tl.minimum(first + tl.arange(0, 512), q_len - 1) * EXTENT.WORDS
        sink_stop = tl.maximum(sink_stop, tl.load(extent + EXTENT.SINK_STOP))
        start = tl.minimum(start, tl.load(extent + EXTENT.START))
        stop = tl.maximum(stop, tl.load(extent + EXTENT.STOP))
    return tl.max(sink_stop, 0), tl.min(start, 0), tl.max(stop, 0)


@jit
def in_any_row_mask(key: tl.tensor, row_masks: tl.tensor, bits: tl.tensor, q_len: tl.tensor) -> tl.tensor:
    seen = key < 0
    for i in range(q_len):
        row_mask = row_masks + i * ROW_MASK.WORDS
        packed = within(
            key >> 5, tl.load(row_mask + ROW_MASK.WORD_START), tl.load(row_mask + ROW_MASK.WORD_STOP)
        )
        word = tl.load(bits + tl.load(row_mask + ROW_MASK.OFFSET) + (key >> 5), packed, other=0)
        seen |= ((word >> (key & 31)) & 1) != 0
        seen |= within(key, tl.load(row_mask + ROW_MASK.START), tl.load(row_mask + ROW_MASK.STOP))
        seen |= within(key, tl.load(row_mask + ROW_MASK.SINK_START), tl.load(row_mask + ROW_MASK.SINK_STOP))
    return seen
