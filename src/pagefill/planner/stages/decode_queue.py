"""Decides which records go to the decode queue, and how many workers start there.

A *decode* here is any record that is its request's only row tile. No other shares its keys, so it runs at the
speed of memory, while the rest run at that of the tensor cores. One after the other, each kind would leave
the other's resource idle. So some workers take the decodes while the others take the rest.
"""

import triton.language as tl

from pagefill.jit.triton_language import clip, constants, jit
from pagefill.kv.spans import FAR
from pagefill.planner.stages.args import RECORD, Args, words_at
from pagefill.planner.stages.balance import COST, tally

SHARE = constants(
    DECODES=4,  # they must be 1 / DECODES of the work, or overlap gains less than balance loses
    REST=8,  # and the others 1 / REST
    LONGEST=3,  # those in the decode queue are never split, so none may exceed 1 / LONGEST of the mean
)


@jit
def steps_and_kind(a: Args, tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each tile's steps, whether it is a decode, and whether it is one of the rest."""
    steps = tl.load(words_at(a, a.layout.ranking_at) + tile, tile < tiles, other=0)
    q_len = tl.load(words_at(a, a.layout.drafts_at) + tile * RECORD.WORDS + RECORD.Q_LEN, steps > 0)
    return (
        steps,
        (steps > 0) & (q_len * a.group <= a.tile_rows),
        (steps > 0) & (q_len * a.group > a.tile_rows),
    )


@jit
def demote_decodes(a: Args, tiles: tl.tensor, B: tl.constexpr) -> None:
    """If a decode queue pays, rank its records FAR lower."""
    decode_work, rest_work = tl.zeros([B.block], tl.int64), tl.zeros([B.block], tl.int64)
    rest_tiles = tl.zeros([B.block], tl.int32)
    for first in range(0, tiles, B.block):
        steps, is_decode, is_rest = steps_and_kind(a, tiles, first + tl.arange(0, B.block))
        decode_work += tl.where(is_decode, steps + COST.ITEM, 0)
        rest_work += tl.where(is_rest, steps + COST.ITEM, 0)
        rest_tiles += is_rest.to(tl.int32)
    if tl.sum(rest_tiles, 0) * a.heads >= a.workers:  # with fewer, they leave room for the decodes as it is
        decodes, rest = tl.sum(decode_work, 0), tl.sum(rest_work, 0)
        total = decodes + rest
        if (decodes * SHARE.DECODES >= total) & (rest * SHARE.REST >= total):
            limit = total * a.heads // (a.workers * SHARE.LONGEST)
            for first in range(0, tiles, B.block):
                tile = first + tl.arange(0, B.block)
                steps, is_decode, _ = steps_and_kind(a, tiles, tile)
                tl.debug_barrier()
                tl.store(words_at(a, a.layout.ranking_at) + tile, steps - FAR, is_decode & (steps <= limit))


@jit
def survey_decodes(
    a: Args,
    ranking: tl.tensor,
    tiles: tl.tensor,
    main: tl.tensor,
    main_load: tl.tensor,
    has_groups: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many records follow the `main` ones in `ranking`, their load, and the workers that start there."""
    records, load, workers = main * 0, main_load * 0, main * 0
    if tl.load(ranking + main, main < tiles, other=-FAR) > -FAR:
        records, total = tally(ranking + main, tiles - main, 1 - FAR)
        load = total + records.to(tl.int64) * (FAR + COST.ITEM)
        # An eighth under their share, so that the shortest are left over to fill the main queue's gaps.
        # The records of a shared prefix leave wider gaps, and want memory too.
        eighths = tl.where(has_groups, 5, 7)
        workers = clip(
            (load * a.workers * eighths // (8 * (load + main_load)) + 1).to(tl.int32), 0, a.workers - 1
        )
        workers = tl.minimum(workers, records * a.heads)  # so that each has a first item
    return records, load, workers
