"""Writes the header, merges and records: long ones, pieces of their tails, short ones, the decode queue."""

import triton.language as tl

from pagefill.jit.triton_language import clip, jit, jit_apart, pointer
from pagefill.planner import plan_format
from pagefill.planner.stages.args import HEADER, MERGE, RECORD, WHOLE, Args, last_at_most, words_at
from pagefill.planner.stages.balance import COST, mean_load, tally
from pagefill.planner.stages.decode_queue import survey_decodes
from pagefill.planner.stages.groups import Groups
from pagefill.planner.stages.head_order import count_by_head
from pagefill.planner.stages.row_merges import write_row_merges
from pagefill.planner.stages.splits import Splits, choose_splits

MAX_CHECKERS = tl.constexpr(plan_format.MAX_CHECKERS)


@jit_apart
def write_queue(a: Args, groups: Groups, B: tl.constexpr) -> None:
    plan, steps = pointer(a.plan, tl.int32, 16), pointer(a.sorted, tl.int32, 4)
    tiles = a.layout.tiles + groups.tiles
    main, main_steps = tally(steps, tiles, 1)
    main_load = main_steps + main.to(tl.int64) * COST.ITEM
    decodes, decode_load, decode_workers = survey_decodes(a, steps, tiles, main, main_load, groups.count > 0)
    workers = a.workers - decode_workers
    mean = mean_load(main_load, a.heads, workers)
    if decodes > 0:
        mean = tl.maximum(mean, mean_load(main_load + decode_load, a.heads, a.workers))
    splits = choose_splits(a, steps, main, main_steps, mean, workers, B)

    merges, added, merge_rows, unsplit = main * 0, main * 0, main * 0, main
    if splits.long > 0:
        merges, added, merge_rows = write_merges(a, splits)
        unsplit = tl.min(tl.where(splits.pieces > 0, splits.place, main), 0)
    for first in range(0, main + decodes, B.block):
        place = first + tl.arange(0, B.block)
        wanted = place < main + decodes
        draft = draft_of(a, tile_at(a, place, wanted))
        place += tl.where(place < splits.long, 0, added)
        write_record(
            a,
            place,
            draft,
            0,
            tl.load(draft + RECORD.STEPS, wanted),
            tl.load(draft + RECORD.PARTIAL, wanted),
            wanted,
        )
    if merges > 0:
        tl.debug_barrier()
        write_parts(a, merges, merges + added, splits.long, B)
    row_merges = (groups.partials - groups.listed) * a.group // a.row_merge_rows
    partial_rows = (merges + added) * merge_rows
    if row_merges > 0:
        partial_rows += write_row_merges(a, row_merges, merges, B)

    longest = draft_of(a, tile_at(a, 0, main > 0))
    request_tiles = tl.load(longest + RECORD.Q_LEN, main > 0, other=0) * a.group // a.tile_rows
    by_head = count_by_head(steps, main, unsplit, request_tiles, decodes > 0, mean, a.heads)
    tl.store(plan + HEADER.BY_HEAD, by_head)
    tl.store(plan + HEADER.RECORDS, main + decodes + added)
    tl.store(plan + HEADER.MERGES, merges)
    tl.store(plan + HEADER.MERGE_ROWS, merge_rows)
    tl.store(plan + HEADER.ROW_MERGES, row_merges)
    tl.store(plan + HEADER.PARTIAL_ROWS, partial_rows)
    tl.store(plan + HEADER.DECODE_RECORDS, decodes)
    tl.store(plan + HEADER.DECODE_WORKERS, decode_workers)
    tl.store(plan + HEADER.MERGES_AT, a.layout.merges_at)
    tl.store(plan + HEADER.FAULTS_AT, a.layout.faults_at)
    tl.store(plan + HEADER.LISTED_AT, a.layout.listed_at)
    tl.store(plan + HEADER.SOURCES_AT, a.layout.sources_at)
    tl.store(plan + HEADER.ROW_MASKS_AT, a.layout.row_masks_at)
    tl.store(plan + HEADER.BITS_AT, a.layout.bits_at)
    tl.store(plan + HEADER.SHARES, a.checks.shares)
    tl.store(plan + HEADER.COUNTERS + tl.arange(0, HEADER.CHECKER_FAULTS - HEADER.COUNTERS), 0)
    checker = tl.arange(0, MAX_CHECKERS)
    tl.store(
        pointer(a.plan, tl.int8, 16) + 4 * HEADER.CHECKER_FAULTS + checker, 0, checker >= a.checks.checkers
    )


