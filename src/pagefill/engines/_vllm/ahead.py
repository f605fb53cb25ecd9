"""Every call that a vLLM layer can make, on meta tensors, so that its kernels can be built before it serves.

The plugin describes the layers that vLLM has made, and `pagefill warm` those of a config. This needs no vLLM.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill import env
from pagefill.engines._startup import Deployment
from pagefill.engines._vllm.cache import CACHE_NAMES, E4M3_NAMES, CacheFormat
from pagefill.engines._vllm.latent import latent_of
from pagefill.errors import require_choice

BLOCK_SIZE = 64
"""vLLM's default."""
_TOKENS, _PAGES = 32, 64
_SEE_IMAGES_WHOLE = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")


class Layer(NamedTuple):
    """One rank's share of a layer, without the numbers that shape no kernel."""

    q_heads: int
    value_size: int
    dtype: torch.dtype
    cache: CacheFormat
    page_size: int
    """0 for an encoder, which attends over its own K and V."""
    causal: frozenset[bool]
    """The values that its steps may have."""
    ranged: bool
    """Whether a step may have `key_ranges`: for images, causality by request or context parallelism."""
    window: bool
    softcap: bool
    alibi: bool
    sink_logits: bool
    invariant: bool
    mixed_precision: bool
    fp8_queries: bool
    ranks: int
    """Of decode context parallelism."""

    @property
    def page_bytes(self) -> int:
        return self.cache.empty(1, self.page_size, self.value_size, self.dtype).nbytes


def calls_for(deployment: Deployment) -> Iterator[Callable[[], object]]:
    """The environment counts, as it does for the server."""
    config, name = deployment.config, deployment.kv_cache_dtype
    text, quantised = config.get("text_config") or config, config.get("quantization_config") or {}
    if name == "auto" and (quantised.get("kv_cache_scheme") or quantised.get("kv_cache_quant_algo")):
        name = "fp8"
    invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"
    if text.get("kv_lora_rank"):
        return latent_of(deployment, name, invariant).calls()
    require_choice("--kv-cache-dtype", name, CACHE_NAMES)
    images = (
        config.get("model_type") in _SEE_IMAGES_WHOLE or text.get("use_bidirectional_attention") == "vision"
    )
    ranged = config.get("is_mm_prefix_lm", images) or "canvas_length" in config
    shuffled = os.environ.get("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "").lower() in ("1", "true")
    pools = all(kind.get("not_causal") for kind in deployment.kinds)  # vLLM then prefers float16
    layers = []
    for flags in deployment.layers(dtype="float16" if pools else "bfloat16", page_size=BLOCK_SIZE):
        layer = Layer(
            q_heads=flags.q_heads,
            value_size=flags.value_size or flags.head_size,
            dtype=getattr(torch, flags.dtype),
            cache=CacheFormat.named(name, flags.kv_heads, flags.head_size, deployment.e4m3, shuffled),
            page_size=flags.page_size,
            causal=frozenset({True, False} if config.get("is_encoder_decoder") else {True}),
            ranged=ranged,
            window=flags.window,
            softcap=flags.softcap,
            alibi=flags.alibi,
            sink_logits=flags.sink_logits,
            invariant=invariant,
            mixed_precision=env.mixed_precision(),
            fp8_queries=env.fp8_queries() and name in E4M3_NAMES,
            ranks=1,
        )
        layers += [layer] * (not pools)
        layers += [layer._replace(page_size=0, fp8_queries=False)] * bool(
            pools or config.get("is_encoder_decoder")
        )
    return calls(with_equal_pages(layers))


def with_equal_pages(layers: Iterable[Layer]) -> list[Layer]:
    """vLLM gives a layer more tokens a page where that makes its pages as large as the largest."""
    kinds = list(dict.fromkeys(layers))
    largest = max((layer.page_bytes for layer in kinds), default=0)
    for number, layer in enumerate(kinds):
        if layer.page_size and largest % layer.page_bytes == 0:
            kinds[number] = layer._replace(page_size=layer.page_size * largest // layer.page_bytes)
    return kinds


def calls(layers: Iterable[Layer]) -> Iterator[Callable[[], object]]:
    for layer in dict.fromkeys(layers):
        yield from _calls(layer)


def _calls(layer: Layer) -> Iterator[Callable[[], object]]:
    cache, heads = layer.cache, layer.q_heads * layer.ranks
    q = _meta(_TOKENS, heads, cache.head_size, dtype=cache.fp8 if layer.fp8_queries else layer.dtype)
    out = _meta(_TOKENS, heads, layer.value_size, dtype=layer.dtype)
    new_k, new_v = (
        _meta(_TOKENS, cache.heads, n, dtype=layer.dtype) for n in (cache.head_size, layer.value_size)
    )
    starts = _meta(2, dtype=torch.int32)
    options: dict[str, Any] = {
        "out": out,
        "window": (1, 1) if layer.window else None,
        "softcap": 1.0 if layer.softcap else None,
        "alibi_slopes": _meta(heads) if layer.alibi else None,
        "sink_logits": _meta(heads) if layer.sink_logits and layer.ranks == 1 else None,
        "q_scale": _meta() if layer.fp8_queries else None,
        "invariant": layer.invariant,
        "mixed_precision": layer.mixed_precision,
        "return_lse": layer.ranks > 1,
    }
    if not layer.page_size:
        yield lambda: pagefill.attention(
            q, new_k, new_v, pagefill.Batch.from_varlen(starts), causal=False, **options
        )
        return

    k, v, scales = cache.views(cache.empty(_PAGES, layer.page_size, layer.value_size, layer.dtype))
    if cache.fp8 is not None:
        scales = scales or {"k_scale": _meta(), "v_scale": _meta()}
    options |= scales
    slots = _meta(_TOKENS, dtype=torch.int64)
    yield lambda: pagefill.write_kv(new_k, new_v, k, v, slots, compute_scales=cache.by_token, **scales)

    def attend(causal: bool, **keywords: Any) -> None:
        table, lens = _meta(1, _PAGES, dtype=torch.int32), _meta(1, dtype=torch.int32)
        batch = pagefill.Batch.from_block_table(starts, table, lens, **keywords)
        pagefill.attention(q, k, v, batch, causal=causal, **options)

    for causal in layer.causal:
        yield functools.partial(attend, causal, max_kv_tokens=_TOKENS)
    if layer.ranged:
        yield functools.partial(attend, False, key_ranges=_meta(_TOKENS, 2, dtype=torch.int32))
    if layer.ranks > 1:
        parts, own = layer.ranks + layer.sink_logits, out[:, : layer.q_heads].contiguous()
        outs, lses = [torch.empty_like(own)] * parts, [_meta(*own.shape[:2])] * parts
        yield lambda: pagefill.merge(outs, lses, out=own)


def _meta(*shape: int, dtype: torch.dtype | None = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
