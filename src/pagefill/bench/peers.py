"""Other libraries' kernels as contenders, each with the best settings known for it."""

import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from pagefill.bench.aiter import batch_prefill
from pagefill.bench.by_hand import ByHand
from pagefill.bench.contender import MODELS_OPTIONS, NotApplicableError, Planned, Prepare, Run, decline
from pagefill.bench.cudnn import gather_then_cudnn
from pagefill.bench.flash_mla import flash_mla
from pagefill.bench.inputs import FP8_SCALE, Inputs
from pagefill.bench.setups import is_fp8
from pagefill.bench.vllm_triton import triton_prefix, triton_unified

_MAX_CAPTURED_TOKENS = 512


def flash_attention_3(inputs: Inputs, splits: int, metadata: bool, lse: bool = False) -> Run | Planned:
    """vLLM's build. vLLM leaves `splits` to the heuristic (0), but gives 32 in batches that it captures.

    It makes the scheduler's `metadata` once a step where it can. Without that, each layer schedules itself.
    """
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    setup, q, k = inputs.setup, inputs.q, inputs.k
    if not fa.FA3_AVAILABLE:
        raise ImportError(fa.FA3_UNAVAILABLE_REASON)
    decline(inputs, "16-bit queries over FP8", "chunks", "ALiBi", "a packed cache")
    many_tokens = setup.new_tokens > _MAX_CAPTURED_TOKENS
    if setup.top_k:  # as vLLM's sparse backend calls it
        if many_tokens and splits != 1:
            raise NotApplicableError("so many tokens, each a request, are not split")
        inputs, many_tokens = inputs.by_token(), False
        setup, k = inputs.setup, inputs.k
    if splits * q.numel() >= 2**31:
        raise NotApplicableError("too many partial outputs")
    if not metadata and many_tokens:
        raise NotApplicableError(f"it is not raced with over {_MAX_CAPTURED_TOKENS} new tokens")
    extras = {}
    if setup.latent:  # it takes the columns that K shares with V apart from the rest
        shared = setup.value_size
        extras["q_v"], q, k = q[..., :shared].contiguous(), q[..., shared:].contiguous(), k[..., shared:]
    if is_fp8(q.dtype):
        descale = torch.full((len(setup.requests), setup.kv_heads), FP8_SCALE, device=q.device)
        extras |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale)
    if setup.sink_logits:
        extras["s_aux"] = inputs.options["sink_logits"].bfloat16()
    common = {
        **inputs.longest,
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "causal": setup.causal,
        "window_size": inputs.window,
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
        has_softcap=setup.softcap is not None,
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
        softcap=setup.softcap or 0.0,
        return_softmax_lse=lse,
        fa_version=3,
        **common,
        **extras,
    )
    return Planned(lambda made: run(scheduler_metadata=made), plan) if metadata else run


def _fa3_by_hand(shared_splits: int, own_splits: int) -> ByHand:
    call = partial(flash_attention_3, metadata=True, lse=True)
    return ByHand(partial(call, splits=shared_splits), partial(call, splits=own_splits))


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
    decline(inputs, "chunks", "an encoder", "ALiBi", "sinks")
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
        window_left=inputs.window[0],
        logits_soft_cap=setup.softcap,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        o_data_type=setup.out_dtype,
    )
    plan()
    run = partial(wrapper.run, q, (k, v), out=inputs.blank_output())
    if is_fp8(q.dtype):  # given by position, the scales go into the kernel
        run = partial(run, FP8_SCALE, FP8_SCALE, FP8_SCALE)
    elif is_fp8(k.dtype):
        run = partial(run, k_scale=FP8_SCALE, v_scale=FP8_SCALE)
    return Planned(lambda _: run(), plan, on_device=False)


@functools.cache
def _flashinfer_workspace(device: torch.device) -> torch.Tensor:
    """For partial results alone, so wrappers share it."""
    return torch.zeros(2**30, dtype=torch.uint8, device=device)


def contiguous_sdpa(inputs: Inputs) -> Run:
    """PyTorch's own attention, a request at a time. Its contiguous copies and masks are made untimed."""
    decline(inputs, *MODELS_OPTIONS, "an FP8 cache", "a window", "key indices")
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
    platforms: tuple[str, ...]
    """Of cpu, cuda and rocm."""
    compiles: bool
    """Whether its first calls take long enough that it runs only when asked for."""
    contenders: Mapping[str, Prepare]


PEERS = {
    "fa3": Peer(
        "vllm",
        ("cuda",),
        False,
        {
            f"FA3{split}{planning}": partial(flash_attention_3, splits=splits, metadata=metadata)
            for planning, metadata in (("", True), (", no metadata", False))
            for split, splits in (("", 0), (" unsplit", 1), (" 32 splits", 32))
        }
        | {
            "FA3 by hand": _fa3_by_hand(0, 0),
            "FA3 by hand, own keys unsplit": _fa3_by_hand(0, 1),
            "FA3 by hand, unsplit": _fa3_by_hand(1, 1),
            "FA3 by hand, prefixes in 32 splits": _fa3_by_hand(32, 1),
        },
    ),
    "flashmla": Peer(
        "vllm", ("cuda",), False, {"FlashMLA": flash_mla, "FlashMLA padded": partial(flash_mla, padded=True)}
    ),
    "cudnn": Peer("torch", ("cuda",), False, {"gather + cuDNN": gather_then_cudnn}),
    "flashinfer-fa2": Peer(
        "flashinfer", ("cuda",), True, {"FlashInfer fa2": partial(flashinfer_prefill, backend="fa2")}
    ),
    "flashinfer-fa3": Peer(
        "flashinfer", ("cuda",), True, {"FlashInfer fa3": partial(flashinfer_prefill, backend="fa3")}
    ),
    "triton-unified": Peer("vllm", ("cuda", "rocm"), True, {"vLLM Triton unified": triton_unified}),
    "triton-prefix": Peer("vllm", ("cuda", "rocm"), True, {"vLLM Triton prefix": triton_prefix}),
    "aiter": Peer(
        "aiter",
        ("rocm",),
        True,
        {f"AITER {layout}": partial(batch_prefill, layout=layout) for layout in ("linear", "vectorized")},
    ),
    "sdpa": Peer("torch", ("cpu",), False, {"SDPA contiguous": contiguous_sdpa}),
}


def choose_peers(names: Sequence[str] | None, device: torch.device) -> dict[str, Prepare]:
    """The named peers' contenders. `all` is those installed, and None those of them that start at once."""
    chosen: dict[str, Prepare] = {}
    platform = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    for name, peer in PEERS.items():
        present = platform in peer.platforms and importlib.util.find_spec(peer.package) is not None
        if (
            (present and not peer.compiles)
            if names is None
            else (name in names or (present and "all" in names))
        ):
            chosen |= peer.contenders
    return chosen
