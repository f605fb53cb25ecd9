"""Other libraries' kernels behind one call: `prepare(inputs)` plans, untimed, and returns `run() -> out`.

A peer that cannot do a workload raises, from either call. The first `run` may compile.
"""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from pagefill.bench.inputs import FP8_SCALE, Inputs
from pagefill.bench.workloads import FP8

Run = Callable[[], torch.Tensor]
Prepare = Callable[[Inputs], Run]


class NotApplicableError(Exception):
    """The peer has no kernel for this workload."""


def _require_plain(inputs: Inputs) -> None:
    setup = inputs.setup
    if setup.kv_dtype == FP8 or setup.window or setup.head_size != setup.value_size:
        raise NotApplicableError("raced only without FP8, a window or unequal head sizes")


def _longest(inputs: Inputs) -> dict[str, int]:
    new, totals = zip(*inputs.setup.requests, strict=True)
    return {"max_seqlen_q": max(new), "max_seqlen_k": max(totals)}


def flash_attention_3(inputs: Inputs, splits: int) -> Run:
    """vLLM's build. vLLM leaves `splits` to the heuristic (0), but gives 32 in batches that it captures."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    setup, q, k = inputs.setup, inputs.q, inputs.k
    if not fa.FA3_AVAILABLE:
        raise ImportError(fa.FA3_UNAVAILABLE_REASON)
    if q.dtype != k.dtype:
        raise NotApplicableError("it takes one dtype for q and the cache")
    if splits * q.numel() >= 2**31:
        raise NotApplicableError("too many partial outputs")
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
        "window_size": inputs.options.get("window", (-1, -1)),
        "num_splits": splits,
    }
    schedule = fa.get_scheduler_metadata(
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
    return partial(
        fa.flash_attn_varlen_func,
        q,
        k,
        inputs.v,
        out=inputs.blank_output(),
        seqused_k=inputs.kv_lens,
        block_table=inputs.block_table,
        softmax_scale=setup.head_size**-0.5,
        scheduler_metadata=schedule,
        fa_version=3,
        **common,
        **extras,
    )


def flashinfer_prefill(inputs: Inputs, backend: str) -> Run:
    _require_plain(inputs)
    if os.path.exists("/usr/local/cuda/bin/nvcc"):  # FlashInfer's own guess fails if nvcc on PATH is a link.
        os.environ.setdefault("CUDA_HOME", "/usr/local/cuda")
    # Its Hopper kernels include cuRAND's headers, which a small toolkit lacks and torch's dependencies bring.
    os.environ.setdefault(
        "FLASHINFER_EXTRA_CUDAFLAGS", f"-isystem {torch.__path__[0]}/../nvidia/cu13/include"
    )
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    setup, q = inputs.setup, inputs.q
    workspace = torch.zeros(2**30, dtype=torch.uint8, device=q.device)
    wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    table = inputs.cu_seqlens_q, inputs.kv_indptr, inputs.page_indices, inputs.last_page_lens
    geometry = setup.q_heads, setup.kv_heads, setup.head_size, setup.page_size
    wrapper.plan(*table, *geometry, causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, (inputs.k, inputs.v), out=inputs.blank_output())


def triton_unified(inputs: Inputs) -> Run:
    """With the split threshold and scratch that vLLM's Triton backend gives it under speculative decoding."""
    _require_plain(inputs)
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention

    setup, out = inputs.setup, inputs.blank_output()
    threshold, segments = 128 // setup.kv_heads, 16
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
        window_size=(-1, -1),
        softcap=0,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.empty(
            *partials, 1 << (setup.head_size - 1).bit_length(), device=out.device
        ),
        softmax_segm_max=torch.empty(partials, device=out.device),
        softmax_segm_expsum=torch.empty(partials, device=out.device),
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        **_longest(inputs),
    )
    return partial(_filled, launch, out)


def triton_prefix(inputs: Inputs) -> Run:
    """Given, untimed, a copy of the cache in its own layout and the new keys and values as dense tensors."""
    _require_plain(inputs)
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    k, v, out, longest = inputs.k, inputs.v, inputs.blank_output(), _longest(inputs)
    fresh = torch.cat([inputs.slots(b)[-new:] for b, (new, _) in enumerate(inputs.setup.requests)])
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
        causal=True,
    )
    return partial(_filled, launch, out)


def _filled(launch: Callable[[], object], out: torch.Tensor) -> torch.Tensor:
    launch()
    return out


def gather_then_cudnn(inputs: Inputs) -> Run:
    """cuDNN on contiguous copies, with the copying timed too."""
    _require_plain(inputs)
    requests = inputs.setup.requests
    if len({length for request in requests for length in request}) > 1:
        raise NotApplicableError("raced only where all requests are new and of one length")
    slots = torch.stack([inputs.slots(b) for b in range(len(requests))])

    def run() -> torch.Tensor:
        dense = (
            inputs.q.unflatten(0, slots.shape),
            inputs.k.flatten(0, 1)[slots],
            inputs.v.flatten(0, 1)[slots],
        )
        q, k, v = (tensor.transpose(1, 2) for tensor in dense)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return run


def contiguous_sdpa(inputs: Inputs) -> Run:
    """PyTorch's own attention, a request at a time. Its contiguous copies and masks are made untimed."""
    _require_plain(inputs)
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
        {"FA3": partial(flash_attention_3, splits=0), "FA3 32 splits": partial(flash_attention_3, splits=32)},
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
