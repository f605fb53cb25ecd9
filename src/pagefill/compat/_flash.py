"""The part of `flash_attn_with_kvcache` that FlashAttention 2 and 3 share."""

from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.compat._shared import locate, slots_at
from pagefill.errors import PagefillError, refusal, require_integer, require_tensor, shown
from pagefill.table import as_integers


class Rows(NamedTuple):
    """Tokens end to end, `[T, heads, size]`, and where each request's begin."""

    values: torch.Tensor
    bounds: torch.Tensor


def unit_stride(name: str, tensor: torch.Tensor, axes: tuple[str, ...]) -> torch.Tensor:
    """FlashAttention copies an input whose last axis is strided."""
    if require_tensor(name, tensor).dim() != len(axes):
        raise refusal(name, shown(tensor), f"[{', '.join(axes)}]")
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def ragged(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return unit_stride(name, tensor, ("tokens", "heads", "head size"))


def rows_of(
    name: str, tensor: torch.Tensor, bounds_name: str = "", bounds: torch.Tensor | None = None
) -> Rows:
    """A ragged tensor if it has `bounds`, and otherwise a rectangular one."""
    if bounds is not None:
        tensor = ragged(name, tensor)
        return Rows(tensor, _vector(bounds_name, bounds, "requests + 1", tensor.device))
    tensor = unit_stride(name, tensor, ("requests", "tokens", "heads", "head size"))
    requests, length = tensor.shape[:2]
    starts = torch.arange(requests + 1, dtype=torch.int32, device=tensor.device) * length
    return Rows(tensor.flatten(0, 1), starts)


def new_rows(
    k: torch.Tensor | None, v: torch.Tensor | None, cu_seqlens_k_new: torch.Tensor | None = None
) -> tuple[Rows, Rows] | None:
    if k is None and v is None and cu_seqlens_k_new is None:
        return None
    keys, values = (
        rows_of(name, require_tensor(name, x), "cu_seqlens_k_new", cu_seqlens_k_new)
        for name, x in (("k", k), ("v", v))
    )
    if values.values.shape[0] != keys.values.shape[0] or values.bounds.shape != keys.bounds.shape:
        raise refusal("v", shown(v), f"the tokens of k, {shown(k)}")
    return keys, values


def attend_to_cache(
    q: Rows,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    new: tuple[Rows, Rows] | None,
    cache_seqlens: int | torch.Tensor | None,
    cache_batch_idx: torch.Tensor | None,
    table_name: str,
    table: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Append the `new` keys and values, then attend. A cache without a table has one page a request."""
    device, requests = q.values.device, len(q.bounds) - 1
    if require_tensor("k_cache", k_cache, device).dim() != 4:
        raise refusal("k_cache", shown(k_cache), "[pages or requests, tokens, heads, head size]")
    page_size = k_cache.shape[1]
    if cache_batch_idx is not None:
        if table is not None:
            raise PagefillError(f"cache_batch_idx came with {table_name}; expected at most one of them")
        table_name, table = "k_cache", _vector("cache_batch_idx", cache_batch_idx, requests, device)[:, None]
    elif table is not None:
        table = as_integers(table_name, require_tensor(table_name, table, device), [requests, "max_pages"])
    elif k_cache.shape[0] != requests:
        raise refusal("k_cache", shown(k_cache), f"a row for each of the {requests} requests")
    else:
        table_name, table = "k_cache", torch.arange(requests, dtype=torch.int32, device=device)[:, None]

    width = table.shape[1]
    if isinstance(cache_seqlens, torch.Tensor):
        cached = _vector("cache_seqlens", cache_seqlens, requests, device)
    elif cache_seqlens is None and new is None:
        cached = table.new_full((requests,), width * page_size)
    else:
        cached = table.new_full((requests,), require_integer("cache_seqlens", cache_seqlens, 0))

    if new is None:
        batch = pagefill.Batch.from_block_table(q.bounds, table, cached)
    else:
        keys, values = new
        if len(keys.bounds) != requests + 1:
            raise refusal("k", f"for {len(keys.bounds) - 1} requests", f"the {requests} of q")
        batch = pagefill.Batch.from_block_table(q.bounds, table, cached + keys.bounds.diff())
        pagefill.explain(q.values, k_cache, v_cache, batch, **options)  # refuses before anything is written
        if requests:
            owner, place, real = locate(keys.bounds, len(keys.values))
            spans = table.flatten(), owner * width, (owner + 1) * width
            slots = slots_at(*spans, cached[owner] + place, real, page_size, table_name)
            pagefill.write_kv(keys.values, values.values, k_cache, v_cache, slots)
    return with_lse(pagefill.attention(q.values, k_cache, v_cache, batch, **options))


def with_lse(
    result: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (result, None) if isinstance(result, torch.Tensor) else result


def heads_first(lse: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """lse as `[Hq, T]` for a ragged `q`, and `[B, Hq, q_len]` for a rectangular one."""
    return lse.view(q.shape[:-1]).transpose(-1, -2).contiguous()


def _vector(name: str, value: torch.Tensor, size: int | str, device: torch.device) -> torch.Tensor:
    return as_integers(name, require_tensor(name, value, device), [size])
