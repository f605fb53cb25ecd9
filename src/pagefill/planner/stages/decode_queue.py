"""Decides which records go to the decode queue, and how many workers start there.

A *lone* record is its request's only row tile, as in decoding. No other shares its keys, so it runs at the
speed of memory, while the rest run at that of the tensor cores. One after the other, each kind would leave
the other's resource idle. So some workers take the lone records while the others take the rest.
"""

import triton.language as tl

from pagefill.jit.triton_language import clip, constants, inline
from pagefill.planner.stages.balance import COST, tally
from pagefill.planner.stages.ranges import seen_by_any, walk
from pagefill.planner.stages.words import FAR, REQUEST

SHARE = constants(
    LONE=4,  # lone records must be 1 / LONE of the work, or overlap gains less than balance loses
    REST=8,  # and the others 1 / REST
    LONGEST=3,  # side records are never cut, so none may exceed 1 / LONGEST of the mean load
)


@inline
def decode_limit(
    requests: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    workers: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    tile_keys: tl.tensor,
    causal: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sinks: tl.tensor,
) -> tl.tensor:
    """The most steps of a lone record that goes aside; 0 if none should. Middle queries stand for all."""
    lone = tl.zeros([], tl.int64)
    rest = tl.zeros([], tl.int64)
    rest_tiles = tl.zeros([], tl.int64)
    for first in range(0, count, 128):
        b = first + tl.arange(0, 128).to(tl.int64)
        q_len = tl.load(requests + b * REQUEST.WORDS + REQUEST.Q_LEN, b < count, other=0).to(tl.int32)
        kv_len = tl.load(requests + b * REQUEST.WORDS + REQUEST.KV_LEN, b < count, other=0).to(tl.int32)
        middle = tl.maximum(kv_len - 1 - q_len // 2, 0)
        sink_stop, start, stop = seen_by_any(middle, middle, kv_len, causal, left, right, sinks)
        steps, _, _ = walk(sink_stop, start, stop, tile_keys)
        tiles = tl.cdiv(q_len * group, tile_rows).to(tl.int64)
        work = tiles * (steps + COST.ITEM)
        lone += tl.sum(tl.where(tiles == 1, work, 0), 0)
        rest += tl.sum(tl.where(tiles > 1, work, 0), 0)
        rest_tiles += tl.sum(tl.where(tiles > 1, tiles, 0), 0)
    total = lone + rest
    # With fewer items than workers, the rest leave room for the lone records as it is.
    pays = (lone * SHARE.LONE >= total) & (rest * SHARE.REST >= total) & (rest_tiles * heads >= workers)
    return tl.where(pays, total * heads // (workers * SHARE.LONGEST), 0)


@inline
def survey_decodes(
    ranking: tl.tensor, tiles: tl.tensor, main: tl.tensor, main_load: tl.tensor, workers: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many records follow the `main` ones in `ranking`, their load, and the workers that start there."""
    records, total = tally(ranking + main, tiles - main, 1 - FAR)
    load = total + records.to(tl.int64) * (FAR + COST.ITEM)
    # An eighth under their share, so that the shortest are left over to fill the main queue's gaps.
    share = (load * workers * 7 // (8 * tl.maximum(load + main_load, 1)) + 1).to(tl.int32)
    return records, load, tl.where(records > 0, clip(share, 0, workers - 1), 0)
