"""`gather`, the public call."""

from typing import Any, overload

import torch

from pagefill.runtime.gather_indices import key_bound, no_bound
from pagefill.runtime.gather_path import gather_batch
from pagefill.spec.batch import Batch
from pagefill.spec.call import Cached, check_table_tensors, describe_pool, table_of
from pagefill.spec.memory import needs_operators
from pagefill.spec.packed import FORMATS, Packed, require_aligned, unpacked


@overload
def gather(
    k_cache: Cached, v_cache: Cached, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]: ...
@overload
def gather(k_cache: Cached, v_cache: None, batch: Batch) -> tuple[torch.Tensor, None, torch.Tensor]: ...
def gather(
    k_cache: Cached, v_cache: Cached | None, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Copy each request's keys and values end to end, for any dense kernel.

    On a GPU the batch needs `max_kv_tokens`, unless it is a page list. Pass None for a V that is a view of K.

    Returns:
        Contiguous `k` `[rows, H, D]` and `v` `[rows, H, Dv]` (or None) in the cache's dtype, and int32
        `cu_seqlens_k` `[B + 1]`. Request b has rows `cu_seqlens_k[b]:cu_seqlens_k[b + 1]`; all other rows are
        unspecified. The batch's layers share `cu_seqlens_k`, so do not change it. From a `packed_view`,
        `k` is bf16 and `v` a view of it.
    """
    if not isinstance(k_cache, Packed):
        return _gather(k_cache, v_cache, batch, "")
    data, cache_format = unpacked(k_cache, v_cache, may_lack_v=True)
    k, _, starts = _gather(data, None, batch, cache_format)
    return k, None if v_cache is None else k[..., : FORMATS[cache_format].quantised], starts


def _gather(
    k_cache: torch.Tensor, v_cache: Any, batch: Batch, cache_format: str
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    table = table_of(batch)
    cache, device = describe_pool(k_cache, v_cache, table, cache_format), k_cache.device
    check_table_tensors(table, device)
    if needs_operators(k_cache, v_cache) or batch._is_wrapped:
        if key_bound(table, cache) is None:
            raise no_bound("a compiled gather")
        k, v, starts = torch.ops.pagefill.gather(
            k_cache=k_cache, v_cache=v_cache, cache_format=cache_format, **table._asdict()
        )
        return k, None if v_cache is None else v, starts
    if cache_format:
        require_aligned(k_cache)
    return gather_batch(k_cache, v_cache, cache, batch)
