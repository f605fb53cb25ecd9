"""Which keys each row sees. Without a rule it follows from positions; with one, the plan has it."""

import triton.language as tl

from pagefill.backends.triton.device.args import Args, pointer
from pagefill.backends.triton.device.rows import Item, Packed
from pagefill.jit.triton_language import inline, within
from pagefill.planner.stages.words import HEADER, RECORD, ROW_MASK


@inline
def row_masks_of(a: Args, token: tl.tensor) -> tl.tensor:
    plan = pointer(a.plan, tl.int32, 16)
    return plan + tl.load(plan + HEADER.ROW_MASKS_AT) + token * ROW_MASK.WORDS


@inline
def row_positions(a: Args, item: Item, rows: Packed, B: tl.constexpr) -> tl.tensor:
    if B.rule == "tree_mask":
        position = tl.load(row_masks_of(a, rows.token) + ROW_MASK.POSITION)
    else:
        position = item.kv_len - item.q_len + rows.place
    return position


@inline
def key_positions(a: Args, item: Item, tile: tl.tensor, B: tl.constexpr) -> tl.tensor:
    position = tile * B.tile_keys + tl.arange(0, B.tile_keys)
    if B.rule == "tree_mask":
        place = position - (item.kv_len - item.q_len)
        new = within(place, 0, item.q_len)
        position = tl.where(
            new, tl.load(row_masks_of(a, item.q_start + place) + ROW_MASK.POSITION, new), position
        )
    return position


@inline
def look(a: Args, item: Item, rows: Packed, tile: tl.tensor, B: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`[rows, keys]`: whether each row sees each key of a tile. And `[keys]`: which can be loaded."""
    first, offset = tile * B.tile_keys, tl.arange(0, B.tile_keys)
    if B.rule == "none" and not B.windowed:
        sees = offset[None, :] < (row_stops(a, item, rows, B) - first)[:, None]
    else:
        words, joint = tl.zeros([B.tile_rows, B.tile_keys], tl.int32), tl.zeros_like(offset)
        for nth in tl.static_range((B.tile_keys + 31) // 32):
            word = seen_from(a, item, rows, first + 32 * nth, B)
            words = tl.where(offset[None, :] // 32 == nth, word[:, None], words)
            if B.rule != "none":
                joint = tl.where(offset // 32 == nth, tl.reduce_or(word, 0), joint)
        bit = 1 << offset % 32
        sees, seen = (words & bit[None, :]) != 0, (joint & bit) != 0
    if B.rule == "none":
        seen = first + offset < tl.load(item.record + RECORD.SEEN_STOP)
        if B.windowed:
            seen &= first + offset >= tl.load(item.record + RECORD.SEEN_START)
            seen |= first + offset < tl.load(item.record + RECORD.SINK_STOP)
    return sees, seen


@inline
def row_stops(a: Args, item: Item, rows: Packed, B: tl.constexpr) -> tl.tensor:
    """Without a rule or a window, a row sees the keys before this."""
    return row_positions(a, item, rows, B) + 1 if B.causal else tl.zeros_like(rows.place) + item.kv_len


@inline
def seen_from(a: Args, item: Item, rows: Packed, first: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A word for each row, with bit i set if it sees key `first + i`."""
    if B.rule == "none":
        position, stop = row_positions(a, item, rows, B), row_stops(a, item, rows, B)
        word = bits_between(tl.maximum(position, 0) - a.left, tl.minimum(stop, position + 1 + a.right), first)
        word |= bits_below(tl.minimum(stop, a.sink_tokens), first)
    else:
        row_mask = row_masks_of(a, rows.token)
        word = bits_between(tl.load(row_mask + ROW_MASK.START), tl.load(row_mask + ROW_MASK.STOP), first)
        if B.windowed:
            word |= bits_between(
                tl.load(row_mask + ROW_MASK.SINK_START), tl.load(row_mask + ROW_MASK.SINK_STOP), first
            )
        if B.rule != "key_ranges":
            plan = pointer(a.plan, tl.int32, 16)
            bits = plan + tl.load(plan + HEADER.BITS_AT) + tl.load(row_mask + ROW_MASK.OFFSET)
            kept = within(
                first // 32, tl.load(row_mask + ROW_MASK.WORD_START), tl.load(row_mask + ROW_MASK.WORD_STOP)
            )
            word |= tl.load(bits + first // 32, kept, other=0) >> (first % 32 if B.tile_keys < 32 else 0)
    return word


@inline
def bits_below(stop: tl.tensor, first: tl.tensor) -> tl.tensor:
    count = tl.maximum(stop, first) - first
    return tl.where(count < 32, ~(-1 << (count & 31)), -1)


@inline
def bits_between(start: tl.tensor, stop: tl.tensor, first: tl.tensor) -> tl.tensor:
    return bits_below(stop, first) & ~bits_below(start, first)
