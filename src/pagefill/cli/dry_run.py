"""Runs a layer once on a tiny batch, so that Triton also builds the planner, the gather and the launchers."""

from typing import Any

import torch

import pagefill
from pagefill.spec.warm_flags import Layer


def rehearse(layer: Layer, backend: str, path: str, device: torch.device) -> None:
    """One query sees one key. A second row is padding, so that scales can vary by token."""
    problem = layer.problem(device)
    k, v = layer.caches(max(layer.run, 16), device)
    q = torch.empty(2, layer.q_heads, layer.head_size, dtype=problem.q_dtype, device=device)
    out = torch.empty(2, layer.q_heads, problem.cache.value_size, dtype=problem.out_dtype, device=device)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, device=device)

    def scale(kind: str, *shape: int) -> torch.Tensor | None:
        return None if kind == "number" else ones(shape[-1]) if kind == "head" else ones(*shape)

    pool = problem.cache._replace(pages=len(k))
    pagefill.attention(
        q,
        k,
        v,
        _batch(layer),
        causal=not layer.not_causal,
        scale=-1.0 if layer.any_sign else None,
        window=(1, 1) if layer.window else None,
        softcap=1.0 if layer.softcap else None,
        sink_logits=ones(layer.q_heads) if layer.sink_logits else None,
        alibi_slopes=ones(layer.q_heads) if layer.alibi else None,
        q_scale=scale(layer.q_scale, 2, layer.q_heads),
        k_scale=scale(layer.k_scale, pool.pages, pool.page_size, pool.heads),
        v_scale=scale(layer.v_scale, pool.pages, pool.page_size, pool.heads),
        out=out,
        invariant=layer.invariant,
        backend=backend,
        path=path,
    )


def _batch(layer: Layer) -> pagefill.Batch:
    def integers(values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32)

    span, zero, one = integers([0, 1]), integers([0]), integers([1])
    keywords: dict[str, Any] = {"max_kv_tokens": 1}
    if layer.rule != "none":
        keywords[layer.rule] = span.repeat(2, 1) if layer.rule == "key_ranges" else one.bool()
    if layer.table == "block_table":
        return pagefill.Batch.from_block_table(span, zero[None], one, **keywords)
    if layer.table == "page_list":
        return pagefill.Batch.from_page_list(span, span, zero, kv_lens=one, **keywords)
    if layer.table == "token_table":
        return pagefill.Batch.from_token_table(span, zero[None], zero, one, page_size=layer.run, **keywords)
    return pagefill.Batch.from_varlen(span, span, **keywords)
