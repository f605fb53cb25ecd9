"""Stores new tokens' K and V in a cache of any layout, in one kernel."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import F32, I32, Struct
from pagefill.jit.tensors import Column, Numbers, Pool, Rows, column, numbers, rows
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import TYPES, jit, number_at, overlap, read, row_at, within
from pagefill.kv import packed
from pagefill.kv.addressing import Side, addresses_in, side_of
from pagefill.kv.elements import Format, format_of, saturated
from pagefill.spec.cache import Cache
from pagefill.spec.memory import alignment
from pagefill.spec.scales import SMALLEST_SCALE, Written

_TILE_ELEMENTS = 1024
"""Of each of K and V: 16 bytes of each for a thread."""
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


class _Operands(Struct):
    cache: Pool
    scales: Numbers
    number: F32


class WriteArgs(Struct):
    new_k: Rows
    new_v: Rows
    slots: Column
    tokens: I32
    pool: I32
    page_size: I32
    k: _Operands
    v: _Operands


class _Half(NamedTuple):
    """K or V."""

    side: Side
    source: tl.dtype
    """The cache's own bits, if the tokens are copied as they are."""
    alignment: int
    scale: str
    """"none", "number", "given" or "computed"."""


class _Build(NamedTuple):
    k: _Half
    v: _Half | None
    heads: int
    target: Format
    tile: int


def describe_kernel(
    cache: Cache, k: Written, v: Written | None, compute_scales: bool
) -> tuple[_Build, WriteArgs]:
    """The build, and the arguments that a layer's calls have in common."""
    k_half, k_operands = _describe(cache, k, compute_scales, is_v=False)
    v_half, v_operands = (k_half, k_operands) if v is None else _describe(cache, v, compute_scales, is_v=True)
    tile = min(max(_TILE_ELEMENTS // max(k_half.side.padded, v_half.side.padded), 1), 128)
    layer = WriteArgs(pool=cache.slots, page_size=cache.page_size, k=k_operands, v=v_operands)
    layer.new_k, layer.new_v = rows(k.new, k_half.alignment), rows((v or k).new, v_half.alignment)
    return _Build(k_half, v and v_half, cache.heads, format_of(cache.dtype), tile), layer


def writer(cache: Cache, k: Written, v: Written | None, compute_scales: bool) -> Callable[..., None]:
    """As `on_cpu.writer`, and slots past the pool are skipped too."""
    if cache.packed is not None:
        return packed.writer(cache, k.new.dtype)
    build, layer = describe_kernel(cache, k, v, compute_scales)
    launch, device, tile = variant(store_lines, build), k.new.get_device(), build.tile

    heads, k_has_scales = cache.heads, isinstance(k.scale, torch.Tensor)
    v_has_scales = v is not None and isinstance(v.scale, torch.Tensor)

    new_k, new_v, k_scales, v_scales, of_slots = (
        layer.new_k,
        layer.new_v,
        layer.k.scales,
        layer.v.scales,
        layer.slots,
    )
    lock = threading.Lock()

    def write(k: Any, v: Any, slots: torch.Tensor) -> None:
        with lock:
            of_slots.data, of_slots.stride = column(slots)
            layer.tokens = tokens = slots.shape[0]
            new_k.data = k[0].data_ptr()
            if k_has_scales:
                k_scales.data = k[2].data_ptr()
            if v is not None:
                new_v.data = v[0].data_ptr()
                if v_has_scales:
                    v_scales.data = v[2].data_ptr()
            launch(device, -(-tokens * heads // tile), layer)

    return write


def _describe(cache: Cache, written: Written, compute: bool, *, is_v: bool) -> tuple[_Half, _Operands]:
    new, target, scale = written
    side, pool = side_of(cache, target, is_v=is_v)
    if side.order == "linear":  # one build then serves every slice `cache[:, :n]`
        side = side._replace(page_size=0)
    kind = "number" if isinstance(scale, float) else "none" if scale is None else "given"
    source = side.bits if scale is None and new.dtype == cache.dtype else TYPES[new.dtype]
    half = _Half(side, source, alignment(new), "computed" if compute else kind)
    scales = numbers(scale) if isinstance(scale, torch.Tensor) else ()
    return half, _Operands(pool, scales, scale if kind == "number" else 1.0)


@jit
def store_lines(a: WriteArgs, B: tl.constexpr, PDL: tl.constexpr) -> None:
    """A program stores `B.tile` lines of K and of V, where a line is one head of one token."""
    overlap(PDL)
    token, head, real = lines(a, B)
    store_tokens(a, token, head, real, read(a.slots, token, real), B)


@jit
def lines(a: WriteArgs, B: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and head of each of this program's lines, and whether there is such a token."""
    line = tl.program_id(0) * B.tile + tl.arange(0, B.tile)[:, None]
    return line // B.heads, line % B.heads, line // B.heads < a.tokens


@jit
def store_tokens(
    a: WriteArgs, token: tl.tensor, head: tl.tensor, real: tl.tensor, slot: tl.tensor, B: tl.constexpr
) -> None:
    k = _load(a.new_k, token, head, real, B.k)
    if B.v is not None:
        v = _load(a.new_v, token, head, real, B.v)
    good = real & within(slot, 0, a.pool)
    slot = tl.where(good, slot, 0).to(tl.int32)
    page, row = slot // a.page_size, slot % a.page_size
    _store(a.k, k, page, row, head, good, B.k, B.target)
    if B.v is not None:
        _store(a.v, v, page, row, head, good, B.v, B.target)


@jit
def _load(new: Rows, token: tl.tensor, head: tl.tensor, real: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, HALF.side.padded)[None, :]
    source = row_at(new, token, head, HALF.source, HALF.alignment) + channel
    return tl.load(source, real & (channel < HALF.side.size), 0)


@jit
def _store(
    to: _Operands,
    value: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    good: tl.tensor,
    HALF: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    if value.dtype.is_floating():
        value = value.to(tl.float32)
        scale_at = number_at(to.scales, page, row, head)
        if HALF.scale == "computed":
            finite = tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0)
            scale = tl.maximum(tl.div_rn(tl.max(finite, 1, keep_dims=True), TARGET.largest), _SMALLEST_SCALE)
            tl.store(scale_at, scale, good)
            value = tl.div_rn(value, scale)
        elif HALF.scale != "none":
            value = tl.div_rn(value, tl.load(scale_at, good, 1.0) if HALF.scale == "given" else to.number)
        value = saturated(value, TARGET)
    channel = tl.arange(0, HALF.side.padded)[None, :]
    target = addresses_in(to.cache, page, row, head, channel, HALF.side)
    tl.store(target, value, good & (channel < HALF.side.size))
