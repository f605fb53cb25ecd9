"""Finds splits with which all workers finish together, by simulating the queue.

Time is counted in steps. Only *long* records can keep one worker busy much after the rest, and a worker has
time for few of them, so their passage through the queue is simulated exactly. Given a deadline, a record that
would overrun it keeps the *head* that fits. Its *tail* is split into pieces, for the workers that finish
early. The deadline is the earliest at which all the pieces fit.
"""

import triton.language as tl

from pagefill.jit.triton_language import clip, constants, jit
from pagefill.kv.spans import FAR

COST = constants(
    ITEM=3,  # starting and finishing an item
    MERGE=4,  # merging, after the queue is empty
    MIN_PIECE=4,  # the shortest piece worth making
    LONG=24,  # a long record takes more than this fraction, 1 / LONG, of the mean load
    GAIN=32,  # splitting must save more than 1 / GAIN of the time
)


@jit
def tally(steps: tl.tensor, tiles: tl.tensor, least: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many records have at least `least` steps, and their steps in all. `steps` is sorted, downwards."""
    count = tl.zeros([], tl.int32)
    total = tl.zeros([], tl.int64)
    first = tl.zeros([], tl.int32)
    while (count == first) & (first < tiles):
        index = first + tl.arange(0, 512)
        length = tl.load(steps + index, index < tiles, other=-FAR)
        count += tl.sum((length >= least).to(tl.int32), 0)
        total += tl.sum(tl.where(length >= least, length, 0).to(tl.int64), 0)
        first += 512
    return count, total


@jit
def mean_load(load: tl.tensor, heads: tl.tensor, workers: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(load * heads, workers), FAR // 2).to(tl.int32)


@jit
def latest_useful(whole: tl.tensor) -> tl.tensor:
    """When a split queue must be done, to be worth having in place of one that is done at `whole`."""
    return whole - whole // COST.GAIN - COST.MERGE


@jit
def count_long(steps: tl.tensor, records: tl.tensor, mean: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """How many of the records are long."""
    candidates = tl.where((parts > 1) & (mean < FAR // 2), records, 0)
    # Records shorter than any piece can be are better kept for the gaps that the pieces leave.
    giants, giant_steps = tally(steps, candidates, mean)
    piece = (giant_steps - giants.to(tl.int64) * mean) // tl.maximum(parts, 1)
    least = tl.maximum(tl.maximum(mean // COST.LONG + 1 - COST.ITEM, 2 * COST.MIN_PIECE), piece.to(tl.int32))
    long, _ = tally(steps, candidates, least)
    return long


@jit
def ranks(load: tl.tensor, workers: tl.tensor, WORKERS: tl.constexpr) -> tl.tensor:
    """How many workers are free before each one."""
    worker = tl.arange(0, WORKERS)
    rank = tl.zeros([WORKERS], tl.int32)
    for first in range(0, workers, 16):
        other = first + tl.arange(0, 16)
        wins_ties = (other[:, None] < worker[None, :]).to(tl.int32)
        rank += tl.sum((tl.gather(load, other, 0)[:, None] < load[None, :] + wins_ties).to(tl.int32), 0)
    return rank


@jit
def deal(
    steps: tl.tensor, long: tl.tensor, heads: tl.tensor, workers: tl.tensor, WORKERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each worker's load and last item, once they have taken the items of the first `long` records."""
    real = tl.arange(0, WORKERS) < workers
    load = tl.where(real, 0, FAR)
    last = tl.full([WORKERS], -1, tl.int32)
    taken = tl.zeros([], tl.int32)
    while taken < long * heads:
        # Workers take items in the order in which they are free, until one of them is free again.
        item = taken + ranks(load, workers, WORKERS)
        offered = real & (item < long * heads)
        finish = load + tl.load(steps + item // heads, offered, other=0) + COST.ITEM
        takes = offered & (load <= tl.min(tl.where(offered, finish, FAR), 0))
        load = tl.where(takes, finish, load)
        last = tl.where(takes, item, last)
        taken += tl.sum(takes.to(tl.int32), 0)
    return load, last


@jit
def tails(deadline: tl.tensor, load: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The steps that each worker's last record must lose. `length` is 0 if another worker speaks for it."""
    return tl.where(
        (load > deadline) & (length > 0), clip(load - deadline, COST.MIN_PIECE, length - COST.MIN_PIECE), 0
    )


@jit
def piece_length(
    deadline: tl.tensor,
    load: tl.tensor,
    length: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
    workers: tl.tensor,
    parts: tl.tensor,
) -> tl.tensor:
    """The longest of a few lengths of piece with which all is done by `deadline`; 0 if there is none."""
    tail = tails(deadline, load, length)
    idle = tl.maximum(deadline - load, 0)
    # A length that just divides the longest gap fits once less into those nearly as long, so try theirs too.
    longest = tl.max(idle, 0)
    nearly = tl.min(tl.where(idle >= longest - longest // 4, idle, longest), 0)
    choice = tl.arange(0, 32)
    piece = tl.where(choice % 2 == 0, longest, nearly) // (choice // 2 + 1) - COST.ITEM
    size = tl.maximum(piece, 1)[:, None]
    pieces = tl.sum(tl.minimum(tl.cdiv(tail[None, :], size), parts + 1), 1)
    places = tl.sum(tl.minimum(idle[None, :] // (size + COST.ITEM), parts * heads), 1)
    works = (piece >= COST.MIN_PIECE) & (pieces + tl.sum((tail > 0).to(tl.int32), 0) <= parts)
    works &= (pieces * heads <= places) & (mean + pieces * heads * COST.ITEM // workers <= deadline)
    works &= tl.max(tl.where(length > 0, load - tail, 0), 0) <= deadline + COST.MIN_PIECE
    return tl.max(tl.where(works, piece, 0), 0)


@jit
def split_late_records(
    steps: tl.tensor,
    long: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
    workers: tl.tensor,
    parts: tl.tensor,
    WORKERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each worker: a record, the steps of its tail, and the tail's pieces, 0 if it is not to be split."""
    load, last = deal(steps, long, heads, workers, WORKERS)
    # No item starts after the mean load, so a late one is its worker's last. A record ends with its last.
    record = last // heads
    ends_record = (last >= 0) & (last % heads == heads - 1)
    length = tl.load(steps + record, ends_record, other=0)

    # Bisect between a deadline that is too early and the last that is worth having.
    whole = tl.max(tl.where(last >= 0, load, 0), 0)
    early = mean + mean // (4 * COST.GAIN)
    late = latest_useful(whole)
    deadline = whole
    piece = tl.zeros([], tl.int32)
    while late - early > early // (4 * COST.GAIN):
        trial = tl.minimum(early + tl.cdiv(late - early, 2), 2 * early)
        found = piece_length(trial, load, length, mean, heads, workers, parts)
        deadline = tl.where(found > 0, trial, deadline)
        piece = tl.where(found > 0, found, piece)
        late = tl.where(found > 0, trial - 1, late)
        early = tl.where(found > 0, early, trial)
    tail = tails(deadline, load, length)
    return record, tail, tl.cdiv(tail, tl.maximum(piece, 1))
