"""Finds a tile's keys in the cache and loads them.

The planner has checked only the entries that are seen, and any other memory may hold NaN. So where a tile is
masked, `seen` says which of its keys some row sees, and the rest are zeros. For an unmasked tile it is None.
"""

from typing import NamedTuple

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.rows import Item, operand
from pagefill.jit.tensors import Numbers, Pool
from pagefill.jit.triton_language import jit, number_at, pointer, stride


class KeyLocations(NamedTuple):
    """A key lies `within` rows after its run's first, which is at `row` of `page`.

    A run is GRAIN keys that are adjacent in the cache, and so share one look-up in the table.
    """

    page: tl.tensor
    row: tl.tensor
    within: tl.tensor


@jit
def run_starts(tile: tl.tensor, GRAIN: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """The first key of each key's run; a scalar if the tile is one run."""
    key = tl.cast(tile * B.tile_keys, tl.uint32)
    if B.tile_keys > GRAIN:
        key += (tl.arange(0, B.tile_keys) // GRAIN * GRAIN).to(tl.uint32)
    return key


@jit
def look_up(
    a: Args, item: Item, tile: tl.tensor, wanted: tl.tensor, GRAIN: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    """The table's entry for each run."""
    key = run_starts(tile, GRAIN, B)
    if B.form == "varlen":
        entry = item.base.to(tl.uint32) + key
    else:
        index = key if B.form == "token_table" else key // B.page_size
        start = pointer(a.entries.data, tl.int8, 4) + item.base * a.entries.size
        source = start + index.to(tl.int64) * tl.cast(a.entries.step, tl.int64)
        entry = tl.load(source.to(tl.pointer_type(tl.uint32)), wanted, other=0)
    return entry


@jit
def locate(a: Args, tile: tl.tensor, entry: tl.tensor, GRAIN: tl.constexpr, B: tl.constexpr) -> KeyLocations:
    if B.form == "token_table" or B.form == "varlen":
        page, row = entry // B.page_size, entry % B.page_size
    else:
        page, row = entry, run_starts(tile, GRAIN, B) % B.page_size
    # In bounds even if the table has changed since it was planned.
    page = tl.minimum(page, tl.cast(a.pages - (GRAIN if B.page_size == 1 else 1), tl.uint32))
    return KeyLocations(page.to(tl.int32), row.to(tl.int32), tl.arange(0, B.tile_keys) % GRAIN)


@jit
def head_pointer(pool: Pool, item: Item, B: tl.constexpr) -> tl.tensor:
    start = pointer(pool.data, B.kv_type, B.alignment)
    return start + stride(item.head.to(tl.int64) * pool.head, B.kv_type, B.alignment)


@jit
def page_offset(pool: Pool, page: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """The one product that needs 64 bits. With unsigned factors it is one instruction."""
    step = stride(tl.cast(pool.page, B.index_type), B.kv_type, B.alignment)
    return page.to(tl.uint32).to(tl.int64) * step.to(tl.int64)


@jit
def pointers(
    pool: Pool,
    item: Item,
    page: tl.tensor,
    row: tl.tensor,
    within: tl.tensor,
    across: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    """`[keys, channels]`, from offsets in a page. What all tiles share comes first, to leave the loop."""
    shared = head_pointer(pool, item, B) + (within.to(tl.int64)[:, None] + across[None, :])
    own = page_offset(pool, page, B) + row.to(tl.int64)
    return shared + (own[:, None] if len(own.shape) == 1 else own)


@jit
def linear_pointers(
    pool: Pool, item: Item, locations: KeyLocations, channel: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    step = stride(tl.cast(pool.page if B.page_size == 1 else pool.row, B.index_type), B.kv_type, B.alignment)
    return pointers(pool, item, locations.page, locations.row * step, locations.within * step, channel, B)


@jit
def load_tile(source: tl.tensor, inside: tl.tensor, seen: tl.tensor) -> tl.tensor:
    wanted = inside[None, :]
    if seen is not None:
        wanted &= seen[:, None]
    return tl.load(source, wanted, other=0.0)


@jit
def load_keys(
    a: Args,
    item: Item,
    locations: KeyLocations,
    seen: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """`[keys, WIDTH]`, from channel `FIRST` on."""
    X: tl.constexpr = B.vector
    channel = FIRST + tl.arange(0, WIDTH)
    if B.packed_channels > 0:
        keys = load_packed(a, item, locations, seen, channel, B.packed_channels > FIRST, B)
    elif B.vectorized:
        across = (channel // X).to(tl.int64) * (B.page_size * X) + channel % X
        row = locations.row.to(B.index_type) * X
        source = pointers(a.k, item, locations.page, row, locations.within * X, across, B)
    else:
        source = linear_pointers(a.k, item, locations, channel, B)
    if B.packed_channels == 0:
        keys = operand(load_tile(source, channel < B.head_size, seen), B)
    return keys


@jit
def load_packed(
    a: Args,
    item: Item,
    locations: KeyLocations,
    seen: tl.tensor,
    channel: tl.tensor,
    QUANTISED: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """The real values of whole blocks of a packed cache's quantised channels, or of all its plain ones."""
    BLOCKS: tl.constexpr = channel.shape[0] // B.scale_block
    if QUANTISED:
        stored = operand(load_tile(linear_pointers(a.k, item, locations, channel, B), channel >= 0, seen), B)
        byte = B.packed_channels + 4 * (tl.min(channel.reshape(BLOCKS, B.scale_block), 1) // B.scale_block)
        scales = linear_pointers(a.k, item, locations, byte, B).to(tl.pointer_type(tl.float32))
        blocks = stored.to(tl.float32).reshape(B.tile_keys, BLOCKS, B.scale_block)
        values = (blocks * load_tile(scales, byte >= 0, seen)[:, :, None]).reshape(stored.shape)
    else:
        byte = B.packed_channels + 4 * (B.packed_channels // B.scale_block) + tl.arange(0, 1)
        first = linear_pointers(a.k, item, locations, byte, B).to(tl.pointer_type(tl.bfloat16))
        values = load_tile(first + (channel - B.packed_channels)[None, :], channel < B.head_size, seen)
    return values.to(B.dot_type)


@jit
def load_values(
    a: Args, item: Item, locations: KeyLocations, seen: tl.tensor, column: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    """`[keys, columns]`"""
    X: tl.constexpr = B.vector
    inside = column < B.value_size
    if B.packed_channels > 0:
        values = load_packed(a, item, locations, seen, column, True, B)
    elif not B.vectorized:
        source = linear_pointers(a.v, item, locations, column, B)
        values = operand(load_tile(source, inside, seen), B)
    elif B.grain % X == 0 and seen is not None:
        values = load_whole_vectors(a, item, locations, seen, column, B)
    else:
        if B.grain % X == 0:  # spelled so that the compiler sees the keys of a vector to be adjacent
            key = tl.arange(0, B.tile_keys)
            row = locations.row
            within = key // X % (B.grain // X) * (X * B.value_size) + key % X
        else:
            row = (locations.row + locations.within) // X * X
            within = (locations.row + locations.within) % X
        row = row.to(B.index_type) * B.value_size
        source = pointers(a.v, item, locations.page, row, within, column * X, B)
        values = operand(load_tile(source, inside, seen), B)
    return values


@jit
def load_whole_vectors(
    a: Args, item: Item, locations: KeyLocations, seen: tl.tensor, column: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    """A mask by key would break up the loads, so a vector of V comes whole if any of its keys is seen."""
    X: tl.constexpr = B.vector
    slot = tl.where(seen, locations.page * B.page_size + locations.row, -1)
    slot = tl.max(slot.reshape(B.tile_keys // X, X), 1)
    row = (slot % B.page_size // X).to(B.index_type)
    starts = (
        head_pointer(a.v, item, B)
        + page_offset(a.v, slot // B.page_size, B)
        + (row * (B.value_size * X)).to(tl.int64)
    )
    source = starts[:, None, None] + (column[:, None] * X + tl.arange(0, X)[None, :])[None, :, :]
    wanted = (slot >= 0)[:, None, None] & (column < B.value_size)[None, :, None]
    vectors = tl.load(source, wanted, other=0.0)
    values = vectors.permute(0, 2, 1).reshape(B.tile_keys, B.value_width)
    BITS: tl.constexpr = tl.int8 if X == 16 else tl.int16 if X == 8 else tl.int32
    bits = values.to(BITS, bitcast=True)
    bits = tl.where(seen[:, None], bits, tl.zeros_like(bits))
    return operand(bits.to(B.kv_type, bitcast=True), B)


@jit
def load_scales(
    scales: Numbers, item: Item, locations: KeyLocations, seen: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    """`[keys]`, for scales by page or token."""
    if B.page_size == 1:
        source = number_at(scales, locations.page + locations.within, 0, item.head)
    else:
        source = number_at(scales, locations.page, locations.row + locations.within, item.head)
    return tl.load(source) if seen is None else tl.load(source, seen, other=0.0)
