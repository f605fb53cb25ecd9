"""`gather`, the public call."""

from typing import overload

import torch

from pagefill.runtime.gather_indices import key_bound, no_bound
from pagefill.runtime.gather_path import gather_batch
from pagefill.spec.batch import Batch
from pagefill.spec.call import check_table_tensors, describe_pool, table_of
from pagefill.spec.memory import needs_operators


@overload
def gather(
    k_cache: torch.Tensor, v_cache: torch.Tensor, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]: ...
@overload
def gather(k_cache: torch.Tensor, v_cache: None, batch: Batch) -> tuple[torch.Tensor, None, torch.Tensor]: ...
def gather(
    k_cache: torch.Tensor, v_cache: torch.Tensor | None, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Copy each request's keys and values end to end, for any dense kernel.

    On a GPU the batch needs `max_kv_tokens`, unless it is a page list. Pass None for a V that is a view of K.

    Returns:
        Contiguous `k` `[rows, H, D]` and `v` `[rows, H, Dv]` (or None) in the cache's dtype, and int32
        `cu_seqlens_k` `[B + 1]`. Request b has rows `cu_seqlens_k[b]:cu_seqlens_k[b + 1]`; all other rows are
        unspecified. The batch's layers share `cu_seqlens_k`, so do not change it.
    """
    table = table_of(batch)
    cache, device = describe_pool(k_cache, v_cache, table), k_cache.device
    check_table_tensors(table, device)
    if needs_operators(k_cache, v_cache) or batch._is_wrapped:
        if key_bound(table, cache) is None:
            raise no_bound("a compiled gather")
        k, v, starts = torch.ops.pagefill.gather(k_cache=k_cache, v_cache=v_cache, **table._asdict())
        return k, None if v_cache is None else v, starts
    return gather_batch(k_cache, v_cache, cache, batch)
