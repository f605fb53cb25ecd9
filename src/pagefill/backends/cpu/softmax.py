"""Attention over one block of keys, and the merging of blocks.

Queries are `[H, group, rows, D]`, keys and values `[H, keys, size]`, and what is visible `[rows, keys]`.
"""

from typing import NamedTuple

import torch

from pagefill.spec.options import Options

_LOWEST = torch.finfo(torch.float32).min


class Part(NamedTuple):
    """Attention over some of the keys. A row that sees none of them has `out` 0 and `lse` -inf."""

    out: torch.Tensor
    lse: torch.Tensor


def fused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    visible: torch.Tensor | None,
    triangle: bool,
) -> Part:
    """By PyTorch's flash kernel, which needs a positive scale and one head size."""
    heads, group, rows, size = q.shape
    # It lays its result out like q, and gives BLAS the strides, so no two rows may overlap.
    q, k, v = (x.contiguous() if min(x.stride()[:-1]) < size else x for x in (q, k, v))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    if visible is None and not triangle:  # all rows see the same, so a group's heads can share each product
        out, lse = flash(q.reshape(heads, 1, group * rows, -1), k[:, None], v[:, None], scale=scale)
        return Part(out.reshape(q.shape), lse.reshape(heads, group, rows))

    k, v = (x[:, None].expand(-1, group, -1, -1) for x in (k, v))
    if visible is None:
        return Part(*flash(q, k, v, is_causal=True, scale=scale))
    bias = torch.where(visible, q.new_zeros(()), -torch.inf)
    out, lse = flash(q, k, v, attn_mask=bias, scale=scale)
    blind = ~visible.any(1)
    return Part(out, lse.masked_fill_(blind, -torch.inf))


def explicit(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    bias: torch.Tensor | None,
    visible: torch.Tensor | None,
) -> Part:
    """By plain fp32 operators, none of which treats a row differently for where it lies."""
    shape = (*q.shape[:3], -1)
    scores = (q.flatten(1, 2) @ k.mT).view(shape)
    if options.softcap:
        scores.mul_(options.scale / options.softcap).tanh_().mul_(options.softcap)
    else:
        scores.mul_(options.scale)
    if bias is not None:
        scores.add_(bias)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    top = scores.amax(-1, keepdim=True).clamp_(min=_LOWEST)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    return _normalised((weights.flatten(1, 2) @ v).view(shape), top, total)


class Merger:
    """Folds parts into one, in fp32. A part that a row does not see leaves that row's bits as they were."""

    def __init__(self, first: Part) -> None:
        self._first = first
        self._state: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def add(self, part: Part) -> None:
        if self._state is None:
            lse = self._first.lse.unsqueeze(-1)
            top = lse.clamp(min=_LOWEST)
            self._state = self._first.out.float(), top, (lse - top).exp_()
        weighted, old_top, total = self._state
        lse = part.lse.unsqueeze(-1)
        top = torch.maximum(old_top, lse)
        kept, share = (old_top - top).exp_(), (lse - top).exp_()
        self._state = weighted.mul_(kept).add_(part.out * share), top, total * kept + share

    def result(self) -> Part:
        return self._first if self._state is None else _normalised(*self._state)


def _normalised(weighted: torch.Tensor, top: torch.Tensor, total: torch.Tensor) -> Part:
    """`total` is the sum of weights relative to `top`: at least 1, or 0 where nothing is seen."""
    return Part(weighted.div_(total.clamp(min=1)), (top + total.log()).squeeze(-1))
