"""Stores new tokens' K and V in a cache of any layout, in one kernel."""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl

from pagefill.jit.triton_launcher import Launcher
from pagefill.kv.addressing import offsets, sides
from pagefill.kv.elements import format_of, saturated
from pagefill.spec.cache import FP8, Cache, as_bits
from pagefill.spec.scales import SMALLEST_SCALE, Written

_TILE_ELEMENTS = 2048
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


def write(cache: Cache, k: Written, v: Written | None, slots: torch.Tensor, compute_scales: bool) -> None:
    """As `on_cpu.write`, and slots past the pool are skipped too."""
    tokens = slots.shape[0]
    k_side, k_steps, v_side, v_steps = sides(cache)
    tile = min(max(_TILE_ELEMENTS // max(k_side.padded, v_side.padded), 1), 128)
    _launch(
        -(-tokens // tile) * cache.heads,
        *_arguments(k), k_steps, *(_arguments(v) if v else (None,) * 5), v_steps,
        slots, slots.stride(0), tokens, cache.slots,
        k_side, v_side, cache.heads, format_of(cache.dtype), compute_scales, tile,
    )  # fmt: skip


def _arguments(side: Written) -> tuple[object, ...]:
    new, cache, scale = side
    copied = scale is None and new.dtype == cache.dtype
    assert copied or new.dtype not in FP8
    scale_steps = scale.stride() if isinstance(scale, torch.Tensor) else None
    return as_bits(new) if copied else new, new.stride()[:2], as_bits(cache), scale, scale_steps


@triton.jit(do_not_specialize=["slots", "slots_step", "tokens", "pool"])
def _write(
    k, k_strides, k_cache, k_scale, k_scale_steps, k_steps,
    v, v_strides, v_cache, v_scale, v_scale_steps, v_steps,
    slots, slots_step: tl.int64, tokens, pool,
    K: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr, TARGET: tl.constexpr, COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A program stores one head of `TILE` tokens."""
    token = (tl.program_id(0) // HEADS).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    slot = tl.load(slots + token * slots_step, token < tokens, -1)
    good = (slot >= 0) & (slot < pool)
    line = (token, head, tl.where(good, slot, 0).to(tl.int32), good)
    _write_side(k, k_strides, k_cache, k_scale, k_scale_steps, k_steps, line, K, TARGET, COMPUTE)
    if v is not None:
        _write_side(v, v_strides, v_cache, v_scale, v_scale_steps, v_steps, line, V, TARGET, COMPUTE)


_launch = Launcher(_write)


@triton.jit
def _write_side(
    new, strides, cache, scale, scale_steps, steps, line,
    SIDE: tl.constexpr, TARGET: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    token, head, slot, good = line
    channel = tl.arange(0, SIDE.padded)[None, :]
    wanted = good & (channel < SIDE.size)
    value = tl.load(new + token * strides[0] + head * strides[1] + channel, wanted, 0)
    if value.dtype.is_floating():
        value = value.to(tl.float32)
        if scale_steps is not None:
            page, row = (slot // SIDE.page_size).to(tl.int64), (slot % SIDE.page_size).to(tl.int64)
            place = scale + page * scale_steps[0] + row * scale_steps[1] + head * scale_steps[2]
            if COMPUTE:
                finite = tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0)
                divisor = tl.div_rn(tl.max(finite, 1, keep_dims=True), TARGET.largest)
                divisor = tl.maximum(divisor, _SMALLEST_SCALE)
                tl.store(place, divisor, good)
            else:
                divisor = tl.load(place, good, 1.0)
            value = tl.div_rn(value, divisor)
        elif scale is not None:
            value = tl.div_rn(value, tl.cast(scale, tl.float32))
        value = saturated(value, TARGET)
    tl.store(cache + offsets(cache, steps, slot, head, channel, SIDE), value, wanted)
