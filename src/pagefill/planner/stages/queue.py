"""Writes the header, merges and records: long ones, the pieces of their tails, short ones, the decode queue.

Every program makes the same decisions for itself, which saves a launch, and writes its share of the records.
"""

import triton.language as tl

from pagefill.jit.triton_language import kernel
from pagefill.planner.stages.balance import COST, count_long, cut_late_records, mean_load, tally
from pagefill.planner.stages.decode_queue import survey_decodes
from pagefill.planner.stages.head_order import count_by_head
from pagefill.planner.stages.words import HEADER, MERGE, RECORD


@kernel
def write_queue(
    plan: tl.tensor,
    drafts: tl.tensor,
    steps: tl.tensor,  # of the drafts, in `order`; less FAR for those that are not in the main queue
    order: tl.tensor,
    tiles: tl.int32,
    max_parts: tl.int32,
    merges_at: tl.int32,
    row_masks_at: tl.int32,
    bits_at: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    tile_rows: tl.int32,
    workers: tl.int32,
    WORKERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    main, main_load = tally(steps, tiles, 1)
    main_load += main.to(tl.int64) * COST.ITEM
    side, decode_load, decode_workers = survey_decodes(steps, tiles, main, main_load, workers)
    records = main + side

    main_workers = workers - decode_workers
    mean = mean_load(main_load + decode_load, heads, workers)
    mean = tl.maximum(mean, mean_load(main_load, heads, main_workers))
    long = count_long(steps, main, mean, max_parts)
    late, tail, pieces = cut_late_records(steps, long, mean, heads, main_workers, max_parts, WORKERS)

    cut = pieces > 0
    parts = tl.where(cut, pieces + 1, 0)
    merge = tl.cumsum(cut.to(tl.int32), 0) - 1
    part_stop = tl.cumsum(parts, 0)
    added = tl.sum(pieces, 0)
    merges = tl.sum(cut.to(tl.int32), 0)

    if tl.program_id(0) == 0:
        tl.store(plan + HEADER.RECORDS, records + added)
        tl.store(plan + HEADER.MERGES, merges)
        tl.store(plan + HEADER.MERGES_AT, merges_at)
        tl.store(plan + HEADER.ROW_MASKS_AT, row_masks_at)
        tl.store(plan + HEADER.BITS_AT, bits_at)
        tl.store(plan + HEADER.DECODE_RECORDS, side)
        tl.store(plan + HEADER.DECODE_WORKERS, decode_workers)
        longest = drafts + tl.load(order) * RECORD.WORDS
        request_tiles = tl.load(longest + RECORD.Q_LEN, main > 0, other=0) * group // tile_rows
        uncut = tl.min(tl.where(cut, late, main), 0)
        tl.store(plan + HEADER.BY_HEAD, count_by_head(steps, main, uncut, request_tiles, mean, heads))
        source = drafts + tl.load(order + late, cut, other=0) * RECORD.WORDS
        target = plan + merges_at + merge * MERGE.WORDS
        tl.store(target + MERGE.Q_START, tl.load(source + RECORD.Q_START, cut), cut)
        tl.store(target + MERGE.Q_LEN, tl.load(source + RECORD.Q_LEN, cut), cut)
        tl.store(target + MERGE.FIRST_ROW, tl.load(source + RECORD.FIRST_ROW, cut), cut)
        tl.store(target + MERGE.FIRST_PART, part_stop - parts, cut)
        tl.store(target + MERGE.PARTS, parts, cut)

    # Jobs below `records` copy a record that stays whole. The others each write a part.
    word = tl.arange(0, 32)[None, :]
    for first in range(tl.program_id(0) * BLOCK, records + added + merges, tl.num_programs(0) * BLOCK):
        job = first + tl.arange(0, BLOCK)
        part = job - records
        whole = part < 0
        owner = tl.zeros([BLOCK], tl.int32)
        wanted = job < records + added + merges
        for others in range(0, tl.where(merges > 0, workers, 0), 16):
            other = others + tl.arange(0, 16)
            owner += tl.sum((tl.gather(part_stop, other, 0)[:, None] <= part[None, :]).to(tl.int32), 0)
            replaced = tl.gather(tl.where(cut, late, -1), other, 0)[:, None] == job[None, :]
            wanted &= tl.sum(replaced.to(tl.int32), 0) == 0
        owner = tl.where(wanted, owner, 0)
        record = tl.where(whole, job, tl.gather(late, owner, 0))
        its_merge = tl.gather(merge, owner, 0)
        its_tail = tl.gather(tail, owner, 0)
        its_pieces = tl.maximum(tl.gather(pieces, owner, 0), 1)

        # Piece -1 is the head. The first `spare` pieces take a step more than the others.
        piece = part - tl.gather(part_stop - parts, owner, 0) - 1
        head = tl.load(steps + record, wanted, other=0) - its_tail
        spare = its_tail % its_pieces
        size = its_tail // its_pieces
        first_step = tl.where(piece < 0, 0, head + piece * size + tl.minimum(piece, spare))
        length = tl.where(piece < 0, head, size + (piece < spare).to(tl.int32))
        place = tl.where(piece < 0, record, long + part - its_merge - 1)
        place = tl.where(whole, tl.where(job < long, job, job + added), place)

        copied = wanted[:, None] & (word < RECORD.BASE + 2)
        draft = drafts + tl.load(order + record, wanted, other=0) * RECORD.WORDS
        words = tl.load(draft[:, None] + word, copied)
        changed = tl.where(word == RECORD.FIRST_STEP, first_step[:, None], words)
        changed = tl.where(word == RECORD.STEPS, length[:, None], changed)
        changed = tl.where(word == RECORD.PART, part[:, None], changed)
        changed = tl.where(word == RECORD.MERGE, its_merge[:, None], changed)
        words = tl.where(whole[:, None], words, changed)
        tl.store(plan + HEADER.WORDS + place[:, None] * RECORD.WORDS + word, words, copied)
