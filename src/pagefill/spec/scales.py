"""Dequantisation scales: real value = stored value * scale."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from pagefill.errors import refusal, require_number, require_tensor, shown
from pagefill.spec.cache import Cache

Scale = float | torch.Tensor
"""Once checked: a number, or an fp32 view `[P, S, H]` (`[T, Hq]` for q), with stride 0 where shared."""

ScaleKind = Literal["number", "head", "token"]
"""A number on the host; a tensor that varies by head at most; a tensor that may vary by page or token."""

SMALLEST_SCALE = 2.0**-64
"""No computed scale is less, so that a row of zeros has one that can be divided by."""


class Written(NamedTuple):
    """K or V of a checked `write_kv` call."""

    new: torch.Tensor
    cache: torch.Tensor
    scale: Scale | None


def cache_scale(
    name: str, value: Scale | None, cache: Cache, device: torch.device
) -> tuple[Scale, ScaleKind]:
    """Check `k_scale` or `v_scale`."""
    checked = _checked(name, value, (cache.pages, cache.page_size, cache.heads), device)
    # With no page there is nothing to scale, and the empty view would have no address for a kernel to read.
    return (1.0, "number") if cache.pages == 0 else checked


def query_scale(value: Scale | None, q: torch.Tensor) -> tuple[Scale, ScaleKind]:
    """Check `q_scale`."""
    return _checked("q_scale", value, (q.shape[0], q.shape[1]), q.device)


def _checked(
    name: str, value: Scale | None, shape: Sequence[int], device: torch.device
) -> tuple[Scale, ScaleKind]:
    if value is None:
        return 1.0, "number"
    if not isinstance(value, torch.Tensor):
        return require_number(name, value), "number"
    if value.numel() == 1 and value.is_floating_point() and value.device.type == "cpu" != device.type:
        return require_number(name, require_tensor(name, value).item()), "number"
    require_tensor(name, value, device)
    if not value.is_floating_point():
        raise refusal(name, shown(value), "a number or a float tensor")
    if value.dim() == len(shape) and _broadcasts(value.shape, shape):
        if any(size != 1 for size in value.shape[:-1]):
            if value.dtype != torch.float32:  # converting would copy a pool's worth at every call
                raise refusal(name, shown(value), "float32, for scales by page or token")
            return value.expand(shape), "token"
    elif value.numel() == 1:
        value = value.reshape(1)
    elif value.shape != (shape[-1],):
        accepted = f"one element, [{shape[-1]}], or rank {len(shape)} that broadcasts to {list(shape)}"
        raise refusal(name, shown(value), accepted)
    return value.float().expand(shape), "head"


def _broadcasts(found: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size == 1 or size == full for size, full in zip(found, wanted, strict=True))
