"""FlashAttention's ragged and rectangular tensors, as tokens end to end."""

from typing import NamedTuple

import torch

from pagefill.compat._tokens import multiples
from pagefill.errors import refusal, require_tensor, shown
from pagefill.spec.table import as_integers

RAGGED = ("tokens", "heads", "head size")
RECTANGULAR = ("requests", *RAGGED)


class Rows(NamedTuple):
    """Tokens end to end, `[T, heads, size]`, and where each request's begin."""

    values: torch.Tensor
    bounds: torch.Tensor


def unit_stride(name: str, tensor: torch.Tensor, axes: tuple[str, ...]) -> torch.Tensor:
    """FlashAttention copies an input whose last axis is strided."""
    strides = require_tensor(name, tensor).stride()
    if len(strides) != len(axes):
        raise refusal(name, shown(tensor), f"[{', '.join(axes)}]")
    return tensor if strides[-1] == 1 else tensor.contiguous()


def rows_of(name: str, tensor: torch.Tensor, bounds_name: str, bounds: torch.Tensor | None) -> Rows:
    """A ragged tensor if it has `bounds`, and otherwise a rectangular one."""
    if bounds is None:
        tensor = unit_stride(name, tensor, RECTANGULAR)
        shape = tensor.shape
        return Rows(tensor.flatten(0, 1), multiples(shape[0] + 1, shape[1], tensor))
    bounds = as_integers(bounds_name, bounds, ["requests + 1"])
    if bounds.shape[0] == 0:
        raise refusal(bounds_name, shown(bounds), "[requests + 1] values")
    return Rows(unit_stride(name, tensor, RAGGED), bounds)


def rows_like(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> torch.Tensor:
    """The tokens of a tensor that differs from `other` in its head size at most."""
    if require_tensor(name, tensor, other.device).shape[:-1] != other.shape[:-1]:
        raise refusal(name, shown(tensor), f"the tokens and heads of {other_name}, {shown(other)}")
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).flatten(0, -3)


def heads_first(lse: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """`[T, Hq]` as `[Hq, T]`, or for a rectangular `q` as `[B, Hq, q_len]`."""
    return lse.view(q.shape[:-1]).transpose(-1, -2).contiguous()


def unpacked(name: str, tensor: torch.Tensor, parts: int, axes: tuple[str, ...]) -> tuple[torch.Tensor, ...]:
    """Views of the `parts` that are stacked before the heads."""
    if require_tensor(name, tensor).dim() != len(axes) + 1 or tensor.shape[-3] != parts:
        raise refusal(name, shown(tensor), f"[{', '.join((*axes[:-2], str(parts), *axes[-2:]))}]")
    return tensor.unbind(-3)
