"""Flags each request that sees a key whose table entry is bad.

The check goes by *cells* of `cell_keys` keys: a cell is an entry, but under a rule it is one key. A chunk is
`ROWS` runs of cells, a run to a row, so that the entries of a run can be compared. Most runs are of 1.
"""

import triton.language as tl

from pagefill.jit.triton_language import anywhere, inline, kernel, read, within
from pagefill.planner.stages.ranges import seen_by_any, walk
from pagefill.planner.stages.words import EXTENT, FAR, REQUEST, ROW_MASK, find_request


@inline
def joint_extent(extents: tl.tensor, q_len: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    sink_stop = tl.zeros([512], tl.int32)
    start = tl.full([512], FAR, tl.int32)
    stop = tl.zeros([512], tl.int32)
    for first in range(0, q_len, 512):
        extent = extents + tl.minimum(first + tl.arange(0, 512), q_len - 1) * EXTENT.WORDS
        sink_stop = tl.maximum(sink_stop, tl.load(extent + EXTENT.SINK_STOP))
        start = tl.minimum(start, tl.load(extent + EXTENT.START))
        stop = tl.maximum(stop, tl.load(extent + EXTENT.STOP))
    return tl.max(sink_stop, 0).to(tl.int64), tl.min(start, 0).to(tl.int64), tl.max(stop, 0).to(tl.int64)


@inline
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


@kernel
def check_entries(
    plan: tl.tensor,
    requests: tl.tensor,
    extents: tl.tensor,
    count: tl.int32,
    row_masks_at: tl.int32,
    bits_at: tl.int32,
    entries: tl.int64,
    stride: tl.int64,
    pool: tl.int64,  # a sound entry is below this
    run: tl.int64,
    cell_keys: tl.int32,
    entry_cells: tl.int32,
    chunk_keys: tl.int32,
    causal: tl.int32,
    left: tl.int32,
    right: tl.int32,
    sinks: tl.int32,
    RULED: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    chunks = tl.load(requests + count.to(tl.int64) * REQUEST.WORDS + REQUEST.FIRST_CHUNK)
    chunk = tl.program_id(0).to(tl.int64)
    while chunk < chunks:
        request = requests + find_request(requests, count, REQUEST.FIRST_CHUNK, chunk) * REQUEST.WORDS
        q_start = tl.load(request + REQUEST.Q_START)
        q_len = tl.load(request + REQUEST.Q_LEN)
        kv_len = tl.load(request + REQUEST.KV_LEN)
        base = tl.load(request + REQUEST.ENTRIES)
        sink_stop, start, stop = seen_by_any(kv_len - q_len, kv_len - 1, kv_len, causal, left, right, sinks)
        _, sink_steps, gap = walk(sink_stop, start, stop, chunk_keys)
        step = chunk - tl.load(request + REQUEST.FIRST_CHUNK)
        runs = tl.where(step < sink_steps, step, step + gap) * ROWS + tl.arange(0, ROWS)[:, None]

        # Under a rule a fault may be unseen. So look first at all the keys, then at those within the
        # request's extent, and only then, which is slow, at just those that some token sees.
        looks = tl.full([], 3 if RULED else 1, tl.int32)
        faulty = looks > 0
        while faulty & (looks > 0):
            if RULED:  # noqa: SIM102 (this one is decided when compiling)
                if looks == 2:
                    sink_stop, start, stop = joint_extent(extents + q_start * EXTENT.WORDS, q_len)
            bad = tl.zeros([ROWS, LANES], tl.int1)
            lowest = tl.zeros([ROWS, LANES], tl.int64) + pool
            highest = tl.full([ROWS, LANES], -1, tl.int64)
            for first in range(0, tl.minimum(run, kv_len), LANES):
                lane = first + tl.arange(0, LANES)[None, :]
                cell = runs * run + lane
                key = cell * cell_keys
                seen = (lane < run) & ((key < sink_stop) | ((start < key + cell_keys) & (key < stop)))
                if RULED:  # noqa: SIM102
                    if looks == 1:
                        row_masks = plan + row_masks_at + q_start * ROW_MASK.WORDS
                        seen &= in_any_row_mask(key.to(tl.int32), row_masks, plan + bits_at, q_len)
                entry = read(entries, base + (cell.to(tl.int32) // entry_cells).to(tl.int64) * stride, seen)
                bad |= seen & ~within(entry, lane, pool)
                lowest = tl.where(seen, tl.minimum(lowest, entry - lane), lowest)
                highest = tl.where(seen, tl.maximum(highest, entry - lane), highest)
            origin = tl.max(highest, 1)
            broken = (origin >= 0) & ((origin != tl.min(lowest, 1)) | (origin % run != 0))
            faulty = anywhere(bad) | anywhere(broken)
            looks -= 1
        tl.store(request + REQUEST.FLAGGED, 1, faulty)
        chunk += tl.num_programs(0)
