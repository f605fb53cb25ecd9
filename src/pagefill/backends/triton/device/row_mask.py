"""Which keys each row sees. Without a rule it follows from positions; with one, the plan has it."""

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.rows import Item, PackedRows, key_field
from pagefill.jit.triton_language import jit, pointer, within
from pagefill.planner.stages.args import HEADER, RECORD, ROW_MASK


@jit
def row_masks_of(a: Args, token: tl.tensor) -> tl.tensor:
    plan = pointer(a.plan, tl.int32, 16)
    return plan + tl.load(plan + HEADER.ROW_MASKS_AT) + token * ROW_MASK.WORDS


@jit
def row_positions(a: Args, item: Item, rows: PackedRows, B: tl.constexpr) -> tl.tensor:
    if B.rule == "tree_mask":
        position = tl.load(row_masks_of(a, rows.token) + ROW_MASK.POSITION)
    else:
        position = item.kv_len - item.q_len + rows.index
    return position


@jit
def key_positions(a: Args, item: Item, tile: tl.tensor, B: tl.constexpr) -> tl.tensor:
    position = tile * B.tile_keys + tl.arange(0, B.tile_keys)
    if B.rule == "tree_mask":
        index = position - (item.kv_len - item.q_len)
        new = within(index, 0, item.q_len)
        in_tree = tl.load(row_masks_of(a, item.q_start + index) + ROW_MASK.POSITION, new)
        position = tl.where(new, in_tree, position)
    return position


@jit
def tile_mask(
    a: Args, item: Item, rows: PackedRows, tile: tl.tensor, B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`[rows, keys]`: whether each row sees each key of a tile. And `[keys]`: which can be loaded."""
    first = tile * B.tile_keys
    offset = tl.arange(0, B.tile_keys)
    if B.rule == "none" and not B.features.window:
        mask = offset[None, :] < (row_stops(a, item, rows, B) - first)[:, None]
    else:
        words = tl.zeros([B.tile_rows, B.tile_keys], tl.int32)
        seen_words = tl.zeros_like(offset)
        for nth in tl.static_range((B.tile_keys + 31) // 32):
            word = seen_from(a, item, rows, first + 32 * nth, B)
            words = tl.where(offset[None, :] // 32 == nth, word[:, None], words)
            if B.rule != "none":
                seen_words = tl.where(offset // 32 == nth, tl.reduce_or(word, 0), seen_words)
        bit = 1 << offset % 32
        mask = (words & bit[None, :]) != 0
        seen = (seen_words & bit) != 0
    if B.rule == "none":
        seen = first + offset < key_field(item, RECORD.SEEN_STOP)
        if B.features.window:
            seen &= first + offset >= key_field(item, RECORD.SEEN_START)
            seen |= first + offset < key_field(item, RECORD.SINK_STOP)
    return mask, seen


@jit
def row_stops(a: Args, item: Item, rows: PackedRows, B: tl.constexpr) -> tl.tensor:
    """Without a rule or a window, a row sees the keys before this."""
    return row_positions(a, item, rows, B) + 1 if B.causal else tl.zeros_like(rows.index) + item.kv_len


@jit
def seen_from(a: Args, item: Item, rows: PackedRows, first: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A word for each row, with bit i set if it sees key `first + i`."""
    if B.rule == "none":
        position = row_positions(a, item, rows, B)
        stop = row_stops(a, item, rows, B)
        window_start = tl.maximum(position, 0) - a.left
        window_stop = tl.minimum(stop, position + 1 + a.right)
        word = bits_between(window_start, window_stop, first)
        word |= bits_below(tl.minimum(stop, a.sink_tokens), first)
    else:
        row_mask = row_masks_of(a, rows.token)
        word = bits_between(tl.load(row_mask + ROW_MASK.START), tl.load(row_mask + ROW_MASK.STOP), first)
        if B.features.window:
            sink_start = tl.load(row_mask + ROW_MASK.SINK_START)
            sink_stop = tl.load(row_mask + ROW_MASK.SINK_STOP)
            word |= bits_between(sink_start, sink_stop, first)
        if B.rule != "key_ranges":
            plan = pointer(a.plan, tl.int32, 16)
            bits = plan + tl.load(plan + HEADER.BITS_AT) + tl.load(row_mask + ROW_MASK.OFFSET)
            word_index = first // 32
            word_start = tl.load(row_mask + ROW_MASK.WORD_START)
            word_stop = tl.load(row_mask + ROW_MASK.WORD_STOP)
            kept = within(word_index, word_start, word_stop)
            word |= tl.load(bits + word_index, kept, other=0) >> (first % 32 if B.tile_keys < 32 else 0)
    return word


@jit
def bits_below(stop: tl.tensor, first: tl.tensor) -> tl.tensor:
    count = tl.maximum(stop, first) - first
    return tl.where(count < 32, ~(-1 << (count & 31)), -1)


@jit
def bits_between(start: tl.tensor, stop: tl.tensor, first: tl.tensor) -> tl.tensor:
    return bits_below(stop, first) & ~bits_below(start, first)
