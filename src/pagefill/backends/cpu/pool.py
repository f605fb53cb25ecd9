"""Reads some slots of K or V out of a cache, in any layout."""

import math

import torch

from pagefill.cache import Cache
from pagefill.scales import Scale


class Pool:
    """One of a layer's two cache tensors, with its scale."""

    def __init__(self, tensor: torch.Tensor, scale: Scale, cache: Cache, *, values: bool) -> None:
        self._cache, self._scale, self._values = cache, scale, values
        self._stored = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor

    def read(self, slots: torch.Tensor | range, dtype: torch.dtype) -> torch.Tensor:
        """Real values `[H, slots, size]`. A range, of a `[slots, H, D]` cache only, needs no copy."""
        if isinstance(slots, range):
            stored = self._stored[slots.start : slots.stop]
        elif self._cache.layout == "vectorized":
            stored = self._from_vectors(slots)
        else:
            stored = self._from_rows(slots)
        real = stored.view(self._cache.dtype).to(dtype)
        if isinstance(self._scale, torch.Tensor):
            real = real * self._scales(self._scale, slots).unsqueeze(-1)
        elif self._scale != 1:
            real = real * self._scale
        return real.transpose(0, 1)

    def _scales(self, scale: torch.Tensor, slots: torch.Tensor | range) -> torch.Tensor:
        return scale[slots.start : slots.stop, 0] if isinstance(slots, range) else scale[self._places(slots)]

    def _from_rows(self, slots: torch.Tensor) -> torch.Tensor:
        stored = self._stored
        if stored.dim() == 3:
            return stored.index_select(0, slots)
        # `index_select` copies whole rows, and takes one axis: view pages and rows as steps of a common unit.
        pages, size, heads, columns = stored.shape
        unit = math.gcd(stored.stride(0), stored.stride(1)) or 1
        page_step, row_step = stored.stride(0) // unit, stored.stride(1) // unit
        steps = (pages - 1) * page_step + (size - 1) * row_step + 1
        if page_step != size * row_step or row_step != 1:
            page, row = self._places(slots)
            slots = page * page_step + row * row_step
        return stored.as_strided((steps, heads, columns), (unit, *stored.stride()[2:])).index_select(0, slots)

    def _from_vectors(self, slots: torch.Tensor) -> torch.Tensor:
        page, row = self._places(slots)
        if self._values:
            x = self._stored.shape[-1]
            return self._stored[page, :, row // x, :, row % x].contiguous()
        return self._stored[page, :, :, row].flatten(2).contiguous()

    def _places(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return slots // self._cache.page_size, slots % self._cache.page_size
