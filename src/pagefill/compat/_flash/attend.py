"""Rotates, appends and attends, in FlashAttention's shapes. Refusals use the core's names for arguments."""

from typing import Any

import torch

import pagefill
from pagefill.compat._flash.append import New, check_new, check_room, make_room, new_tokens
from pagefill.compat._flash.key_ranges import check_spans, key_ranges
from pagefill.compat._flash.keys import Keys, Lengths, Paged, Ragged, Rectangular
from pagefill.compat._flash.rotary import Rotary, embed
from pagefill.compat._flash.rows import heads_first, rows_like, rows_of
from pagefill.compat._flash.scores import Descales, latent, scales_of
from pagefill.compat._flash.step import run_step
from pagefill.compat._shared import Window, is_invariant, plain, rename, window_of
from pagefill.compat._tokens import is_checked
from pagefill.errors import (
    PagefillError,
    error_about,
    refusal,
    require_flag,
    require_integer,
    require_tensor,
    shown,
)
from pagefill.planner.validation import check_table
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import FAR, describe_masking
from pagefill.spec.table import as_integers

NAMES = {"scale": "softmax_scale", "window": "window_size", "k_cache": "k", "v_cache": "v"}
NAMES |= {"kv_lens": "seqused_k", "kv_indptr": "cu_seqlens_k", "page_indices": "k"}
CACHE_NAMES = {"scale": "softmax_scale", "kv_lens": "cache_seqlens", "return_lse": "return_softmax_lse"}
Result = torch.Tensor | tuple[torch.Tensor, ...]


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    return_lse: bool,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    kv_lens: Lengths = None,
    block_table: torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    new: New | None = None,
    qv: torch.Tensor | None = None,
    descales: Descales | None = None,
    attention_chunk: int | None = 0,
    out: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The output, shaped as `q` is, and perhaps lse: `[Hq, T]`, or for a rectangular `q` `[B, Hq, q_len]`.

    `k` and `v` are pages with `block_table`, else ragged with `cu_seqlens_k`, else rectangular.
    """
    rows = rows_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    requests = rows.bounds.shape[0] - 1
    keys: Keys
    if block_table is not None:
        if kv_lens is None and cu_seqlens_k is not None:
            kv_lens = as_integers("cu_seqlens_k", cu_seqlens_k, [requests + 1]).diff()
        keys = Paged(k, v, requests, kv_lens, block_table, cache_batch_idx)
    elif cu_seqlens_k is not None:
        keys = Ragged(k, v, requests, kv_lens, cu_seqlens_k)
    else:
        keys = Rectangular(k, v, requests, kv_lens, cache_batch_idx)

    causal, window = require_flag("causal", plain(causal)), window_of(window_size)
    chunk = 0 if attention_chunk is None else require_integer("attention_chunk", plain(attention_chunk), 0)
    has_ranges = chunk or cache_leftpad is not None or seqused_q is not None
    if has_ranges:
        check_spans(rows, keys, cache_leftpad, seqused_q)
    if new is not None:
        assert not isinstance(keys, Ragged)
        new_k = new.k
        check_new(new_k, keys, q.device)
        if new.rotary is not None:
            rows, new_k = embed(new.rotary, rows, new_k, keys, causal or window != (-1, -1) or chunk > 0)
        slots = make_room(new_k, keys)
    rule = {}
    if has_ranges and requests:
        sides = window[0], 0 if causal else window[1]
        rule["key_ranges"] = key_ranges(
            rows, keys.lengths(), cache_leftpad, seqused_q, sides, min(chunk, FAR)
        )
        window = -1, -1

    out_scale = None
    if descales is not None and any(descale is not None for descale in descales):
        if qv is not None and (descales[1] is not None or descales[2] is not None):
            raise error_about("qv", "came with k_descale or v_descale, which pagefill does not support")
        scales, out_scale = scales_of(rows, k, descales)
        options |= scales
    options |= {"causal": causal, "scale": plain(scale), "window": window, "softcap": plain(softcap)}
    options["return_lse"] = return_lse
    if out is not None:
        options["out"] = _rows_of_out(out, q)
    queries = rows.values if qv is None else _with_qv(rows.values, qv, q, v)

    def operands() -> tuple[torch.Tensor, torch.Tensor, pagefill.Batch]:
        pair = (keys.k, keys.v) if qv is None else latent(keys.k, keys.v)
        return keys.operands(*pair, rows.bounds, **rule)

    try:
        k_read, v_read, batch = operands()
        if new is not None:
            _check_attention(queries, k_read, v_read, batch, options)
            check_room(new_k, slots, k)
            pagefill.write_kv(new_k.values, new.v, k, v, slots)
            if qv is not None:  # which may have read a copy
                k_read, v_read, batch = operands()
        result = pagefill.attention(queries, k_read, v_read, batch, **options)
    except PagefillError as error:
        if isinstance(keys, Rectangular):
            error.args = (str(error).replace("req_to_token", "the cache"),)
            rename(error, {"req_indices": "cache_batch_idx", "block_table": "cache_batch_idx"})
        raise

    values, lse = (result, None) if isinstance(result, torch.Tensor) else result
    if out_scale is not None:
        values.mul_(out_scale)
    if out is None:
        out = values if cu_seqlens_q is not None else values.unflatten(0, q.shape[:2])
    return out, None if lse is None else heads_first(lse, q)


def attend_to_cache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    appended: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None, Rotary],
    cache_seqlens: Lengths,
    num_splits: int,
    *numbers: Any,
    block_table: torch.Tensor | None,
    cache_batch_idx: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`attend`, for `flash_attn_with_kvcache`. `appended` is what `new_tokens` takes."""
    k, v, new_bounds, rotary = appended
    if rotary.cos is None and rotary.sin is None and (new_bounds is None or k is None):
        tables = cache_seqlens, block_table, cache_batch_idx, cu_seqlens_q
        if result := run_step(q, k_cache, v_cache, k, v, *tables, (num_splits, *numbers), keywords):
            return result
    if require_tensor("k_cache", k_cache).dim() != 4:
        raise refusal("k_cache", shown(k_cache), "[pages or requests, tokens, heads, head size]")
    new = new_tokens(*appended)
    if cache_seqlens is None:
        if new is not None:
            raise refusal("cache_seqlens", None, "each request's count of cached keys, to append after")
        if block_table is None:
            cache_seqlens = k_cache.shape[1]
    return attend(
        q, k_cache, v_cache, *numbers, cu_seqlens_q=cu_seqlens_q, kv_lens=cache_seqlens,
        block_table=block_table, cache_batch_idx=cache_batch_idx, new=new, invariant=is_invariant(num_splits),
        **keywords,
    )  # fmt: skip


def _rows_of_out(out: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    if require_tensor("out", out).shape[:-1] != q.shape[:-1]:
        raise refusal("out", shown(out), f"the tokens and heads of q, {shown(q)}")
    rows = out.flatten(0, -3)
    if rows.data_ptr() != out.data_ptr():
        raise refusal("out", f"strided {list(out.stride())}", "one stride from each token to the next")
    return rows


def _with_qv(rows: torch.Tensor, qv: torch.Tensor, q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    leading = rows_like("qv", qv, "q", q)
    if qv.dtype != q.dtype or qv.shape[-1:] != require_tensor("v_cache", v).shape[-1:]:
        raise refusal("qv", shown(qv), "the dtype of q and the head size of V")
    return torch.cat([leading, rows], -1)


def _check_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: pagefill.Batch, options: dict[str, Any]
) -> None:
    """Raise what `attention` would, before anything is written."""
    pagefill.explain(q, k, v, batch, **options)
    if is_checked(q):
        masking = describe_masking(options["causal"], options["window"], 0, batch._table.rule)
        check_table(batch._table, len(q), describe_cache(k, v), masking)
