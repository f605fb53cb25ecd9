"""Other libraries' kernels as contenders, each with the best settings known for it."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from pagefill.bench.contender import NotApplicableError, Planned, Prepare, Run, decline
from pagefill.bench.cudnn import gather_then_cudnn
from pagefill.bench.inputs import FP8_SCALE, Inputs
from pagefill.bench.setups import FP8

_MAX_CAPTURED_TOKENS = 512


def _longest(inputs: Inputs) -> dict[str, int]:
    new, totals = zip(*inputs.setup.requests, strict=True)
    return {"max_seqlen_q": max(new), "max_seqlen_k": max(totals)}


def _window(inputs: Inputs) -> tuple[int, int]:
    return (inputs.setup.window - 1, 0) if inputs.setup.window else (-1, -1)


def flash_attention_3(inputs: Inputs, splits: int, metadata: bool) -> Run | Planned:
    """vLLM's build. vLLM leaves `splits` to the heuristic (0), but gives 32 in batches that it captures.

    It makes the scheduler's `metadata` once a step where it can. Without that, each layer schedules itself.
    """
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    setup, q, k = inputs.setup, inputs.q, inputs.k
    if not fa.FA3_AVAILABLE:
        raise ImportError(fa.FA3_UNAVAILABLE_REASON)
    decline(inputs, "16-bit queries over FP8")
    if splits * q.numel() >= 2**31:
        raise NotApplicableError("too many partial outputs")
    if not metadata and setup.new_tokens > _MAX_CAPTURED_TOKENS:
        raise NotApplicableError(f"it is not raced with over {_MAX_CAPTURED_TOKENS} new tokens")
    extras = {}
    if setup.latent:  # it takes the columns that K shares with V apart from the rest
        shared = setup.value_size
        extras["q_v"], q, k = q[..., :shared].contiguous(), q[..., shared:].contiguous(), k[..., shared:]
    if q.dtype == FP8:
        descale = torch.full((len(setup.requests), setup.kv_heads), FP8_SCALE, device=q.device)
        extras |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale)
    common = {
        **_longest(inputs),
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "causal": True,
        "window_size": _window(inputs),
        "num_splits": splits,
    }
    plan = partial(
        fa.get_scheduler_metadata,
        batch_size=len(setup.requests),
        num_heads_q=setup.q_heads,
        num_heads_kv=setup.kv_heads,
        headdim=q.shape[-1],
        headdim_v=setup.value_size,
        cache_seqlens=inputs.kv_lens,
        qkv_dtype=q.dtype,
        page_size=setup.page_size,
        **common,
    )
    run = partial(
        fa.flash_attn_varlen_func,
        q,
        k,
        inputs.v,
        out=inputs.blank_output(),
        seqused_k=inputs.kv_lens,
        block_table=inputs.block_table,
        softmax_scale=setup.head_size**-0.5,
        fa_version=3,
        **common,
        **extras,
    )
    return Planned(lambda made: run(scheduler_metadata=made), plan) if metadata else run


def point_flashinfer_at_cuda() -> None:
    """Call this before importing FlashInfer."""
    if os.path.exists("/usr/local/cuda/bin/nvcc"):  # FlashInfer's own guess fails if nvcc on PATH is a link.
        os.environ.setdefault("CUDA_HOME", "/usr/local/cuda")
    # Its Hopper kernels include cuRAND's headers, which a small toolkit lacks and torch's dependencies bring.
    os.environ.setdefault(
        "FLASHINFER_EXTRA_CUDAFLAGS", f"-isystem {torch.__path__[0]}/../nvidia/cu13/include"
    )


def flashinfer_prefill(inputs: Inputs, backend: str) -> Planned:
    """Planned from lengths on the host, as engines do. Each dtype, head size and window compiles anew."""
    setup, q, k, v = inputs.setup, inputs.q, inputs.k, inputs.v
    decline(inputs, "a latent cache", "FP8 queries" if backend == "fa2" else "16-bit queries over FP8")
    if setup.value_size < setup.head_size:  # it needs equal strides, so V's rows are padded, untimed
        v = torch.empty_like(k)[..., : setup.value_size].copy_(v)
    point_flashinfer_at_cuda()
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    wrapper = BatchPrefillWithPagedKVCacheWrapper(_flashinfer_workspace(q.device), "NHD", backend=backend)
    plan = partial(
        wrapper.plan,
        *(
            inputs.cu_seqlens_q.cpu(),
            inputs.kv_indptr.cpu(),
            inputs.page_indices,
            inputs.last_page_lens.cpu(),
        ),
        *(setup.q_heads, setup.kv_heads, setup.head_size, setup.page_size),
        head_dim_vo=setup.value_size,
        causal=True,
        window_left=_window(inputs)[0],
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        o_data_type=setup.out_dtype,
    )
    plan()
    run = partial(wrapper.run, q, (k, v), out=inputs.blank_output())
    if q.dtype == FP8:  # given by position, the scales go into the kernel
        run = partial(run, FP8_SCALE, FP8_SCALE, FP8_SCALE)
    elif k.dtype == FP8:
        run = partial(run, k_scale=FP8_SCALE, v_scale=FP8_SCALE)
    return Planned(lambda _: run(), plan, on_device=False)


@functools.cache
def _flashinfer_workspace(device: torch.device) -> torch.Tensor:
    """For partial results alone, so wrappers share it."""
    return torch.zeros(2**30, dtype=torch.uint8, device=device)


def triton_unified(inputs: Inputs) -> Run:
    """With the split threshold and scratch that vLLM's Triton backend gives it under speculative decoding."""
    decline(inputs, "unequal head sizes")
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
        window_size=_window(inputs),
        softcap=0,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.empty(
            *partials, 1 << (setup.head_size - 1).bit_length(), device=out.device
        ),
        softmax_segm_max=torch.empty(partials, device=out.device),
        softmax_segm_expsum=torch.empty(partials, device=out.device),
        **scales,
        **_longest(inputs),
    )
    return partial(_filled, launch, out)


