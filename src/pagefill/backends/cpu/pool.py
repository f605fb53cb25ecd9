"""Reads some slots of K or V out of a cache, in any layout."""

import math

import torch

from pagefill.kv.on_cpu import unpack
from pagefill.spec.cache import VECTOR_BYTES, Cache
from pagefill.spec.scales import Scale


class Pool:
    """One of a layer's two cache tensors, with its scale."""

    def __init__(self, tensor: torch.Tensor, scale: Scale, cache: Cache, *, values: bool) -> None:
        self._cache, self._scale, self._values = cache, scale, values
        self._stored = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        if cache.layout != "vectorized" and cache.pages > 0:
            # `index_select` copies whole rows, but along one axis: so each stride becomes steps of one unit.
            strides = cache.v_strides if values else cache.k_strides
            unit = math.gcd(*strides) or 1
            self._page_step, self._row_step, head_step = (stride // unit for stride in strides)
            self._head_starts = torch.arange(cache.heads, device="cpu")[:, None] * head_step
            last = (cache.pages - 1) * self._page_step + (cache.page_size - 1) * self._row_step
            last += (cache.heads - 1) * head_step
            self._rows = self._stored.as_strided((last + 1, tensor.shape[-1]), (unit, 1))

    def read(self, page: torch.Tensor | slice, row: torch.Tensor | int, dtype: torch.dtype) -> torch.Tensor:
        """Real values `[H, keys, size]`. A slice, of a `[slots, H, D]` cache only, needs no copy."""
        if isinstance(page, slice):
            stored = self._stored[page].transpose(0, 1)
        elif self._cache.layout == "vectorized":
            stored = self._from_vectors(page, row).transpose(0, 1)
        else:
            steps = self._head_starts + (page * self._page_step + row * self._row_step)
            stored = self._rows.index_select(0, steps.flatten()).view(*steps.shape, -1)
        if self._cache.packed is not None:
            return unpack(stored, self._cache.packed)[
                ..., : self._cache.value_size if self._values else None
            ].to(dtype)
        real = stored if stored.dtype == dtype else stored.view(self._cache.dtype).to(dtype)
        if isinstance(self._scale, torch.Tensor):
            return real * self._scale[page, row].T.unsqueeze(-1)
        return real if self._scale == 1 else real * self._scale

    def _from_vectors(self, page: torch.Tensor, row: torch.Tensor | int) -> torch.Tensor:
        stored, x = self._stored, self._stored.shape[-1]
        if self._values:
            return stored[page, :, row // x, :, row % x].contiguous()
        offsets = (stored.storage_offset(), *stored.stride()[:-1])
        if stored.data_ptr() % VECTOR_BYTES == 0 and math.gcd(*offsets) % x == 0:
            stored = stored.view(torch.complex128)  # each vector as one element, which indexes far faster
        return stored[page, :, :, row].flatten(2).contiguous().view(self._stored.dtype)
