"""Joins the results of attention over disjoint sets of keys."""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from pagefill.jit.triton_launcher import Launcher

_TILE_ELEMENTS = 2048


def merge(outs: Sequence[torch.Tensor], lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """As `on_cpu.merge`."""
    tokens, heads, size = out.shape
    padded = 1 << (size - 1).bit_length()
    tile = min(max(_TILE_ELEMENTS // padded, 1), 128)
    _launch(
        -(-tokens * heads // tile),
        tuple(outs), tuple(part.stride()[:2] for part in outs), lses, *lses.stride(),
        out, out.stride()[:2], lse, tokens, heads, size, padded, tile,
    )  # fmt: skip


@triton.jit(do_not_specialize=["lses", "part_step", "token_step", "head_step", "tokens"])
def _merge(
    outs, strides, lses, part_step: tl.int64, token_step: tl.int64, head_step: tl.int64,
    out, out_strides, lse, tokens,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program joins `TILE` lines, where a line is one head of one token."""
    line = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    token, head, channel = line // HEADS, line % HEADS, tl.arange(0, PADDED)[None, :]
    real = token < tokens
    lses += token * token_step + head * head_step

    peak = tl.full([TILE, 1], float("-inf"), tl.float32)
    for part in tl.static_range(len(outs)):
        peak = tl.maximum(peak, tl.load(lses + part * part_step, real, 0.0))
    peak = tl.where(peak == float("-inf"), 0.0, peak)

    total = tl.zeros([TILE, 1], tl.float32)
    joined = tl.zeros([TILE, PADDED], tl.float32)
    for part in tl.static_range(len(outs)):
        part_lse = tl.load(lses + part * part_step, real, float("-inf"))
        place = outs[part] + token * strides[part][0] + head * strides[part][1] + channel
        weight = tl.exp(part_lse - peak)
        joined += weight * tl.load(place, (part_lse != float("-inf")) & (channel < SIZE), 0.0).to(tl.float32)
        total += weight

    place = out + token * out_strides[0] + head * out_strides[1] + channel
    tl.store(place, joined / tl.where(total == 0, 1.0, total), real & (channel < SIZE))
    tl.store(lse + line, peak + tl.log(total), real)


_launch = Launcher(_merge)
