"""The mask that transformers' eager attention would get, without the cost of making it.

Some models add to their mask, slice it, or use it in an attention of their own, and are right only with
eager's: floats, which are never left out. Most just hand it on, and for those it need not exist.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import sdpa_mask

# These read no values. torch.compile asks most of them of a mask that is passed into compiled code.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "_base"),
    *("is_cuda", "is_leaf", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
)
_METHODS = (
    *("size", "dim", "numel", "stride", "storage_offset", "untyped_storage"),
    *("is_floating_point", "is_conj", "is_neg", "_is_view"),
)
_DESCRIBING = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
)


class LazyMask(torch.Tensor):
    """An additive `[B, 1, q_len, kv_len]` mask, whose floats are made when an operation first reads them."""

    seen: torch.Tensor | None
    """The mask as bools, unless `causal` says it all."""
    causal: bool
    """Without `seen`: whether query i sees keys up to i, or all."""
    floats: torch.Tensor | None
    """Once made, these are the mask, since a model may write to them."""

    @staticmethod
    def of(
        shape: Any, dtype: torch.dtype, device: Any, seen: torch.Tensor | None, causal: bool
    ) -> "LazyMask":
        # Code that went round __torch_function__ would read NaN.
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
        mask.seen, mask.causal, mask.floats = seen, causal, None
        return mask

    def is_plain(self, q_len: int, kv_len: int) -> bool:
        """Whether `causal` alone says what so many queries see of so many keys."""
        fits = not self.causal or self.shape[2:] == (q_len, kv_len)
        return self.floats is None and self.seen is None and fits

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, LazyMask) and mask.floats is None:
            if func is torch.Tensor.contiguous:  # as `generate` does for a static cache
                return mask
            if func is torch.Tensor.to:  # as a device map does before each layer
                empty = torch.empty(0, dtype=mask.dtype, device=mask.device)
                moved = empty.to(*args[1:], **kwargs)
                if moved is empty:
                    return mask
                if moved.dtype == mask.dtype:
                    seen = None if mask.seen is None else mask.seen.to(moved.device)
                    return LazyMask.of(mask.shape, mask.dtype, moved.device, seen, mask.causal)
        args, kwargs = tree_map_only(LazyMask, as_floats, (args, kwargs))
        return func(*args, **kwargs)


def as_floats(mask: LazyMask) -> torch.Tensor:
    if mask.floats is None:
        floats = torch.full(mask.shape, torch.finfo(mask.dtype).min, dtype=mask.dtype, device=mask.device)
        if mask.seen is not None:
            mask.floats = floats.masked_fill_(mask.seen, 0)
        else:
            mask.floats = floats.triu_(1) if mask.causal else floats.zero_()
    return mask.floats


def lazy_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **keywords: Any,
) -> LazyMask:
    """transformers' mask interface. `sdpa_mask` gives None for a mask that is plainly causal, or all seen."""
    seen = sdpa_mask(batch_size, q_length, kv_length, device=device, **keywords)
    causal = q_length > 1 and keywords.get("allow_is_causal_skip", True)
    shape = (batch_size, 1, q_length, kv_length) if seen is None else seen.shape
    return LazyMask.of(shape, dtype, device, seen, causal)
