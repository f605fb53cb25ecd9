"""AITER's paged prefill, `aiter.mha_batch_prefill_func`, on any of pagefill's backends."""

import functools

import torch

import pagefill
from pagefill.compat._shared import Window, missing_name, peer_names, plain, refuse_dropout, window_of
from pagefill.errors import PagefillError, refusal, require_flag, require_number, require_tensor, shown
from pagefill.spec.cache import FP8, Cache, describe_cache

__all__ = ["mha_batch_prefill_func"]
__getattr__ = functools.partial(missing_name, __name__)


@peer_names(
    k_cache="k",
    v_cache="v",
    page_indices="kv_page_indices",
    last_page_lens="kv_last_page_lens",
    kv_lens="seqlen_k",
    scale="softmax_scale",
    softcap="logits_soft_cap",
    window="window_size",
    sink_tokens="sink_size",
    sink_logits="sink_ptr",
    q_scale="q_descale",
    k_scale="k_descale",
    v_scale="v_descale",
)
def mha_batch_prefill_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_page_indices: torch.Tensor,
    max_seqlen_q: int | torch.Tensor,
    max_seqlen_k: int | torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: torch.Tensor | None = None,
    kv_last_page_lens: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seqlen_k: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    kv_block_descale: torch.Tensor | None = None,
    sink_ptr: torch.Tensor | None = None,
    sink_size: int = 0,
    *,
    backend: str = "auto",
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Attention of `q` `[T, Hq, D]` over a linear or vectorized cache, which is read as it lies.

    The table is `block_table` with `seqlen_k` if that is given, and otherwise the page list. Returns the
    output, or a tuple that adds lse `[Hq, T]` and then an empty tensor of dropout probabilities, as asked.
    Results always repeat, whatever `deterministic` says, and lengths are taken from the table on the device,
    so nothing waits for it. `backend` is pagefill's own addition.
    """
    refuse_dropout(dropout_p)
    require_flag("return_attn_probs", return_attn_probs)
    if require_tensor("q", q).dim() == 3 and q.stride(-1) != 1:
        q = q.contiguous()
    cache = describe_cache(k, require_tensor("v", v))

    if block_table is not None:
        if seqlen_k is None:
            raise PagefillError("seqlen_k is None; expected each request's length, to go with block_table")
        batch = pagefill.Batch.from_block_table(cu_seqlens_q, block_table, seqlen_k)
    elif cache.page_size == 1:
        batch = pagefill.Batch.from_page_list(cu_seqlens_q, kv_indptr, kv_page_indices)
    elif kv_last_page_lens is None:
        raise refusal("kv_last_page_lens", None, f"[requests] lengths, for pages of {cache.page_size} tokens")
    else:
        batch = pagefill.Batch.from_page_list(cu_seqlens_q, kv_indptr, kv_page_indices, kv_last_page_lens)

    if kv_block_descale is not None:
        if k_descale is not None or v_descale is not None:
            raise PagefillError(
                "kv_block_descale came with k_descale or v_descale; expected one kind of scale"
            )
        k_descale, v_descale = _page_scales(kv_block_descale, cache)
    for name, descale, tensor in (("q", q_descale, q), ("k", k_descale, k), ("v", v_descale, v)):
        if descale is None and tensor.dtype in FP8:
            raise refusal(f"{name}_descale", None, f"a scale, since {name} is FP8")

    result = pagefill.attention(
        q,
        k,
        v,
        batch,
        causal=plain(causal),
        scale=plain(softmax_scale),
        window=window_of(window_size),
        sink_tokens=sink_size,
        softcap=require_number("logits_soft_cap", plain(logits_soft_cap)) or None,
        sink_logits=sink_ptr,
        alibi_slopes=alibi_slopes,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        out=out,
        return_lse=return_lse,
        backend=backend,
    )
    results = [result] if isinstance(result, torch.Tensor) else [result[0], result[1].t().contiguous()]
    if return_attn_probs:
        results.append(q.new_empty(0))
    return results[0] if len(results) == 1 else tuple(results)


def _page_scales(kv_block_descale: torch.Tensor, cache: Cache) -> tuple[torch.Tensor, torch.Tensor]:
    """K's and V's scales as `[P, 1, H]` views."""
    scales = require_tensor("kv_block_descale", kv_block_descale)
    if scales.dtype != torch.float32 or scales.shape != (cache.pages, cache.heads, 2):
        raise refusal(
            "kv_block_descale", shown(scales), f"float32 of shape [{cache.pages}, {cache.heads}, 2]"
        )
    return scales[:, None, :, 0], scales[:, None, :, 1]
