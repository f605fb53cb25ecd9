"""Dequantisation scales: real value = stored value * scale."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from pagefill.errors import refusal, require_number, require_tensor, shown

Scale = float | torch.Tensor

ScaleKind = Literal["number", "head", "token"]
"""A number on the host; a tensor that varies by head at most; a tensor that may vary by page or token."""

SMALLEST_SCALE = 2.0**-64
"""No computed scale is less, so that a row of zeros has one that can be divided by."""


class Written(NamedTuple):
    """K or V, for `write_kv`."""

    new: torch.Tensor
    cache: torch.Tensor
    scale: Scale | None
    """A number, or an fp32 tensor that broadcasts to `[P, S, H]`."""


def check_scale(name: str, value: object, shape: Sequence[int], device: torch.device) -> Scale:
    """A number, or a tensor that `spread` takes. `shape` is `[P, S, H]`, or `[T, Hq]` for q."""
    if not isinstance(value, torch.Tensor):
        return 1.0 if value is None else require_number(name, value)
    if value.numel() == 1 and value.is_floating_point() and value.device.type == "cpu" != device.type:
        return require_number(name, require_tensor(name, value).item())
    require_tensor(name, value, device)
    if not value.is_floating_point():
        raise refusal(name, shown(value), "a number or a float tensor")
    if value.dim() == len(shape) and _broadcasts(value.shape, shape):
        if scale_kind(value, len(shape)) == "token" and value.dtype != torch.float32:
            # Converting would copy a pool's worth at every call.
            raise refusal(name, shown(value), "float32, for scales by page or token")
    elif value.numel() != 1 and value.shape != (shape[-1],):
        accepted = f"one element, [{shape[-1]}], or rank {len(shape)} that broadcasts to {list(shape)}"
        raise refusal(name, shown(value), accepted)
    # With no page there is nothing to scale, and the empty view would have no address for a kernel to read.
    return 1.0 if len(shape) == 3 and shape[0] == 0 else value


def scale_kind(scale: Scale, rank: int) -> ScaleKind:
    if not isinstance(scale, torch.Tensor):
        return "number"
    return "token" if scale.dim() == rank and any(size != 1 for size in scale.shape[:-1]) else "head"


def spread(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A checked tensor as a view of the whole `shape`, with stride 0 where shared."""
    return (tensor if tensor.dim() <= len(shape) else tensor.reshape(1)).expand(*shape)


def _broadcasts(found: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size == 1 or size == full for size, full in zip(found, wanted, strict=True))
