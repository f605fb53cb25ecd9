"""SGLang's build of FlashAttention, `sgl_kernel.flash_attn`, on any of pagefill's backends."""

import functools

import torch

from pagefill.compat._flash.attend import CACHE_NAMES, NAMES, Result, attend, attend_to_cache
from pagefill.compat._flash.rotary import Rotary
from pagefill.compat._flash.scores import for_fp8
from pagefill.compat._shared import Window, missing_name, peer_names, refuse_given

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]
__getattr__ = functools.partial(missing_name, __name__)


@peer_names(**NAMES, block_table="page_table", return_lse="return_softmax_lse", sink_logits="sinks")
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int | torch.Tensor | None = None,
    max_seqlen_k: int | torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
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
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: torch.Tensor | None = None,
    score_mod: object = None,
    aux_tensors: object = None,
    sfq: torch.Tensor | None = None,
    sfk: torch.Tensor | None = None,
    sfv: torch.Tensor | None = None,
    rel_bias: torch.Tensor | None = None,
    rel_bias_prep_cache: object = None,
    ver: int = 3,
    out: torch.Tensor | None = None,
    mask_mod: object = None,
) -> Result:
    """FlashAttention-3's, with `page_table`, `sinks` and `out`. A tensor without bounds is rectangular."""
    refuse_given(
        only_qv=only_qv, sm_margin=sm_margin, score_mod=score_mod, aux_tensors=aux_tensors, sfq=sfq, sfk=sfk,
        sfv=sfv, rel_bias=rel_bias, rel_bias_prep_cache=rel_bias_prep_cache, mask_mod=mask_mod,
    )  # fmt: skip
    out, lse = attend(
        q, k, v, softmax_scale, causal, window_size, softcap, return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, kv_lens=seqused_k,
        block_table=page_table, qv=qv, descales=for_fp8(q, k, (q_descale, k_descale, v_descale)),
        attention_chunk=attention_chunk, out=out, sink_logits=sinks,
    )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


@peer_names(**CACHE_NAMES, block_table="page_table", sink_logits="sinks")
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
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: torch.Tensor | None = None,
    score_mod: object = None,
    aux_tensors: object = None,
    sfq: torch.Tensor | None = None,
    sfk: torch.Tensor | None = None,
    sfv: torch.Tensor | None = None,
    rel_bias: torch.Tensor | None = None,
    rel_bias_prep_cache: object = None,
    ver: int = 3,
    out: torch.Tensor | None = None,
    max_seqlen_k: int | torch.Tensor | None = None,
    mask_mod: object = None,
    rel_bias_presheared: bool = False,
) -> Result:
    """FlashAttention-3's, with `sinks` and `out`."""
    refuse_given(
        only_qv=only_qv, sm_margin=sm_margin, score_mod=score_mod, aux_tensors=aux_tensors, sfq=sfq, sfk=sfk,
        sfv=sfv, rel_bias=rel_bias, rel_bias_prep_cache=rel_bias_prep_cache, mask_mod=mask_mod,
        rel_bias_presheared=rel_bias_presheared,
    )  # fmt: skip
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    out, lse = attend_to_cache(
        q, k_cache, v_cache, (k, v, cu_seqlens_k_new, rotary),
        cache_seqlens, num_splits, softmax_scale, causal, window_size, softcap, return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q, block_table=page_table, cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad, qv=qv, descales=for_fp8(q, k_cache, (q_descale, k_descale, v_descale)),
        attention_chunk=attention_chunk, out=out, sink_logits=sinks,
    )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))
