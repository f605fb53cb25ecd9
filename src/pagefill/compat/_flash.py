"""The part of `flash_attn_with_kvcache` that FlashAttention 2 and 3 share."""

from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.compat._shared import rename
from pagefill.compat._tokens import bounds_of, is_checked, locate, slots_at, vector
from pagefill.errors import PagefillError, refusal, require_integer, require_tensor, shown
from pagefill.planner.validation import check_table
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import FAR, describe_masking
from pagefill.spec.table import as_integers

NAMES = {"scale": "softmax_scale", "window": "window_size"}
VARLEN_NAMES = NAMES | {"k_cache": "k", "v_cache": "v", "return_lse": "return_attn_probs"}
CACHE_NAMES = NAMES | {"kv_lens": "cache_seqlens", "return_lse": "return_softmax_lse"}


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
        return Rows(tensor, bounds_of(bounds_name, bounds, tensor.device))
    tensor = unit_stride(name, tensor, ("requests", "tokens", "heads", "head size"))
    requests, length = tensor.shape[:2]
    starts = torch.arange(requests + 1, dtype=torch.int32, device=tensor.device) * length
    return Rows(tensor.flatten(0, 1), starts)


def new_rows(
    k: torch.Tensor | None, v: torch.Tensor | None, cu_seqlens_k_new: torch.Tensor | None = None
) -> tuple[Rows, Rows] | None:
    if k is None and v is None and cu_seqlens_k_new is None:
        return None
    keys = rows_of("k", require_tensor("k", k), "cu_seqlens_k_new", cu_seqlens_k_new)
    values = rows_of("v", require_tensor("v", v, keys.values.device), "cu_seqlens_k_new", cu_seqlens_k_new)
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
    num_splits: int,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Append the `new` keys and values, then attend. A cache without a table has one page a request."""
    device, requests = q.values.device, len(q.bounds) - 1
    if require_tensor("k_cache", k_cache, device).dim() != 4:
        raise refusal("k_cache", shown(k_cache), "[pages or requests, tokens, heads, head size]")
    options["invariant"] = require_integer("num_splits", num_splits, -1) == 1
    if cache_batch_idx is not None:
        if table is not None:
            raise PagefillError(f"cache_batch_idx came with {table_name}; expected at most one of them")
        table_name = "cache_batch_idx"
        table = vector(table_name, cache_batch_idx, requests, device)[:, None]
    elif table is not None:
        table = as_integers(table_name, require_tensor(table_name, table, device), [requests, "max_pages"])
    elif k_cache.shape[0] != requests:
        raise refusal("k_cache", shown(k_cache), f"a row for each of the {requests} requests")
    else:
        table_name, table = "k_cache", torch.arange(requests, dtype=torch.int32, device=device)[:, None]

    if isinstance(cache_seqlens, torch.Tensor):
        cached = vector("cache_seqlens", cache_seqlens, requests, device)
    elif cache_seqlens is None and new is None:
        cached = table.new_full((requests,), table.shape[1] * k_cache.shape[1])
    else:
        cached = table.new_full((requests,), min(require_integer("cache_seqlens", cache_seqlens, 0), FAR))

    try:
        if new is None:
            batch = pagefill.Batch.from_block_table(q.bounds, table, cached)
        else:
            batch = _append(q, k_cache, v_cache, *new, cached, table, options)
        return with_lse(pagefill.attention(q.values, k_cache, v_cache, batch, **options))
    except PagefillError as error:
        rename(error, {"block_table": table_name})
        raise


def _append(
    q: Rows,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    keys: Rows,
    values: Rows,
    cached: torch.Tensor,
    table: torch.Tensor,
    options: dict[str, Any],
) -> pagefill.Batch:
    """Store the new tokens, unless `attention` would refuse the batch that holds them, which is returned."""
    (requests, width), tokens = table.shape, len(keys.values)
    require_tensor("k", keys.values, table.device)
    if len(keys.bounds) != requests + 1:
        raise refusal("k", f"for {len(keys.bounds) - 1} requests", f"the {requests} of q")
    counts = keys.bounds.diff()
    in_order = (counts >= 0).all() & (keys.bounds >= 0).all() & (keys.bounds <= tokens).all()
    if is_checked(table) and not in_order:
        raise refusal(
            "cu_seqlens_k_new", shown(keys.bounds.tolist()), f"rising bounds within k's {tokens} tokens"
        )
    # On a GPU, a negative length makes the request NaN.
    lens = torch.where(in_order & (cached >= 0), cached + counts, cached.clamp(max=-1))
    batch = pagefill.Batch.from_block_table(q.bounds, table, lens)
    pagefill.explain(q.values, k_cache, v_cache, batch, **options)
    cache = describe_cache(k_cache, v_cache)
    if is_checked(table):
        masking = describe_masking(options["causal"], options["window"], 0, "none")
        check_table(batch._table, len(q.values), cache, masking)
    if requests:
        owner, place, real = locate(keys.bounds, tokens)
        spans = table.flatten(), owner * width, (owner + 1) * width
        slots = slots_at(*spans, cached[owner] + place, real & (lens[owner] >= 0), cache, "block_table")
        pagefill.write_kv(keys.values, values.values, k_cache, v_cache, slots)
    return batch


def with_lse(
    result: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (result, None) if isinstance(result, torch.Tensor) else result


def heads_first(lse: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """lse as `[Hq, T]` for a ragged `q`, and `[B, Hq, q_len]` for a rectangular one."""
    return lse.view(q.shape[:-1]).transpose(-1, -2).contiguous()
