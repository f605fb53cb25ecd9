"""FlashAttention-2's inference calls, from the `flash_attn` package, on any of pagefill's backends."""

from collections.abc import Sequence

import torch

import pagefill
from pagefill.compat._flash import (
    CACHE_NAMES,
    VARLEN_NAMES,
    attend_to_cache,
    heads_first,
    new_rows,
    ragged,
    rows_of,
    with_lse,
)
from pagefill.compat._shared import peer_names, refuse_dropout, refuse_given, window_of
from pagefill.spec.table import as_integers

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


@peer_names(**VARLEN_NAMES, kv_lens="cu_seqlens_k.diff()")
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Attention of `q` `[T, Hq, D]` over `[keys, H, D]`, or with `block_table` over `[P, S, H, D]`.

    Returns the output; with `return_attn_probs`, also lse `[Hq, T]` and an empty tensor. Results always
    repeat, whatever `deterministic` says, and lengths are read on the device, so nothing waits for it.
    """
    refuse_dropout(dropout_p)
    q = ragged("q", q)
    cu_seqlens_k = as_integers("cu_seqlens_k", cu_seqlens_k, ["requests + 1"])
    if block_table is None:
        k, v = ragged("k", k), ragged("v", v)
        batch = pagefill.Batch.from_varlen(cu_seqlens_q, cu_seqlens_k)
    else:
        batch = pagefill.Batch.from_block_table(cu_seqlens_q, block_table, cu_seqlens_k.diff())
    result = pagefill.attention(
        q,
        k,
        v,
        batch,
        causal=causal,
        scale=softmax_scale,
        window=window_of(window_size, max_seqlen_k),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=return_attn_probs,
    )
    out, lse = with_lse(result)
    return out if lse is None else (out, heads_first(lse, q), q.new_empty(0))


@peer_names(**CACHE_NAMES)
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Attention of `q` `[B, q_len, Hq, D]` over a cache, after `k` and `v` are stored at `cache_seqlens`.

    Returns the output; with `return_softmax_lse`, also lse `[B, Hq, q_len]`.
    """
    refuse_given(rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_leftpad=cache_leftpad)
    out, lse = attend_to_cache(
        rows_of("q", q),
        k_cache,
        v_cache,
        new_rows(k, v),
        cache_seqlens,
        cache_batch_idx,
        "block_table",
        block_table,
        num_splits,
        causal=causal,
        scale=softmax_scale,
        window=window_of(window_size),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=return_softmax_lse,
    )
    out = out.unflatten(0, q.shape[:2])
    return out if lse is None else (out, heads_first(lse, q))
