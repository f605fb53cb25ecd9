"""Copies an FP8 layer's V out of any cache layout, transposed and reordered as FP8 products take it.

The copy is a contiguous `[groups, H, Dv, 16]`. Each request begins a new group: key j of request b is in
group `starts[b] // 16 + b + j // 16`. Byte i of a group's 16 holds its key `ORDER[i]`, where

    ORDER = 0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15

Bytes of no key, and those of a key whose slot is outside the pool, are unspecified.
"""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from pagefill.jit.triton_launcher import Launcher, Series
from pagefill.kv.addressing import offsets, sides
from pagefill.kv.gather import slot_of
from pagefill.kv.indices import request_at
from pagefill.spec.cache import VECTOR_BYTES, as_bits
from pagefill.spec.problem import Problem

_KEYS = tl.constexpr(VECTOR_BYTES)
"""Of a group."""
_TILE_CHANNELS = 512
"""With four warps, a thread has four 16-byte loads in flight."""
_MAX_BLOCKS = 4
"""With more, Triton 3.6 passes every address through shared memory."""


def v_transposer(
    source: Problem, slots: torch.Tensor, starts: torch.Tensor, groups: int
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """A function of `(v, v_out)`, for many layers. The indices are the helper's, whose starts never fall."""
    cache, requests = source.cache, starts.shape[0] - 1
    _, _, side, steps = sides(cache)
    tile = min(_TILE_CHANNELS // side.padded, _MAX_BLOCKS)
    by_vector = cache.layout == "vectorized" and source.adjacent_keys % VECTOR_BYTES == 0
    return Series(
        _launch, -(-groups * cache.heads // tile), as_bits,
        slots, slots.shape[0], starts, requests, requests.bit_length(), groups, cache.slots, steps,
        side, cache.heads, by_vector, source.form == "token_table", tile,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "rows", "starts", "requests", "halvings", "groups", "pool"])
def _transpose_v(
    v, v_out, slots, rows, starts, requests, halvings, groups, pool, steps,
    V: tl.constexpr, HEADS: tl.constexpr, BY_VECTOR: tl.constexpr, MAY_STRAY: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A program moves `TILE` blocks, where a block is one head of one group. Axes are block, channel, key."""
    block = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None, None]
    group, head = (block // HEADS).to(tl.int32), (block % HEADS).to(tl.int32)
    real = (group < groups) & (requests > 0)
    request = request_at(starts, requests, halvings, group, real, _KEYS, 1)
    start = tl.load(starts + request, real, 0)
    stop = tl.minimum(tl.load(starts + request + 1, real, 0), rows)
    first = start + (group - start // _KEYS - request).to(tl.int64) * _KEYS
    index = (slots, 1, stop, pool)

    if not BY_VECTOR:
        _move_keys(v, v_out, steps, index, first, block, head, V)
    elif not MAY_STRAY:
        _move_vectors(v, v_out, steps, slot_of(index, first), block, head, V)
    else:  # a token table keeps its promise of runs only for the keys that some query sees
        key = tl.arange(0, _KEYS)[None, None, :]
        slot = slot_of(index, first + key)
        lead = tl.max(slot, 2, keep_dims=True)
        strays = (slot >= 0) & (slot != lead // _KEYS * _KEYS + key)
        if tl.max(strays.to(tl.int32)) > 0:
            _move_keys(v, v_out, steps, index, first, block, head, V)
        else:
            _move_vectors(v, v_out, steps, lead, block, head, V)


_launch = Launcher(_transpose_v, num_warps=4)


@triton.jit
def _move_keys(v, v_out, steps, index, first, block, head, V: tl.constexpr):
    """Each key comes from a slot of its own."""
    byte = tl.arange(0, _KEYS)[None, None, :]
    slot = slot_of(index, first + (byte // 2 % 2 * 8 + byte // 4 * 2 + byte % 2))  # ORDER
    channel = tl.arange(0, V.padded)[None, :, None]
    bits = tl.load(v + offsets(v, steps, slot, head, channel, V), (slot >= 0) & (channel < V.size))
    _store_blocks(v_out, bits, block, first < index[2], V)


@triton.jit
def _move_vectors(v, v_out, steps, lead, block, head, V: tl.constexpr):
    """A group is the vector of the source that holds slot `lead`, unless that is -1."""
    slot = tl.maximum(lead, 0) // _KEYS * _KEYS + tl.arange(0, _KEYS)[None, None, :]
    channel = tl.arange(0, V.padded)[None, :, None]
    bits = tl.load(v + offsets(v, steps, slot, head, channel, V), (lead >= 0) & (channel < V.size))
    ordered = bits.reshape(block.shape[0], V.padded, 2, 4, 2).permute(0, 1, 3, 2, 4)  # ORDER
    _store_blocks(v_out, ordered.reshape(bits.shape), block, lead >= 0, V)


@triton.jit
def _store_blocks(v_out, bits, block, wanted, V: tl.constexpr):
    channel, byte = tl.arange(0, V.padded)[None, :, None], tl.arange(0, _KEYS)[None, None, :]
    tl.store(v_out + (block * V.size + channel) * _KEYS + byte, bits, wanted & (channel < V.size))


def groups_for(rows: int, requests: int) -> int:
    """How many groups the copy needs, if `rows` keys are gathered."""
    return -(-rows // int(_KEYS)) + requests
