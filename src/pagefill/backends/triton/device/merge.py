"""Joins the parts of split row tiles. They are added in a fixed order, so a run repeats bit for bit."""

import math

import triton.language as tl

from pagefill.backends.triton.device.args import Args, pointer
from pagefill.backends.triton.device.rows import partial_row, store_result, unpack
from pagefill.backends.triton.device.softmax import NO_PEAK
from pagefill.jit.triton_language import inline, kernel
from pagefill.planner.stages.words import HEADER, MERGE


@kernel
def merge_parts(a: Args, B: tl.constexpr) -> None:
    """A task is one row. Rows are outermost, so the few real ones of short queries still spread wide."""
    plan = pointer(a.plan, tl.int32, 16)
    tiles = tl.load(plan + HEADER.MERGES) * a.heads
    merges = plan + tl.load(plan + HEADER.MERGES_AT)
    for task in range(tl.program_id(0), tiles * B.tile_rows, tl.num_programs(0)):
        row, head = task // tiles, task % a.heads
        merge = merges + task % tiles // a.heads * MERGE.WORDS
        packed, q_len = tl.load(merge + MERGE.FIRST_ROW) + row, tl.load(merge + MERGE.Q_LEN)
        if packed // B.group < q_len:
            rows = unpack(packed + tl.arange(0, 1), tl.load(merge + MERGE.Q_START), q_len, head, B)
            column = tl.arange(0, B.value_width)
            out, lse = join(a, merge, head, row, column, B)
            store_result(a, rows, column, out[None, :], lse, B)


@inline
def join(
    a: Args, merge: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor, B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    BATCH: tl.constexpr = min(2048 // B.value_width, 32)  # parts whose loads are in flight together
    start = tl.load(merge + MERGE.FIRST_PART)
    stop = start + tl.load(merge + MERGE.PARTS)
    peak, total = tl.full([], NO_PEAK, tl.float32), tl.zeros([], tl.float32)
    out = tl.zeros([B.value_width], tl.float32)
    for first in range(start, stop, BATCH):
        part = first + tl.arange(0, BATCH)
        index = partial_row(a, part, head, row, B)
        lse = tl.load(pointer(a.partial_lse, tl.float32, 16) + index, part < stop, other=-math.inf)
        source = pointer(a.partial_out, tl.float32, 16) + index[:, None] * B.value_size + column[None, :]
        outs = tl.load(source, (part < stop)[:, None] & (column < B.value_size)[None, :], other=0.0)
        top = tl.maximum(peak, tl.max(lse, 0))
        shrink, weights = tl.exp(peak - top), tl.exp(lse - top)
        out = out * shrink + tl.sum(outs * weights[:, None], 0)
        peak, total = top, total * shrink + tl.sum(weights, 0)
    return out * tl.where(total == 0, 0.0, 1 / total), peak + tl.log(total)
