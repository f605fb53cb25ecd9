"""FlashAttention-3's inference calls, from `flash_attn_interface`, on any of pagefill's backends."""

import functools

import torch

from pagefill.compat._flash.attend import CACHE_NAMES, NAMES, Result, attend, attend_to_cache
from pagefill.compat._flash.forward_only import forward_only
from pagefill.compat._flash.rotary import Rotary
from pagefill.compat._flash.rows import RECTANGULAR, unpacked
from pagefill.compat._shared import Window, missing_name, peer_names, refuse_given
from pagefill.errors import refusal, require_integer, require_tensor

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__getattr__ = functools.partial(missing_name, __name__)


@peer_names(**NAMES, return_lse="return_attn_probs")
@forward_only
def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Attention of `q` `[B, q_len, Hq, D]` over `k` and `v` `[B, kv_len, H, D]`, and perhaps its lse."""
    refuse_given(sm_margin=sm_margin)
    out, lse = attend(
        q, k, v, softmax_scale, causal, window_size, softcap, return_attn_probs,
        qv=qv, descales=(q_descale, k_descale, v_descale), attention_chunk=attention_chunk,
    )  # fmt: skip
    return out if lse is None else (out, lse)


@peer_names(q="qkv", k="qkv", v="qkv")
@forward_only
def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """`qkv` is `[B, length, 3, H, D]`, or `[B, length, Hq + 2 * H, D]` with `num_heads_q`."""
    if require_tensor("qkv", qkv).dim() == 4:
        q_heads = require_integer("num_heads_q", num_heads_q, 1)
        heads, odd = divmod(qkv.shape[2] - q_heads, 2)
        if odd or heads < 1:
            raise refusal("num_heads_q", q_heads, f"to leave K and V equal shares of {qkv.shape[2]} heads")
        q, k, v = qkv.split([q_heads, heads, heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 3, RECTANGULAR)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


@peer_names(**NAMES, return_lse="return_attn_probs")
@forward_only
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Attention of `q` `[T, Hq, D]` over `k` and `v` `[keys, H, D]`, and perhaps its lse `[Hq, T]`."""
    refuse_given(sm_margin=sm_margin)
    out, lse = attend(
        q, k, v, softmax_scale, causal, window_size, softcap, return_attn_probs,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, kv_lens=seqused_k,
        qv=qv, descales=(q_descale, k_descale, v_descale), attention_chunk=attention_chunk,
    )  # fmt: skip
    return out if lse is None else (out, lse)


@peer_names(**CACHE_NAMES, block_table="page_table")
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | torch.Tensor | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Attention over a cache, after `k` and `v` are stored at `cache_seqlens`.

    `q` is `[B, q_len, Hq, D]`, or `[T, Hq, D]` with `cu_seqlens_q`. Returns the output; with
    `return_softmax_lse`, also lse, `[B, Hq, q_len]` or `[Hq, T]`, and two empty tensors for partial results.
    """
    if type(sm_margin) is not int or sm_margin:
        refuse_given(sm_margin=sm_margin)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    out, lse = attend_to_cache(
        q, k_cache, v_cache, (k, v, cu_seqlens_k_new, rotary),
        cache_seqlens, num_splits, softmax_scale, causal, window_size, softcap, return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q, block_table=page_table, cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad, qv=qv, descales=(q_descale, k_descale, v_descale),
        attention_chunk=attention_chunk,
    )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


@peer_names()
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: torch.Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """An empty tensor, since each call does its own planning."""
    refuse_given(sm_margin=sm_margin)
    return require_tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)
