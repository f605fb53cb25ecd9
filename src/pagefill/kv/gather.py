"""Copies a layer's K and V out of any cache layout into contiguous rows, in one kernel."""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from pagefill.jit.triton_launcher import Launcher, Series
from pagefill.kv.addressing import offsets, sides
from pagefill.kv.elements import format_of, widen
from pagefill.spec.cache import VECTOR_BYTES, Cache, as_bits

_TILE_BYTES = 8192
"""Of each of K and V. With four warps, a thread has four 16-byte loads of each in flight."""
_MAX_ROWS = 256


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
    row_copier(cache, v is not None, slots, starts, k_out.dtype)(k, v, k_out, v_out)


def row_copier(
    cache: Cache, has_v: bool, slots: torch.Tensor, starts: torch.Tensor, dtype: torch.dtype
) -> Callable[..., None]:
    """As `on_cpu.row_copier`."""
    rows = slots.shape[0]
    if rows == 0:
        return lambda *_: None
    tile, geometry = _geometry(cache, has_v, dtype)
    return Series(
        _launch, -(-rows // tile) * cache.heads, as_bits,
        slots, slots.stride(0), rows, starts, starts.stride(0), starts.shape[0] - 1, *geometry, tile,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _geometry(cache: Cache, has_v: bool, dtype: torch.dtype) -> tuple[int, tuple[object, ...]]:
    """The kernel's `TILE`, and its arguments from `pool` to `TARGET`."""
    k_side, k_steps, v_side, v_steps = sides(cache)
    widest = max(k_side.padded, v_side.padded) if has_v else k_side.padded
    tile = min(max(_TILE_BYTES // (widest * cache.dtype.itemsize), 1), _MAX_ROWS)
    if cache.layout == "vectorized":
        tile = max(tile, VECTOR_BYTES // cache.dtype.itemsize)
    formats = format_of(cache.dtype), format_of(dtype)
    return tile, (cache.slots, k_steps, v_steps, k_side, v_side, cache.heads, *formats)


@triton.jit(do_not_specialize=["slots", "slots_step", "rows", "starts", "starts_step", "requests", "pool"])
def _gather(
    k, v, k_out, v_out,
    slots, slots_step: tl.int64, rows, starts, starts_step: tl.int64, requests, pool, k_steps, v_steps,
    K: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A program moves `TILE` lines of K and of V, where a line is one head of one token."""
    first = (tl.program_id(0) // HEADS).to(tl.int64) * TILE
    part = tl.program_id(0) % HEADS
    stop = _rows_in_use(starts, starts_step, requests, rows, first + TILE)
    if first >= stop:
        return
    index = (slots, slots_step, stop, pool)

    # Lines are taken in the order that the cache has them: a token's heads, or a head's tokens.
    if K.order == "linear":
        line = part * TILE + tl.arange(0, TILE)
        row, head = first + line // HEADS, line % HEADS
    else:
        row, head = first + tl.arange(0, TILE), part + tl.zeros([TILE], tl.int32)
    slot = slot_of(index, row)

    # All loads come before any store, so that they are in flight together.
    k_bits = _load_lines(k, k_steps, slot, head, K, SOURCE)
    if v is not None and V.order == "linear":
        v_bits = _load_lines(v, v_steps, slot, head, V, SOURCE)
    elif v is not None:
        X: tl.constexpr = 128 // SOURCE.width
        leads = _leads(index, row, slot, X)
        v_bits, v_row, v_wanted, leads = _load_vectors(v, v_steps, index, first, part, leads, V)

    _store_lines(k_out, k_bits, row * HEADS + head, row < stop, K, SOURCE, TARGET)
    if v is not None and V.order == "linear":
        _store_lines(v_out, v_bits, row * HEADS + head, row < stop, V, SOURCE, TARGET)
    elif v is not None:
        _store_lines(v_out, v_bits, v_row * HEADS + part, v_wanted, V, SOURCE, TARGET)
        while tl.max(leads.to(tl.int32)) > 0:  # only where requests meet, or tokens are scattered
            v_bits, v_row, v_wanted, leads = _load_vectors(v, v_steps, index, first, part, leads, V)
            _store_lines(v_out, v_bits, v_row * HEADS + part, v_wanted, V, SOURCE, TARGET)
        nans = tl.full([TILE, V.padded], SOURCE.nan, k_bits.dtype)
        _store_lines(v_out, nans, row * HEADS + head, (row < stop) & (slot < 0), V, SOURCE, TARGET)


_launch = Launcher(_gather, num_warps=4)


@triton.jit
def _rows_in_use(starts, starts_step, requests, rows, wanted):
    """Where the last request ends, or some row from `wanted` on that is not past there."""
    stop = tl.load(starts + requests * starts_step).to(tl.int64)
    if stop < wanted:  # a caller's own starts may end too low, which must not harm the earlier requests
        for block in range(0, requests + 1, 512):
            request = block + tl.arange(0, 512)
            start = tl.load(starts + request * starts_step, request <= requests, 0).to(tl.int64)
            stop = tl.maximum(stop, tl.max(tl.where(start <= rows, start, 0), 0))
    return tl.minimum(stop, rows)


@triton.jit
def slot_of(index, row):
    """The slot that each row comes from, or -1 if that is none of the pool's or the row is not in use."""
    slots, slots_step, stop, pool = index
    slot = tl.load(slots + row * slots_step, (row >= 0) & (row < stop), -1)
    return tl.where((slot >= 0) & (slot < pool), slot, -1).to(tl.int32)


@triton.jit
def _load_lines(cache, steps, slot, head, SIDE: tl.constexpr, SOURCE: tl.constexpr):
    """`[lines, channels]`, with NaN for slot -1."""
    if SIDE.order == "linear":
        slot, head, channel = slot[:, None], head[:, None], tl.arange(0, SIDE.padded)[None, :]
    else:  # in the order of memory, [vectors, lines, X], so that a warp reads adjacent bytes
        X: tl.constexpr = 128 // SOURCE.width
        slot, head = slot[None, :, None], head[None, :, None]
        channel = tl.arange(0, SIDE.padded // X)[:, None, None] * X + tl.arange(0, X)[None, None, :]
    wanted = (slot >= 0) & (channel < SIDE.size)
    source = cache + offsets(cache, steps, slot, head, channel, SIDE)
    if SOURCE.nan == -1:
        bits = tl.load(source, wanted, -1)
    else:  # Triton packs a narrow filler into words with its sign extended, which spoils other negative ones
        bits = tl.load(source, wanted, 0) | tl.where(slot < 0, SOURCE.nan, 0).to(cache.dtype.element_ty)
    if SIDE.order != "linear":
        bits = bits.permute(1, 0, 2).reshape(bits.shape[1], SIDE.padded)
    return bits


@triton.jit
def _leads(index, row, slot, X: tl.constexpr):
    """`[groups, X]`: which rows do not simply go on, in the same vector of V, from the row before.

    A vector holds X tokens, and requests start at any row. So each lead fetches its whole vector, for all the
    rows that it serves, those of the next tile too. Inside a request, a group of X rows has one lead.
    """
    leads = (slot >= 0) & ((slot % X == 0) | (slot_of(index, row - 1) != slot - 1))
    return leads.reshape(row.shape[0] // X, X)


@triton.jit
def _load_vectors(cache, steps, index, first, head, leads, SIDE: tl.constexpr):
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
    source = cache + offsets(cache, steps, slot[:, None, :], head, channel, SIDE)
    bits = tl.load(source, found[:, :, None] & (channel < SIDE.size))
    row = lead + slot - lead_slot
    wanted = found & (slot_of(index, row) == slot)
    lines = bits.permute(0, 2, 1).reshape(GROUPS * X, SIDE.padded)
    return lines, row.reshape(GROUPS * X), wanted.reshape(GROUPS * X), leads & (lane > place)


@triton.jit
def _store_lines(out, bits, line, wanted, SIDE: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr):
    if TARGET.width > SOURCE.width:
        bits = widen(bits, SOURCE, TARGET)
    channel = tl.arange(0, SIDE.padded)[None, :]
    tl.store(out + line[:, None] * SIDE.size + channel, bits, wanted[:, None] & (channel < SIDE.size))
