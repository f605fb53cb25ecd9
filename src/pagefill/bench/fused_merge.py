"""The merge for a peer that is given the prefixes: one launch, which also undoes the tree's order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

Part = tuple[torch.Tensor, torch.Tensor]
"""A contiguous `out [T, Hq, Dv]` and `lse [Hq, T]`."""

_ROWS = 16


def merge_in_order(own: Part, shared: Sequence[Part], places: torch.Tensor, out: torch.Tensor) -> None:
    """Token t of `out` is token t of `own`, merged with token `places[t]` of each of `shared`."""
    tokens, heads, size = out.shape
    outs, lses = (tuple(tensor.contiguous() for tensor in kind) for kind in zip(own, *shared, strict=True))
    grid = (triton.cdiv(tokens * heads, _ROWS),)
    _merge[grid](outs, lses, places, out, tokens, heads, size, len(outs), _ROWS, triton.next_power_of_2(size))


@triton.jit  # type: ignore[untyped-decorator]
def _merge(  # type: ignore[no-untyped-def]
    outs,
    lses,
    places,
    out,
    tokens,
    heads: tl.constexpr,
    size: tl.constexpr,
    parts: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
):
    row = tl.minimum(tl.program_id(0) * rows + tl.arange(0, rows), tokens * heads - 1)
    token, head, column = row // heads, row % heads, tl.arange(0, columns)[None, :]
    place = tl.load(places + token)
    lse = tl.load(lses[0] + head * tokens + token)
    merged = tl.load(outs[0] + row[:, None] * size + column, column < size).to(tl.float32)
    for part in tl.static_range(1, parts):
        other_lse = tl.load(lses[part] + head * tokens + place)
        other = tl.load(outs[part] + (place * heads + head)[:, None] * size + column, column < size)
        merged += tl.sigmoid(other_lse - lse)[:, None] * (other.to(tl.float32) - merged)
        lse = tl.maximum(lse, other_lse) + tl.log(1 + tl.exp(-tl.abs(lse - other_lse)))
    tl.store(out + row[:, None] * size + column, merged.to(out.dtype.element_ty), column < size)