@jit
def tile_at(a: Args, place: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointer(a.order, tl.int64, 8) + place, wanted, other=0).to(tl.int32)


@jit
def draft_of(a: Args, tile: tl.tensor) -> tl.tensor:
    return words_at(a, a.layout.drafts_at) + tile * RECORD.WORDS


@jit
def write_record(
    a: Args,
    place: tl.tensor,
    draft: tl.tensor,
    skipped: tl.tensor,
    steps: tl.tensor,
    partial: tl.tensor,
    wanted: tl.tensor,
) -> None:
    record = pointer(a.plan, tl.int32, 16) + HEADER.WORDS + place * RECORD.WORDS
    word = RECORD.Q_START + tl.arange(0, RECORD.WORDS - RECORD.Q_START)[None, :]
    tl.store(record[:, None] + word, tl.load(draft[:, None] + word, wanted[:, None]), wanted[:, None])
    tl.store(record + RECORD.FIRST_STEP, tl.load(draft + RECORD.FIRST_STEP, wanted) + skipped, wanted)
    tl.store(record + RECORD.STEPS, steps, wanted)
    tl.store(record + RECORD.PARTIAL, partial, wanted)
    tl.store(record + RECORD.MEMBERS, tl.load(draft + RECORD.MEMBERS, wanted), wanted)


@jit
def write_merges(a: Args, splits: Splits) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns how many there are, how many records they add, and the most real rows that one has."""
    split = splits.pieces > 0
    tile = tile_at(a, splits.place, split)
    draft = draft_of(a, tile)
    q_len, first_row = tl.load(draft + RECORD.Q_LEN, split, 0), tl.load(draft + RECORD.FIRST_ROW, split, 0)
    q_len = tl.where(tl.load(draft + RECORD.PARTIAL, split, 0) == WHOLE, q_len, 0)
    both = tl.where(split, 1 << 16 | splits.pieces + 1, 0)  # merges and parts, counted at once
    before, total = tl.cumsum(both, 0) - both, tl.sum(both, 0)
    merge = words_at(a, a.layout.merges_at) + (before >> 16) * MERGE.WORDS
    tl.store(merge + MERGE.Q_START, tl.load(draft + RECORD.Q_START, split), split)
    tl.store(merge + MERGE.Q_LEN, q_len, split)
    tl.store(merge + MERGE.FIRST_ROW, first_row, split)
    tl.store(merge + MERGE.FIRST_PART, before & 0xFFFF, split)
    tl.store(merge + MERGE.PARTS, splits.pieces + 1, split)
    tl.store(draft + RECORD.MERGE, before >> 16, split)
    tl.store(merge + MERGE.TILE, tile, split)
    tl.store(merge + MERGE.PLACE, splits.place, split)
    tl.store(merge + MERGE.TAIL, splits.tail, split)
    rows = clip(tl.max(q_len * a.group - first_row, 0), 0, a.tile_rows)
    return total >> 16, (total & 0xFFFF) - (total >> 16), rows


@jit
def write_parts(a: Args, merges: tl.tensor, parts: tl.tensor, long: tl.tensor, B: tl.constexpr) -> None:
    """A split tile's head takes its whole record's place, and its tail's pieces follow the `long` ones."""
    listed = words_at(a, a.layout.merges_at)
    for first in range(0, parts, B.block):
        part = first + tl.arange(0, B.block)
        number = last_at_most(listed + MERGE.FIRST_PART, MERGE.WORDS, part, part * 0, merges, merges - 1)
        merge = listed + number * MERGE.WORDS
        draft, tail = draft_of(a, tl.load(merge + MERGE.TILE)), tl.load(merge + MERGE.TAIL)
        head, pieces = tl.load(draft + RECORD.STEPS) - tail, tl.load(merge + MERGE.PARTS) - 1

        # Piece -1 is the head. The first `spare` pieces take a step more than the others.
        piece, size, spare = part - tl.load(merge + MERGE.FIRST_PART) - 1, tail // pieces, tail % pieces
        skipped = tl.where(piece < 0, 0, head + piece * size + tl.minimum(piece, spare))
        steps = tl.where(piece < 0, head, size + (piece < spare).to(tl.int32))
        place = tl.where(piece < 0, tl.load(merge + MERGE.PLACE), long + part - number - 1)
        write_record(a, place, draft, skipped, steps, part * a.tile_rows, part < parts)
