"""Every call that an SGLang layer can make, on meta tensors, so that its kernels are built before it serves.

The plugin gives the layers that SGLang has made, and `pagefill warm` those of a config. This needs no SGLang.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from pagefill import Batch, env
from pagefill.engines._sglang import images
from pagefill.engines._sglang.latent import Latent, Projected, Sparse, parts
from pagefill.engines._sglang.layers import CACHE_TYPES, Layer, scales
from pagefill.engines._sglang.steps import Image, Kind, Step
from pagefill.engines._startup import Deployment
from pagefill.errors import require_choice
from pagefill.spec.packed import FORMATS

_TOKENS = 32
_AnyLayer = TypeVar("_AnyLayer", bound=Layer)


def calls_for(deployment: Deployment) -> Iterator[Callable[[], object]]:
    """For a server that neither drafts trees nor is deterministic."""
    text = deployment.config.get("text_config") or deployment.config
    model_type, name = str(deployment.config.get("model_type")), deployment.kv_cache_dtype
    require_choice("--kv-cache-dtype", name, CACHE_TYPES)
    config = SimpleNamespace(model_type=model_type, text_config=SimpleNamespace(**text))
    config.text_config = config.text_config if "text_config" in deployment.config else None
    types = {"fp8_e4m3": deployment.e4m3, "fp8_e5m2": torch.float8_e5m2}
    # SGLang runs a float32 checkpoint in float16, unless it is a Gemma.
    topk = text.get("index_topk") or 0
    forms = [Projected, Sparse if topk else Latent] if text.get("kv_lora_rank") else [Layer]
    layers = deployment.layers(page_size=1, dtype="bfloat16" if model_type.startswith("gemma") else "float16")
    # Each kind of an MLA model's layers is listed in both forms.
    for x, form in zip(layers, itertools.cycle(forms)):
        dtype = getattr(torch, x.dtype)
        stored = dtype if name == "auto" or form is Projected else types.get(name, torch.bfloat16)
        window = _TOKENS if x.window else -1
        kind = Kind(window, _TOKENS * (x.rule == "key_ranges"), images.seen_whole(config, window))
        k, v = (
            _meta(_TOKENS * x.page_size, x.kv_heads, size, dtype=stored)
            for size in (x.head_size, x.value_size or x.head_size)
        )
        if form is Sparse and name == "fp8_e4m3" and not deployment.chip.startswith(("sm_10", "gfx")):
            k = _meta(len(k), 1, FORMATS["deepseek_v32"].nbytes, dtype=torch.uint8)
        v = k[..., : x.value_size] if issubclass(form, Latent) else v
        by_head = _meta(x.q_heads, dtype=torch.float32)
        options = {
            "causal": not x.not_causal,
            "window": (window, window if x.not_causal else -1),
            "softcap": float(x.softcap),
            "alibi_slopes": by_head if x.alibi else None,
            "mixed_precision": env.mixed_precision() and form is Layer,
            **scales(k.dtype, None, None, None),
        }
        layer = form(
            kind, (-1, x.q_heads, x.head_size), dtype, k, v, options, by_head if x.sink_logits else None
        )
        if isinstance(layer, Sparse):
            layer.topk = topk
        yield from calls([layer], x.page_size)


def calls(
    layers: Iterable[Layer], page_size: int, *, trees: bool = False, branches: bool = False
) -> Iterator[Callable[[], object]]:
    """`trees` and `branches` say whether these layers verify trees of drafts, and whether they draft them."""
    for layer in {_likeness(layer): layer for layer in layers}.values():
        if isinstance(layer, Projected):
            yield from (functools.partial(_project, _on_meta(layer), prefix) for prefix in (False, True))
            continue
        steps: list[dict[str, Any]] = [{"host_lens": torch.tensor([_TOKENS], device="cpu")}]
        if layer.kind.images:
            steps.append({"images": [Image(0, 1, 1)]})
        if trees:
            steps.append({"trees": _meta(_TOKENS**2, dtype=torch.bool)})
        if branches:
            steps.append({"branch_slots": _meta(_TOKENS, 1)})
        yield from (functools.partial(_run, _on_meta(layer), page_size, fields) for fields in steps)


def _likeness(layer: Layer) -> object:
    """Equal for layers that differ only in numbers, which shape no kernel."""
    caches = [(cache.shape, cache.stride(), cache.dtype) for cache in (layer.k_cache, layer.v_cache)]
    options = [isinstance(value, torch.Tensor) or bool(value) for value in layer.options.values()]
    shapes = type(layer), layer.kind, layer.q_shape, layer.dtype, layer.sinks is None
    return *shapes, *caches, *layer.options, *options


def _on_meta(layer: _AnyLayer) -> _AnyLayer:
    def like(x: Any) -> Any:
        is_tensor = isinstance(x, torch.Tensor)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if is_tensor else x

    tensors = {name: like(getattr(layer, name)) for name in ("k_cache", "v_cache", "sinks")}
    if isinstance(layer, Latent):
        tensors["v_cache"] = tensors["k_cache"][..., : layer.value_size]
    return dataclasses.replace(layer, options={name: like(x) for name, x in layer.options.items()}, **tensors)


def _run(layer: Layer, page_size: int, fields: dict[str, Any]) -> None:
    table, slots = _meta(1, _TOKENS * page_size, dtype=torch.int32), _meta(_TOKENS)
    step = Step(table, page_size, _meta(1), _meta(1), _TOKENS, slots, to_window_pool=slots, **fields)
    _, q_heads, size = layer.q_shape
    kv_heads = layer.k_cache.shape[1 if layer.k_cache.dim() == 5 else -2]
    sizes = (q_heads, size), (kv_heads, size), (kv_heads, layer.value_size)
    q, k, v = (_meta(_TOKENS, *shape, dtype=layer.dtype) for shape in sizes)
    layer.write(step, k, v, slots)
    split = parts(q[..., : layer.value_size], q[..., layer.value_size :])
    for query in (q, split) if isinstance(layer, Latent) else (q,):
        if isinstance(layer, Sparse):
            layer.attend_to(query, Batch.from_varlen(_meta(2)), _meta(_TOKENS, layer.topk, dtype=torch.int32))
        else:
            layer.attend(step, query, layer.sinks, None)


def _project(layer: Projected, prefix: bool) -> None:
    q, v = (_meta(_TOKENS, *x.shape[1:], dtype=layer.dtype) for x in (layer.k_cache, layer.v_cache))
    for lse in (False, True):
        layer.attend_to(q, q, v, Batch.from_varlen(_meta(2)), prefix, lse)


def _meta(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
