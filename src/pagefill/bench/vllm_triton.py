"""vLLM's two Triton kernels as contenders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pagefill.bench.contender import Run, decline
from pagefill.bench.inputs import FP8_SCALE, Inputs


def triton_unified(inputs: Inputs) -> Run:
    """With the split threshold and scratch that vLLM's Triton backend gives it under speculative decoding."""
    decline(inputs, "unequal head sizes", "chunks", "an encoder")
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    setup, out = inputs.setup, inputs.blank_output()
    threshold, segments = 128 // setup.kv_heads, 16
    scales: dict[str, Any] = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    for name in "qkv":
        if f"{name}_scale" in inputs.options:
            scales[f"{name}_descale"] = torch.full((1,), FP8_SCALE, device=out.device)
            scales["kv_quant_mode"] = KVQuantMode.FP8_PER_TENSOR
    partials = (threshold * MAX_3D_QUERY_LEN, setup.q_heads, segments)
    launch = partial(
        unified_attention,
        inputs.q,
        inputs.k,
        inputs.v,
        out,
        cu_seqlens_q=inputs.cu_seqlens_q,
        seqused_k=inputs.kv_lens,
        block_table=inputs.block_table,
        softmax_scale=setup.head_size**-0.5,
        causal=True,
        window_size=inputs.window,
        softcap=setup.softcap or 0,
        **_by_head(inputs),
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.empty(
            *partials, 1 << (setup.head_size - 1).bit_length(), device=out.device
        ),
        softmax_segm_max=torch.empty(partials, device=out.device),
        softmax_segm_expsum=torch.empty(partials, device=out.device),
        **scales,
        **inputs.longest,
    )
    return partial(_filled, launch, out)


def triton_prefix(inputs: Inputs) -> Run:
    """Given, untimed, a copy of the cache in its own layout and the new keys and values as dense tensors."""
    decline(inputs, "an FP8 cache", "unequal head sizes", "chunks", "an encoder", "a softcap")
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    k, v, out, longest = inputs.k, inputs.v, inputs.blank_output(), inputs.longest
    fresh = inputs.new_slots()
    one = torch.ones((), device=out.device)
    launch = partial(
        context_attention_fwd,
        inputs.q,
        k.flatten(0, 1)[fresh],
        v.flatten(0, 1)[fresh],
        out,
        "auto",
        k.unflatten(3, (-1, 16 // k.element_size())).permute(0, 2, 3, 1, 4).contiguous(),
        v.permute(0, 2, 3, 1).contiguous(),
        inputs.block_table,
        inputs.cu_seqlens_q,
        inputs.kv_lens,
        max_seq_len=longest["max_seqlen_k"],
        max_input_len=longest["max_seqlen_q"],
        k_scale=one,
        v_scale=one,
        sliding_window=inputs.setup.window,
        **_by_head(inputs),
        causal=True,
    )
    return partial(_filled, launch, out)


def _by_head(inputs: Inputs) -> dict[str, torch.Tensor | None]:
    return {"alibi_slopes": inputs.options.get("alibi_slopes"), "sinks": inputs.options.get("sink_logits")}


def _filled(launch: Callable[[], object], out: torch.Tensor) -> torch.Tensor:
    launch()
    return out
