"""Copies an FP8 layer's V out of any cache layout, transposed and reordered as FP8 products take it.

The copy is a contiguous `[groups, H, Dv, 16]`. Each request begins a new group: key j of request b is in
group `starts[b] // 16 + b + j // 16`. Byte i of a group's 16 holds its key `ORDER[i]`, where

    ORDER = 0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15

Bytes of no key, and those of a key whose slot is outside the pool, are unspecified.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, Bytes, Struct, Words
from pagefill.jit.tensors import Column, Pool, column
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import anywhere, jit, pointer
from pagefill.kv.addressing import Side, addresses, side_of
from pagefill.kv.gather import Index, slot_of
from pagefill.kv.indices import request_at
from pagefill.spec.cache import VECTOR_BYTES
from pagefill.spec.problem import Problem

_KEYS = tl.constexpr(VECTOR_BYTES)
"""Of a group."""
_TILE_CHANNELS = 512
"""With four warps, a thread has four 16-byte loads in flight."""
_MAX_BLOCKS = 4
"""With more, Triton 3.6 passes every address through shared memory."""


class _Args(Struct):
    v: Pool
    v_out: Bytes
    slots: Column
    starts: Words
    rows: I32
    requests: I32
    groups: I32
    pool: I32


class _Build(NamedTuple):
    v: Side
    heads: int
    by_vector: bool
    may_stray: bool
    tile: int


def transpose_v(
    source: Problem, v: torch.Tensor, slots: torch.Tensor, starts: torch.Tensor, v_out: torch.Tensor
) -> None:
    """The indices are the helper's, whose starts never fall."""
    cache = source.cache
    side, pool = side_of(cache, v, is_v=True)
    tile = min(_TILE_CHANNELS // side.padded, _MAX_BLOCKS)
    by_vector = cache.layout == "vectorized" and source.adjacent_keys % VECTOR_BYTES == 0
    build = _Build(side, cache.heads, by_vector, by_vector and source.form == "token_table", tile)
    sizes = len(slots), len(starts) - 1, len(v_out), cache.slots
    a = _Args(pool, v_out.data_ptr(), column(slots), starts.data_ptr(), *sizes)
    variant(transpose_groups, build)(v.get_device(), -(-a.groups * cache.heads // tile), a)


@jit
def transpose_groups(a: _Args, B: tl.constexpr) -> None:
    """A program moves `B.tile` blocks, each one head of one group. Axes are block, channel, key."""
    starts = pointer(a.starts, tl.int32, 4)
    block = tl.program_id(0).to(tl.int64) * B.tile + tl.arange(0, B.tile)[:, None, None]
    group, head = (block // B.heads).to(tl.int32), (block % B.heads).to(tl.int32)
    real = (group < a.groups) & (a.requests > 0)
    request = request_at(starts, a.requests, group, real, _KEYS, 1)
    start = tl.load(starts + request, real, 0)
    first = start + (group - start // _KEYS - request).to(tl.int64) * _KEYS
    index = Index(a.slots, tl.minimum(tl.load(starts + request + 1, real, 0), a.rows), a.pool)

    if not B.by_vector:
        _move_keys(a, index, first, block, head, B.v)
    elif not B.may_stray:
        _move_vectors(a, slot_of(index, first), block, head, B.v)
    else:  # a token table keeps its promise of runs only for the keys that some query sees
        key = tl.arange(0, _KEYS)[None, None, :]
        slot = slot_of(index, first + key)
        lead = tl.max(slot, 2, keep_dims=True)
        if anywhere((slot >= 0) & (slot != lead // _KEYS * _KEYS + key)):
            _move_keys(a, index, first, block, head, B.v)
        else:
            _move_vectors(a, lead, block, head, B.v)


@jit
def key_of_byte(byte: tl.tensor) -> tl.tensor:
    """`ORDER[byte]`"""
    return byte // 2 % 2 * 8 + byte // 4 * 2 + byte % 2


@jit
def _move_keys(
    a: _Args, index: Index, first: tl.tensor, block: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> None:
    """Each key comes from a slot of its own."""
    byte = tl.arange(0, _KEYS)[None, None, :]
    slot = slot_of(index, first + key_of_byte(byte))
    channel = tl.arange(0, V.padded)[None, :, None]
    bits = tl.load(addresses(a.v, slot, head, channel, V), (slot >= 0) & (channel < V.size))
    _store_blocks(a, bits, block, first < index.stop, V)


@jit
def _move_vectors(a: _Args, lead: tl.tensor, block: tl.tensor, head: tl.tensor, V: tl.constexpr) -> None:
    """A group is the vector of the source that holds slot `lead`, unless that is -1."""
    slot = tl.maximum(lead, 0) // _KEYS * _KEYS + tl.arange(0, _KEYS)[None, None, :]
    channel = tl.arange(0, V.padded)[None, :, None]
    bits = tl.load(addresses(a.v, slot, head, channel, V), (lead >= 0) & (channel < V.size))
    ordered = bits.reshape(block.shape[0], V.padded, 2, 4, 2).permute(0, 1, 3, 2, 4)  # ORDER
    _store_blocks(a, ordered.reshape(bits.shape), block, lead >= 0, V)


@jit
def _store_blocks(a: _Args, bits: tl.tensor, block: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> None:
    channel, byte = tl.arange(0, V.padded)[None, :, None], tl.arange(0, _KEYS)[None, None, :]
    target = pointer(a.v_out, tl.int8, 16) + (block * V.size + channel) * _KEYS + byte
    tl.store(target, bits, wanted & (channel < V.size))
