"""Merges partial results, of split-KV and of shared prefixes, in a fixed order: a run repeats bit for bit."""

import math

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.rows import packed_rows, store_result
from pagefill.backends.triton.device.softmax import NO_MAX
from pagefill.jit.triton_language import jit, pointer
from pagefill.planner.stages.args import HEADER, MERGE


@jit
def merge_splits(a: Args, B: tl.constexpr) -> None:
    """A task is one row. Rows are outermost, so the few real ones of short queries still spread wide."""
    plan = pointer(a.plan, tl.int32, 16)
    tiles = tl.load(plan + HEADER.MERGES)
    tile_rows = tiles * tl.load(plan + HEADER.MERGE_ROWS)
    tasks = (tile_rows + tl.load(plan + HEADER.ROW_MERGES) * B.row_merge_rows) * a.kv_heads
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        index, head = task // a.kv_heads, task % a.kv_heads
        of_tile = index < tile_rows
        row = tl.where(of_tile, index // tl.maximum(tiles, 1), (index - tile_rows) % B.row_merge_rows)
        number = tl.where(of_tile, index - row * tiles, tiles + (index - tile_rows) // B.row_merge_rows)
        merge = plan + tl.load(plan + HEADER.MERGES_AT) + number * MERGE.WORDS
        packed = tl.load(merge + MERGE.FIRST_ROW) + row
        q_len = tl.load(merge + MERGE.Q_LEN)
        if packed // B.group < q_len:
            rows = packed_rows(packed + tl.arange(0, 1), tl.load(merge + MERGE.Q_START), q_len, head, B)
            column = tl.arange(0, B.value_width)
            out, lse = merge_row(a, merge, of_tile, head, row, column, B)
            store_result(a, rows, column, out[None, :], lse, B)


@jit
def merge_row(
    a: Args,
    merge: tl.tensor,
    of_tile: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """O = sum(exp(lse_i) O_i) / sum(exp(lse_i)) over the row's parts i, and its lse."""
    BATCH: tl.constexpr = min(2048 // B.value_width, 32)  # parts whose loads are in flight together
    start = tl.load(merge + MERGE.FIRST_PART)
    stop = start + tl.load(merge + MERGE.PARTS)
    plan = pointer(a.plan, tl.int32, 16)
    sources = plan + tl.load(plan + HEADER.SOURCES_AT)
    row_max = tl.full([], NO_MAX, tl.float32)
    row_sum = tl.zeros([], tl.float32)
    out = tl.zeros([B.value_width], tl.float32)
    for first in range(start, stop, BATCH):
        part = first + tl.arange(0, BATCH)
        partial = tl.load(sources + part, (part < stop) & ~of_tile, other=part * B.tile_rows) + row
        index = partial * a.kv_heads + head
        lse = tl.load(pointer(a.partial_lse, tl.float32, 16) + index, part < stop, other=-math.inf)
        source = pointer(a.partial_out, tl.float32, 16) + index[:, None] * B.value_size + column[None, :]
        outs = tl.load(source, (part < stop)[:, None] & (column < B.value_size)[None, :], other=0.0)
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        correction = tl.exp(row_max - new_max)
        weights = tl.exp(lse - new_max)
        out = out * correction + tl.sum(outs * weights[:, None], 0)
        row_sum = row_sum * correction + tl.sum(weights, 0)
        row_max = new_max
    return out * tl.where(row_sum == 0, 0.0, 1 / row_sum), row_max + tl.log(row_sum)
