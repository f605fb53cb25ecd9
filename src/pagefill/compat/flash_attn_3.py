"""FlashAttention-3's inference calls, from `flash_attn_interface`, on any of pagefill's backends."""

from collections.abc import Sequence
from typing import Any

import torch

import pagefill
from pagefill.compat._flash import (
    CACHE_NAMES,
    VARLEN_NAMES,
    Rows,
    attend_to_cache,
    heads_first,
    new_rows,
    ragged,
    rows_of,
    with_lse,
)
from pagefill.compat._shared import peer_names, refuse_given, window_of
from pagefill.compat._tokens import locate
from pagefill.errors import refusal, require_tensor, shown
from pagefill.spec.cache import describe_cache
from pagefill.spec.table import as_integers

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


@peer_names(**VARLEN_NAMES, kv_lens="seqused_k", kv_indptr="cu_seqlens_k", page_indices="k")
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
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Attention of `q` `[T, Hq, D]` over `k` and `v` `[keys, H, D]`.

    Returns the output; with `return_attn_probs`, also lse `[Hq, T]`. pagefill does its own splitting and
    packing, and reads lengths on the device, so nothing waits for it.
    """
    refuse_given(seqused_q=seqused_q, qv=qv, attention_chunk=attention_chunk, sm_margin=sm_margin)
    rows = rows_of("q", q, "cu_seqlens_q", require_tensor("cu_seqlens_q", cu_seqlens_q))
    k, v = ragged("k", k), ragged("v", v)
    cu_seqlens_k = as_integers("cu_seqlens_k", cu_seqlens_k, [len(rows.bounds)])
    if seqused_k is None:
        batch = pagefill.Batch.from_varlen(rows.bounds, cu_seqlens_k)
    else:
        slots = torch.arange(len(k), dtype=torch.int32, device=k.device)
        lens = as_integers("seqused_k", seqused_k, [len(rows.bounds) - 1])
        batch = pagefill.Batch.from_page_list(rows.bounds, cu_seqlens_k, slots, kv_lens=lens)
    scales, out_scale = _descales(rows, k, q_descale, k_descale, v_descale)
    result = pagefill.attention(
        rows.values,
        k,
        v,
        batch,
        causal=causal,
        scale=softmax_scale,
        window=window_of(window_size),
        softcap=softcap,
        return_lse=return_attn_probs,
        **scales,
    )
    out, lse = with_lse(result)
    out = out if out_scale is None else out.mul_(out_scale)
    return out if lse is None else (out, heads_first(lse, q))


@peer_names(**CACHE_NAMES)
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
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Attention over a cache, after `k` and `v` are stored at `cache_seqlens`.

    `q` is `[B, q_len, Hq, D]`, or `[T, Hq, D]` with `cu_seqlens_q`. Returns the output; with
    `return_softmax_lse`, also lse, `[B, Hq, q_len]` or `[Hq, T]`, and two empty tensors for partial results.
    """
    refuse_given(
        qv=qv,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
        cache_leftpad=cache_leftpad,
        attention_chunk=attention_chunk,
        sm_margin=sm_margin,
    )
    rows = rows_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    scales, out_scale = _descales(rows, k_cache, q_descale, k_descale, v_descale)
    out, lse = attend_to_cache(
        rows,
        k_cache,
        v_cache,
        new_rows(k, v, cu_seqlens_k_new),
        cache_seqlens,
        cache_batch_idx,
        "page_table",
        page_table,
        num_splits,
        causal=causal,
        scale=softmax_scale,
        window=window_of(window_size),
        softcap=softcap,
        return_lse=return_softmax_lse,
        **scales,
    )
    out = (out if out_scale is None else out.mul_(out_scale)).unflatten(0, q.shape[:-2])
    return out if lse is None else (out, heads_first(lse, q), lse.new_empty(0), lse.new_empty(0))


def _descales(
    q: Rows,
    k: torch.Tensor,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
) -> tuple[dict[str, Any], torch.Tensor | None]:
    """`attention`'s scales, and a factor for its output, from descales by request and KV head.

    Requests may share pages, so a scale that varies by request goes with their queries: K's joins q's, and
    V's is applied to the output.
    """
    given = {"q": q_descale, "k": k_descale, "v": v_descale}
    descales = {name: descale for name, descale in given.items() if descale is not None}
    if not descales:
        return {}, None
    shape = (len(q.bounds) - 1, describe_cache(require_tensor("k_cache", k, q.values.device), None).heads)
    tokens, q_heads, _ = q.values.shape
    if q_heads % shape[1]:
        raise refusal("q", shown(q.values), f"a head count that is a multiple of k's {shape[1]}")
    scales: dict[str, Any] = {}
    out_scale = owner = None
    for name, descale in descales.items():
        if (
            require_tensor(f"{name}_descale", descale, k.device).shape != shape
            or not descale.is_floating_point()
        ):
            raise refusal(f"{name}_descale", shown(descale), f"floats by request and KV head, {list(shape)}")
        if shape[0] == 0:
            continue
        if shape[0] == 1 or descale.stride(0) == 0:
            factor = descale[0]
            if name != "q":
                scales[f"{name}_scale"] = factor
                continue
        else:
            owner = locate(q.bounds, tokens)[0] if owner is None else owner
            factor = descale[owner]
        factor = factor.float()[..., None].expand(*factor.shape, q_heads // shape[1]).flatten(-2)
        if name == "v":
            out_scale = factor[..., None]
        else:
            scales["q_scale"] = factor * scales["q_scale"] if "q_scale" in scales else factor
    return scales, out_scale
