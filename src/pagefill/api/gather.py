"""`gather`, the public call."""

from typing import overload

import torch

from pagefill import env
from pagefill.jit.streams import current_place, is_capturing, made_current
from pagefill.planner.validation import check_table
from pagefill.runtime.batch_state import kept
from pagefill.runtime.gather_indices import (
    check_kept,
    kept_indices,
    kernels_for,
    key_bound,
    no_bound,
    route_for,
)
from pagefill.runtime.gather_path import copy_rows
from pagefill.spec.batch import Batch
from pagefill.spec.checks import check_table_tensors, describe_pool, is_traced, table_of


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
    if is_traced(k_cache):
        if key_bound(table, cache) is None:
            raise no_bound("a compiled gather")
        k, v, starts = torch.ops.pagefill.gather(k_cache=k_cache, v_cache=v_cache, **table._asdict())
        return k, None if v_cache is None else v, starts

    kernels_for(device)  # refuses a device that has none
    with made_current(device):
        place, pool = current_place(device), (cache.pages, cache.page_size)
        may_wait = not is_capturing(place)
        if env.checks_tables() and may_wait:
            check_table(table, None, cache, None)
        elif device.type == "cpu":
            kept(batch, ("checked", *pool), lambda: check_table(table, None, cache, None))
        route = kept(batch, ("route", *pool, place), lambda: route_for(table, cache, device, mark_bad=True))
        indices = kept_indices(batch, cache, route, device, place)
        if env.checks_gather() and may_wait:
            check_kept(batch, cache, route, indices, device, place)
        starts = kept(batch, ("cu_seqlens_k", *pool, place), lambda: indices.starts.int().contiguous())
        return *copy_rows(cache, k_cache, v_cache, indices, cache.dtype), starts
