"""Decides which row tiles to split along their keys (split-KV), by the cheapest method that settles it."""

from typing import NamedTuple

import triton.language as tl

from pagefill.jit.triton_language import jit
from pagefill.planner.stages.args import Args
from pagefill.planner.stages.balance import COST, count_long, latest_useful, split_late_records


class Splits(NamedTuple):
    long: tl.tensor
    """The records that go before the pieces; 0 if there are none."""
    place: tl.tensor
    """For each of some candidates: where it is among the sorted records."""
    tail: tl.tensor
    """The steps that it loses."""
    pieces: tl.tensor
    """That its tail is split into; 0 if it stays whole."""


@jit
def choose_splits(
    a: Args,
    steps: tl.tensor,
    records: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    workers: tl.tensor,
    B: tl.constexpr,
) -> Splits:
    """For the main queue, whose `records` have `total` steps."""
    long, place = records * 0, tl.arange(0, B.workers)
    tail, pieces = place * 0, place * 0
    latest = latest_useful(finish_bound(a, steps, records, workers, B))
    if (a.layout.parts > 1) & (latest > mean):
        piece = one_wave_piece(steps, records, total, workers // a.heads)
        if (piece == 0) | (piece > mean + mean // COST.GAIN + COST.ITEM):
            long = count_long(steps, records, mean, a.layout.parts)
            place, tail, pieces = split_late_records(
                steps, long, mean, a.heads, workers, a.layout.parts, B.workers
            )
        elif piece + COST.ITEM <= latest:
            length = tl.load(steps + place, place < records, other=1)
            long, pieces = records, tl.cdiv(length, piece) - 1
            tail = length - tl.cdiv(length, pieces + 1)
    return Splits(long, place, tail, pieces)


@jit
def finish_bound(
    a: Args, steps: tl.tensor, records: tl.tensor, workers: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    """Unsplit, the queue is done by then: in waves of `workers` items, each as long as its first."""
    waves, bound = tl.cdiv(records * a.heads, workers), tl.zeros([B.block], tl.int64)
    for first in range(0, waves, B.block):
        wave = first + tl.arange(0, B.block)
        bound += tl.load(steps + wave * workers // a.heads, wave < waves, other=-COST.ITEM) + COST.ITEM
    return tl.minimum(tl.sum(bound, 0), 2**31 - 1).to(tl.int32)


@jit
def one_wave_piece(steps: tl.tensor, records: tl.tensor, total: tl.tensor, room: tl.tensor) -> tl.tensor:
    """The shortest of a few lengths of piece that make at most `room` records; 0 if there is none."""
    found = records * 0
    if records < room:
        least = tl.cdiv(total, room).to(tl.int32)
        piece = least + tl.arange(0, 32) * (least // 128 + 1)
        count = tl.zeros([32, 16], tl.int32)
        for first in range(0, records, 16):
            place = first + tl.arange(0, 16)[None, :]
            count += tl.cdiv(tl.load(steps + place, place < records, other=0), piece[:, None])
        found = tl.min(tl.where(tl.sum(count, 1) <= room, piece, 2**30), 0) % 2**30
    return found
