"""FlashAttention-2's functions. `return_attn_probs` adds lse, and an empty tensor for dropout's mask."""

import functools
from typing import Any

import torch

from pagefill.compat._flash.attend import CACHE_NAMES, NAMES, Result, attend, attend_to_cache
from pagefill.compat._flash.forward_only import forward_only
from pagefill.compat._flash.rotary import Rotary
from pagefill.compat._flash.rows import RAGGED, RECTANGULAR, unpacked
from pagefill.compat._shared import Window, missing_name, peer_names, refuse_dropout
from pagefill.errors import refusal

__getattr__ = functools.partial(missing_name, __name__)
_NAMES = NAMES | {"kv_lens": "cu_seqlens_k.diff()", "return_lse": "return_attn_probs"}
_KV_NAMES = _NAMES | {"k_cache": "kv", "v_cache": "kv"}
_QKV_NAMES = _NAMES | dict.fromkeys(("q", "k_cache", "v_cache"), "qkv")


def _forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: tuple[Any, ...], probs: bool, **tables: Any
) -> Result:
    dropout_p, scale, causal, window_size, softcap, slopes = options
    refuse_dropout(dropout_p)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        if tables and tables[name] is None:
            raise refusal(name, None, "[requests + 1] values")
    out, lse = attend(q, k, v, scale, causal, window_size, softcap, probs, alibi_slopes=slopes, **tables)
    return out if lse is None else (out, lse, q.new_empty(0))


@peer_names(**_NAMES)
@forward_only
def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention of `q` `[B, q_len, Hq, D]` over `k` and `v` `[B, kv_len, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _forward(q, k, v, options, return_attn_probs)


@peer_names(**_KV_NAMES)
@forward_only
def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    k, v = unpacked("kv", kv, 2, RECTANGULAR)
    return _forward(q, k, v, options, return_attn_probs)


@peer_names(**_QKV_NAMES)
@forward_only
def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    q, k, v = unpacked("qkv", qkv, 3, RECTANGULAR)
    return _forward(q, k, v, options, return_attn_probs)


@peer_names(**_NAMES)
@forward_only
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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Result:
    """Attention of `q` `[T, Hq, D]` over `[keys, H, D]`, or with `block_table` over `[P, S, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    tables = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "block_table": block_table}
    return _forward(q, k, v, options, return_attn_probs, **tables)


@peer_names(**_KV_NAMES)
@forward_only
def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    k, v = unpacked("kv", kv, 2, RAGGED)
    return _forward(q, k, v, options, return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


@peer_names(**_QKV_NAMES, cu_seqlens_q="cu_seqlens", cu_seqlens_k="cu_seqlens")
@forward_only
def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    q, k, v = unpacked("qkv", qkv, 3, RAGGED)
    return _forward(q, k, v, options, return_attn_probs, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)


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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Attention of `q` `[B, q_len, Hq, D]` over a cache, after `k` and `v` are stored at `cache_seqlens`.

    Returns the output; with `return_softmax_lse`, also lse `[B, Hq, q_len]`.
    """
    out, lse = attend_to_cache(
        q, k_cache, v_cache, (k, v, None, Rotary(rotary_cos, rotary_sin, rotary_interleaved)),
        cache_seqlens, num_splits, softmax_scale, causal, window_size, softcap, return_softmax_lse,
        block_table=block_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return out if lse is None else (out, lse)
