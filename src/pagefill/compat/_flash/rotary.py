"""The rotary embedding that `flash_attn_with_kvcache` gives its queries and new keys."""

from typing import NamedTuple

import torch

from pagefill.compat._flash.keys import Keys
from pagefill.compat._flash.rows import Rows
from pagefill.compat._shared import plain
from pagefill.compat._tokens import locate, mark_bad, vector
from pagefill.errors import refusal, require_flag, require_tensor, shown


class Rotary(NamedTuple):
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    interleaved: bool
    seqlens: torch.Tensor | None = None
    """Each request's first position, in place of its count of cached keys."""


def embed(rotary: Rotary, q: Rows, k: Rows, keys: Keys, in_order: bool) -> tuple[Rows, Rows]:
    """`q` and `k`, rotated. Unless the queries are `in_order`, all of a request's have its first position."""
    device, size = q.values.device, min(q.values.shape[-1], k.values.shape[-1])
    cos = require_tensor("rotary_cos", rotary.cos, device)
    if cos.dim() != 2 or not cos.is_floating_point() or len(cos) == 0 or 2 * cos.shape[1] > size:
        raise refusal("rotary_cos", shown(cos), f"floats of shape [positions, at most {size // 2}]")
    sin = require_tensor("rotary_sin", rotary.sin, device)
    if (sin.shape, sin.dtype) != (cos.shape, cos.dtype):
        raise refusal("rotary_sin", shown(sin), f"the like of rotary_cos, {shown(cos)}")
    interleaved = require_flag("rotary_interleaved", plain(rotary.interleaved))
    for name, rows in (("q", q), ("k", k)):
        if not rows.values.is_floating_point():
            raise refusal(name, shown(rows.values), "floats")
    require_tensor("cu_seqlens_q", q.bounds, device)

    name, starts = "kv_lens", keys.lengths()
    if rotary.seqlens is not None:
        name, starts = "rotary_seqlens", vector("rotary_seqlens", rotary.seqlens, len(starts), device)
    if len(starts) == 0:
        return q, k
    span = k.bounds.diff().maximum(q.bounds.diff() if in_order else q.bounds.diff().clamp(max=1))
    sound = (starts >= 0) & (starts <= len(cos) - span)
    accepted = f"room for the request's new tokens in the {len(cos)} positions of rotary_cos"
    keys.lens = mark_bad(keys.lengths(), sound, name, starts, accepted)

    def rotated(rows: Rows, in_order: bool) -> Rows:
        owner, place, _ = locate(rows.bounds, len(rows.values))
        position = (starts[owner] + place * in_order).clamp(0, len(cos) - 1)
        angles = (_take(table, position).float()[:, None] for table in (cos, sin))
        return Rows(_rotate(rows.values, *angles, interleaved=interleaved), rows.bounds)

    return rotated(q, in_order), rotated(k, True)


def _take(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """FP8 goes as bytes, which every device can index."""
    return table.view(torch.uint8)[rows].view(table.dtype) if table.itemsize == 1 else table[rows]


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, interleaved: bool) -> torch.Tensor:
    """In fp32, rounded once. A pair is two adjacent channels if `interleaved`, and else one of each half."""
    half, wide = cos.shape[-1], x.to(torch.float32, copy=True)
    pairs = wide[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    a, b = pairs.unbind(-1 if interleaved else -2)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    largest = torch.finfo(x.dtype).max
    return (wide.clamp_(-largest, largest) if x.itemsize == 1 else wide).to(x.dtype)
