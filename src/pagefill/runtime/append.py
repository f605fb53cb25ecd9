"""Checks and runs an append on a GPU: `Batch.slots`, `write_kv` and the new lengths in one launch."""

import torch
from torch import Tensor

from pagefill.runtime.gather_indices import kernels_for
from pagefill.spec import memory
from pagefill.spec.table import Table
from pagefill.spec.write import describe_write


class Append:
    """For later tensors with the shapes, strides and dtypes of these. It keeps none of them.

    `k` and `v` hold the same number of tokens for each request. `cached` is a block table without them.
    """

    def __init__(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cached: Table) -> None:
        slots = torch.empty(len(k), dtype=torch.int64, device=k.device)
        cache, *sides = describe_write(k, v, k_cache, v_cache, slots, None, None, False)
        memory.require_writable("k_cache", k_cache, {})
        memory.require_writable("v_cache", v_cache, {})
        self._launch = kernels_for(k.device).appender(cache, *sides, cached)
        self._new_bytes = max(memory.extent(k), memory.extent(v))
        self._cache_bytes = max(memory.extent(k_cache), memory.extent(v_cache))
        self._good_gaps: set[int] = set()

    def __call__(
        self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, cached: Tensor
    ) -> Tensor | None:
        """The new lengths; or None, with nothing written, if tensors are unaligned or may share memory."""
        k_at, v_at, k_cache_at, v_cache_at = (
            k.data_ptr(),
            v.data_ptr(),
            k_cache.data_ptr(),
            v_cache.data_ptr(),
        )
        if (k_at | v_at | k_cache_at | v_cache_at) & 15:
            return None
        below, above, gap = -self._new_bytes, self._cache_bytes, v_cache_at - k_cache_at
        for distance in (k_at - k_cache_at, k_at - v_cache_at, v_at - k_cache_at, v_at - v_cache_at):
            if below < distance < above:
                if any(memory.may_overlap(new, cache) for new in (k, v) for cache in (k_cache, v_cache)):
                    return None
                break
        if -above < gap < above and gap not in self._good_gaps:  # as when K and V interleave in one buffer
            if memory.may_overlap(k_cache, v_cache):
                return None
            self._good_gaps.add(gap)
        lens = (
            torch.empty_like(cached)
            if cached.dtype is torch.int32
            else torch.empty_like(cached, dtype=torch.int32)
        )
        self._launch(k_at, v_at, k_cache_at, v_cache_at, table.data_ptr(), cached.data_ptr(), lens.data_ptr())
        return lens