def triton_prefix(inputs: Inputs) -> Run:
    """Given, untimed, a copy of the cache in its own layout and the new keys and values as dense tensors."""
    decline(inputs, "an FP8 cache", "unequal head sizes")
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    k, v, out, longest = inputs.k, inputs.v, inputs.blank_output(), _longest(inputs)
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
        causal=True,
    )
    return partial(_filled, launch, out)


def _filled(launch: Callable[[], object], out: torch.Tensor) -> torch.Tensor:
    launch()
    return out


def contiguous_sdpa(inputs: Inputs) -> Run:
    """PyTorch's own attention, a request at a time. Its contiguous copies and masks are made untimed."""
    decline(inputs, "an FP8 cache", "a window")
    calls = []
    queries = inputs.q.split([new for new, _ in inputs.setup.requests])
    for b, (new, total) in enumerate(inputs.setup.requests):
        dense = queries[b], *(cache.flatten(0, 1)[inputs.slots(b)] for cache in (inputs.k, inputs.v))
        q, k, v = (tensor.transpose(0, 1).contiguous()[None] for tensor in dense)
        mask = q.new_full((new, total), -torch.inf).triu(total - new + 1) if 1 < new < total else None
        attend = functional.scaled_dot_product_attention
        calls.append(partial(attend, q, k, v, mask, is_causal=new == total, enable_gqa=True))
    return lambda: torch.cat([call()[0].transpose(0, 1) for call in calls])


class Peer(NamedTuple):
    package: str
    device: str
    compiles: bool
    """Whether its first calls take long enough that it runs only when asked for."""
    contenders: Mapping[str, Prepare]


PEERS = {
    "fa3": Peer(
        "vllm",
        "cuda",
        False,
        {
            f"FA3{split}{planning}": partial(flash_attention_3, splits=splits, metadata=metadata)
            for planning, metadata in (("", True), (", no metadata", False))
            for split, splits in (("", 0), (" unsplit", 1), (" 32 splits", 32))
        },
    ),
    "cudnn": Peer("torch", "cuda", False, {"gather + cuDNN": gather_then_cudnn}),
    "flashinfer-fa2": Peer(
        "flashinfer", "cuda", True, {"FlashInfer fa2": partial(flashinfer_prefill, backend="fa2")}
    ),
    "flashinfer-fa3": Peer(
        "flashinfer", "cuda", True, {"FlashInfer fa3": partial(flashinfer_prefill, backend="fa3")}
    ),
    "triton-unified": Peer("vllm", "cuda", True, {"vLLM Triton unified": triton_unified}),
    "triton-prefix": Peer("vllm", "cuda", True, {"vLLM Triton prefix": triton_prefix}),
    "sdpa": Peer("torch", "cpu", False, {"SDPA contiguous": contiguous_sdpa}),
}


def choose_peers(names: Sequence[str] | None, device: torch.device) -> dict[str, Prepare]:
    """The named peers' contenders. `all` is those installed, and None those of them that start at once."""
    chosen: dict[str, Prepare] = {}
    for name, peer in PEERS.items():
        present = peer.device == device.type and importlib.util.find_spec(peer.package) is not None
        if (
            (present and not peer.compiles)
            if names is None
            else (name in names or (present and "all" in names))
        ):
            chosen |= peer.contenders
    return chosen
