"""Reads the attention layers of the model that SGLang has loaded."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.runtime_context import attention_backends, get_exec

from pagefill import env
from pagefill.engines._sglang import images, refusals
from pagefill.engines._sglang.latent import Latent, Projected, Sparse
from pagefill.engines._sglang.layers import Layer, scales
from pagefill.engines._sglang.steps import Kind
from pagefill.engines._startup import require_one_rounding


def attention_modules(model: torch.nn.Module) -> Iterator[tuple[Any, torch.nn.Module]]:
    """Each `RadixAttention`, and the module that calls it."""
    for parent in model.modules():
        # Models that SGLang takes from transformers keep theirs in a dict.
        for module in (*parent.children(), *getattr(parent, "attention_instances", {}).values()):
            if isinstance(module, RadixAttention):
                yield module, parent


def _widened_sinks(parent: torch.nn.Module | None) -> torch.Tensor | None:
    """Otherwise each call would widen them, and a copy would miss an update of the weights."""
    sinks = getattr(parent, "sinks", getattr(parent, "attention_sink_bias", None))
    if sinks is not None and set(attention_backends()) == {"pagefill"}:  # another backend may need 16 bits
        sinks.data = sinks.data.float()
    return sinks


def describe(runner: Any, pool: Any, module: Any, parent: torch.nn.Module | None) -> Layer:
    config, stored = runner.model_config, pool.layer_router.layer(module.layer_id)
    refusals.check_layer(runner, module, stored.view)
    k_cache, v_cache = stored.kv()
    latent = isinstance(stored.view, MLATokenToKVPool)
    if not latent and stored.view.use_hnd:
        k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)

    window, causal = module.sliding_window_size, module.attn_type.value == "decoder"
    if window > 0 and config.hf_config.architectures[0].startswith("MiMoV2"):
        window -= 1  # SGLang's other models leave the token itself out of this count, as we do
    chunk = (runner.attention_chunk_size or 0) if module.use_irope else 0
    slopes = getattr(parent, "alibi_slopes", None)  # Baichuan's, which it does not pass
    options = {
        "causal": causal,
        "scale": module.scaling,
        "window": (window, -1 if causal else window),
        "softcap": module.logit_cap,
        "alibi_slopes": None if slopes is None else slopes.float(),
        "invariant": bool(get_exec().deterministic.enable_deterministic_inference),
    }
    kind = Kind(window, chunk, images.seen_whole(config.hf_config, window), not stored.owner)
    q_shape = (-1, module.tp_q_head_num, module.qk_head_dim)
    if latent and (module.tp_k_head_num, module.v_head_dim) != (1, stored.view.kv_lora_rank):
        k, v = (
            torch.empty(0, module.tp_k_head_num, size, dtype=config.dtype, device="meta")
            for size in (module.qk_head_dim, module.v_head_dim)
        )
        return Projected(kind, q_shape, config.dtype, k, v, options)
    if latent:
        if stored.view.dsa_kv_cache_store_fp8:
            k_cache = k_cache.view(torch.uint8)
        options |= scales(k_cache.dtype, module.q_scale_float, None, None)
        if stored.view.use_dsa:
            return Sparse(
                kind, q_shape, config.dtype, k_cache, v_cache, options, topk=config.hf_config.index_topk
            )
        return Latent(kind, q_shape, config.dtype, k_cache, v_cache, options)
    options |= scales(k_cache.dtype, module.q_scale_float, module.k_scale, module.v_scale)
    require_one_rounding(options["invariant"], "--enable-deterministic-inference")
    options["mixed_precision"] = env.mixed_precision()
    return Layer(kind, q_shape, config.dtype, k_cache, v_cache, options, _widened_sinks(parent))
