"""Writes and gathers the tokens of a packed cache (spec/packed.py). A program takes one token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, I64, Bytes, Struct
from pagefill.jit.tensors import Column, column
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import TYPES, jit, overlap, pointer, read, within
from pagefill.kv.elements import Format, format_of, saturated, widen
from pagefill.spec.cache import Cache
from pagefill.spec.scales import SMALLEST_SCALE

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


class _Args(Struct):
    cache: Bytes
    page_bytes: I64
    row_bytes: I64
    tokens: Bytes
    """New, or gathered."""
    token_step: I64
    slots: Column
    pool: I32
    page_size: I32


class _Build(NamedTuple):
    quantised: int
    block: int
    plain: int
    plain_at: int
    token_type: tl.dtype
    fp8: Format = format_of(torch.float8_e4m3fn)
    bf16: Format = format_of(torch.bfloat16)


def _launcher(kernel: Any, cache: Cache, dtype: torch.dtype) -> Callable[..., None]:
    assert cache.packed is not None
    launch = variant(kernel, _Build(*cache.packed, cache.packed.plain_at, TYPES[dtype]), num_warps=2)

    def run(data: torch.Tensor, tokens: torch.Tensor, slots: torch.Tensor) -> None:
        of_tokens = tokens.data_ptr(), tokens.stride()[0], column(slots)
        a = _Args(data.data_ptr(), *cache.k_strides[:2], *of_tokens, cache.slots, cache.page_size)
        if count := slots.shape[0]:
            launch(data.get_device(), count, a)

    return run


def writer(cache: Cache, dtype: torch.dtype) -> Callable[..., None]:
    run = _launcher(pack_token, cache, dtype)
    return lambda k, _, slots: run(k[1], k[0], slots)


def gather_rows(cache: Cache, data: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
    _launcher(unpack_token, cache, out.dtype)(data, out, slots)


@jit
def _places(a: _Args, B: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Whether the token's slot is in the pool; its three parts there; and its two parts among the tokens."""
    slot = read(a.slots, tl.program_id(0), a.pool >= 0)
    start = a.cache + slot // a.page_size * a.page_bytes + slot % a.page_size * a.row_bytes
    token = pointer(a.tokens, B.token_type, 2) + tl.program_id(0) * a.token_step
    block, plain = tl.arange(0, B.quantised // B.block)[:, None], tl.arange(0, B.plain)
    channel = block * B.block + tl.arange(0, B.block)[None, :]
    return (
        within(slot, 0, a.pool),
        pointer(start, tl.int8, 16) + channel,
        pointer(start + B.quantised, tl.float32, 16) + block,
        pointer(start + B.plain_at, tl.int16, 16) + plain,
        token + channel,
        token + B.quantised + plain,
    )


@jit
def pack_token(a: _Args, B: tl.constexpr, PDL: tl.constexpr) -> None:
    overlap(PDL)
    good, quantised, scales, plain, first_part, second_part = _places(a, B)
    value = tl.load(first_part).to(tl.float32)
    finite = tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0)
    scale = tl.maximum(tl.div_rn(tl.max(finite, 1, keep_dims=True), B.fp8.largest), _SMALLEST_SCALE)
    tl.store(quantised, saturated(tl.div_rn(value, scale), B.fp8), good)
    tl.store(scales, scale, good)
    tl.store(plain, saturated(tl.load(second_part).to(tl.float32), B.bf16), good)


@jit
def unpack_token(a: _Args, B: tl.constexpr) -> None:
    """A slot that is not in the pool gives NaN."""
    good, quantised, scales, plain, first_part, second_part = _places(a, B)
    value = widen(tl.load(quantised, good, 0), B.fp8, B.bf16).to(tl.bfloat16, bitcast=True).to(tl.float32)
    tl.store(first_part, (value * tl.load(scales, good, float("nan"))).to(B.token_type))
    tl.store(second_part, tl.load(plain, good, B.bf16.nan).to(tl.bfloat16, bitcast=True).to(B.token_type))
