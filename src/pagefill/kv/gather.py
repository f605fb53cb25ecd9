"""Copies a layer's K and V out of any cache layout into contiguous rows, in one kernel."""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, Bytes, Struct
from pagefill.jit.tensors import Column, Pool, column
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import anywhere, jit, pointer, read, within
from pagefill.kv import packed
from pagefill.kv.addressing import Side, addresses, side_of
from pagefill.kv.elements import Format, format_of, widen
from pagefill.spec.cache import VECTOR_BYTES, Cache

_TILE_BYTES = 8192
"""Of each of K and V. With four warps, a thread has four 16-byte loads of each in flight."""
_MAX_ROWS = 256


class _Args(Struct):
    k: Pool
    v: Pool
    k_out: Bytes
    v_out: Bytes
    slots: Column
    starts: Column
    rows: I32
    requests: I32
    pool: I32


class _Build(NamedTuple):
    k: Side
    v: Side | None
    heads: int
    source: Format
    target: Format
    tile: int


class Index(NamedTuple):
    """Row r comes from `slots[r]`, if r is below `stop`. A good slot is below `pool`."""

    slots: Column
    stop: tl.tensor
    pool: tl.tensor


def gather_rows(
    cache: Cache,
    k: torch.Tensor,
    v: torch.Tensor | None,
    slots: torch.Tensor,
    starts: torch.Tensor,
    k_out: torch.Tensor,
    v_out: torch.Tensor | None,
) -> None:
    """As `on_cpu.gather_rows`."""
    if cache.packed is not None:
        return packed.gather_rows(cache, k, slots, k_out)
    k_side, k_pool = side_of(cache, k, is_v=False)
    v_side, v_pool = (None, k_pool) if v is None else side_of(cache, v, is_v=True)
    tile = min(max(_TILE_BYTES // (max(k_side.padded, (v_side or k_side).padded) * k.itemsize), 1), _MAX_ROWS)
    if cache.layout == "vectorized":
        tile = max(tile, VECTOR_BYTES // k.itemsize)
    build = _Build(k_side, v_side, cache.heads, format_of(cache.dtype), format_of(k_out.dtype), tile)
    outs = k_out.data_ptr(), 0 if v_out is None else v_out.data_ptr()
    a = _Args(k_pool, v_pool, *outs, column(slots), column(starts), len(slots), len(starts) - 1, cache.slots)
    if a.rows:
        variant(copy_lines, build)(k.get_device(), -(-a.rows // tile) * cache.heads, a)


@jit
def copy_lines(a: _Args, B: tl.constexpr, AMD: tl.constexpr) -> None:
    """A program moves `B.tile` lines of K and of V, where a line is one head of one token."""
    first = (tl.program_id(0) // B.heads).to(tl.int64) * B.tile
    part = tl.program_id(0) % B.heads
    stop = _rows_in_use(a, first + B.tile)
    if first >= stop:
        return
    index = Index(a.slots, stop, a.pool)

    # Lines are taken in the order that the cache has them: a token's heads, or a head's tokens.
    if B.k.order == "linear":
        line = part * B.tile + tl.arange(0, B.tile)
        row, head = first + line // B.heads, line % B.heads
    else:
        row, head = first + tl.arange(0, B.tile), part + tl.zeros([B.tile], tl.int32)
    slot = slot_of(index, row)

    # All loads come before any store, so that they are in flight together.
    k_bits = _load_lines(a.k, slot, head, B.k, B.source)
    if B.v is not None and B.v.order == "linear":
        v_bits = _load_lines(a.v, slot, head, B.v, B.source)
    elif B.v is not None:
        leads = _leads(index, row, slot, 128 // B.source.width)
        v_bits, v_row, v_wanted, leads = _load_vectors(a.v, index, first, part, leads, B.v)

    _store_lines(a.k_out, k_bits, row * B.heads + head, row < stop, B.k, B)
    if B.v is not None and B.v.order == "linear":
        _store_lines(a.v_out, v_bits, row * B.heads + head, row < stop, B.v, B)
    elif B.v is not None:
        _store_lines(a.v_out, v_bits, v_row * B.heads + part, v_wanted, B.v, B)
        while anywhere(leads):  # only where requests meet, or tokens are scattered
            v_bits, v_row, v_wanted, leads = _load_vectors(a.v, index, first, part, leads, B.v)
            _store_lines(a.v_out, v_bits, v_row * B.heads + part, v_wanted, B.v, B)
            if AMD:  # or LLVM lets the masked lanes go on to the next round by themselves
                tl.debug_barrier()
        nans = tl.full([B.tile, B.v.padded], B.source.nan, k_bits.dtype)
        _store_lines(a.v_out, nans, row * B.heads + head, (row < stop) & (slot < 0), B.v, B)


@jit
def _rows_in_use(a: _Args, wanted: tl.tensor) -> tl.tensor:
    """Where the last request ends, or some row from `wanted` on that is not past there."""
    stop = read(a.starts, a.requests, a.requests >= 0)
    if stop < wanted:  # a caller's own starts may end too low, which must not harm the earlier requests
        for block in range(0, a.requests + 1, 512):
            request = block + tl.arange(0, 512)
            start = read(a.starts, request, request <= a.requests)
            stop = tl.maximum(stop, tl.max(tl.where(start <= a.rows, start, 0), 0))
    return tl.minimum(stop, a.rows)


@jit
def slot_of(index: Index, row: tl.tensor) -> tl.tensor:
    """The slot that each row comes from, or -1 if that is none of the pool's or the row is not in use."""
    used = within(row, 0, index.stop)
    slot = read(index.slots, row, used)
    return tl.where(used & within(slot, 0, index.pool), slot, -1).to(tl.int32)


@jit
def _load_lines(
    pool: Pool, slot: tl.tensor, head: tl.tensor, SIDE: tl.constexpr, SOURCE: tl.constexpr
) -> tl.tensor:
    """`[lines, channels]`, with NaN for slot -1."""
    if SIDE.order == "linear":
        slot, head, channel = slot[:, None], head[:, None], tl.arange(0, SIDE.padded)[None, :]
    else:  # in the order of memory, [vectors, lines, X], so that a warp reads adjacent bytes
        X: tl.constexpr = 128 // SOURCE.width
        slot, head = slot[None, :, None], head[None, :, None]
        channel = tl.arange(0, SIDE.padded // X)[:, None, None] * X + tl.arange(0, X)[None, None, :]
    wanted = (slot >= 0) & (channel < SIDE.size)
    source = addresses(pool, slot, head, channel, SIDE)
    if SOURCE.nan == -1:
        bits = tl.load(source, wanted, -1)
    else:  # Triton packs a narrow filler into words with its sign extended, which spoils other negative ones
        bits = tl.load(source, wanted, 0) | tl.where(slot < 0, SOURCE.nan, 0).to(SIDE.bits)
    if SIDE.order != "linear":
        bits = bits.permute(1, 0, 2).reshape(bits.shape[1], SIDE.padded)
    return bits


@jit
def _leads(index: Index, row: tl.tensor, slot: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """`[groups, X]`: which rows do not simply go on, in the same vector of V, from the row before.

    A vector holds X tokens, and requests start at any row. So each lead fetches its whole vector, for all the
    rows that it serves, those of the next tile too. Inside a request, a group of X rows has one lead.
    """
    leads = (slot >= 0) & ((slot % X == 0) | (slot_of(index, row - 1) != slot - 1))
    return leads.reshape(row.shape[0] // X, X)


@jit
def _load_vectors(
    pool: Pool, index: Index, first: tl.tensor, head: tl.tensor, leads: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Serve each group's first lead: `[lines, channels]`, their rows, which are wanted, the leads left."""
    GROUPS: tl.constexpr = leads.shape[0]
    X: tl.constexpr = leads.shape[1]
    lane = tl.arange(0, X)[None, :]
    place = tl.min(tl.where(leads, lane, X), 1)[:, None]
    lead = tl.where(place < X, first + tl.arange(0, GROUPS)[:, None] * X + place, -1)
    lead_slot = slot_of(index, lead)
    found = lead_slot >= 0
    slot = tl.where(found, lead_slot, 0) // X * X + lane

    channel = tl.arange(0, SIDE.padded)[None, :, None]
    source = addresses(pool, slot[:, None, :], head, channel, SIDE)
    bits = tl.load(source, found[:, :, None] & (channel < SIDE.size))
    row = lead + slot - lead_slot
    wanted = found & (slot_of(index, row) == slot)
    lines = bits.permute(0, 2, 1).reshape(GROUPS * X, SIDE.padded)
    return lines, row.reshape(GROUPS * X), wanted.reshape(GROUPS * X), leads & (lane > place)


@jit
def _store_lines(
    out: tl.tensor, bits: tl.tensor, line: tl.tensor, wanted: tl.tensor, SIDE: tl.constexpr, B: tl.constexpr
) -> None:
    if B.target.width > B.source.width:
        bits = widen(bits, B.source, B.target)
    channel = tl.arange(0, SIDE.padded)[None, :]
    target = pointer(out, bits.dtype, 16) + line[:, None] * SIDE.size + channel
    tl.store(target, bits, wanted[:, None] & (channel < SIDE.size))
