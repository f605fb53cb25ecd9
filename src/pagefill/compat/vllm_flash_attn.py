"""vLLM's build of FlashAttention, `vllm.vllm_flash_attn`, on any of pagefill's backends."""

import functools

import torch

from pagefill.compat import flash_attn_3
from pagefill.compat._flash.attend import NAMES, Result, attend
from pagefill.compat._flash.scores import for_fp8
from pagefill.compat._shared import (
    Window,
    is_invariant,
    missing_name,
    peer_names,
    refuse_dropout,
    refuse_given,
)
from pagefill.errors import refusal, require_integer, require_tensor, shown

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]
__getattr__ = functools.partial(missing_name, __name__)


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    """Callers take version 4 to mean options that pagefill lacks."""
    return None if fa_version in (2, 3) else "pagefill has the options of FlashAttention 2 and 3"


@peer_names(**NAMES, return_lse="return_softmax_lse", qv="q_v", sink_logits="s_aux")
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    cu_seqlens_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    q_v: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window | None = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    scheduler_metadata: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    num_splits: int = 0,
    output_scale: torch.Tensor | None = None,
    fa_version: int = 2,
    s_aux: torch.Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: torch.Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: torch.Tensor | None = None,
    gather_kv_indices: torch.Tensor | None = None,
    gather_kv_valid_length: torch.Tensor | None = None,
) -> Result:
    """Attention of `q` `[T, Hq, D]` over `[keys, H, D]`, or with `block_table` over `[P, S, H, D]`.

    Returns the output; with `return_softmax_lse`, also lse `[Hq, T]`.
    """
    refuse_dropout(dropout_p)
    refuse_given(
        return_attn_probs=return_attn_probs,
        output_scale=output_scale,
        cp_rank=cp_rank,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if require_integer("cp_world_size", cp_world_size, 1) != 1:
        raise refusal("cp_world_size", cp_world_size, "1, since pagefill does not interleave ranks' keys")
    if seqused_k is None and (cu_seqlens_k is None or block_table is not None):
        raise refusal("seqused_k", shown(seqused_k), "each request's length, unless cu_seqlens_k cuts up k")
    if softmax_scale is None and q_v is not None and require_tensor("q", q).numel() and q.dim():
        softmax_scale = q.shape[-1] ** -0.5  # this build does not count q_v's channels
    window = (-1, -1) if window_size is None else window_size
    out, lse = attend(
        q, k, v, softmax_scale, causal, window, softcap, return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lens=seqused_k, block_table=block_table,
        qv=q_v, descales=for_fp8(q, k, (q_descale, k_descale, v_descale)), out=out,
        alibi_slopes=alibi_slopes, sink_logits=s_aux, invariant=is_invariant(num_splits),
    )  # fmt: skip
    return out if lse is None else (out, lse)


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
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """An empty tensor, since each call does its own planning."""
    sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim
    return flash_attn_3.get_scheduler_metadata(*sizes, cache_seqlens, sm_margin=sm_margin)
