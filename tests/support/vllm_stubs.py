"""Stands for the parts of vLLM that its plugin imports, and for the runner that drives one layer."""

import contextlib
import dataclasses
from types import SimpleNamespace as Names

import torch

import pagefill
from compat_support import FP8, HEADS, Q_HEADS, SIZE
from engine_stubs import BF16, PAGE, PAGES, WIDTH, cached, fill, load_plugin


@dataclasses.dataclass
class CommonAttentionMetadata:
    query_start_loc: torch.Tensor
    query_start_loc_cpu: torch.Tensor
    seq_lens: torch.Tensor
    seq_lens_cpu_upper_bound: torch.Tensor | None
    block_table_tensor: torch.Tensor
    num_actual_tokens: int
    max_query_len: int
    causal: bool | torch.Tensor = True
    mm_req_doc_ranges: dict | None = None
    dcp_local_seq_lens: torch.Tensor | None = None

    replace = dataclasses.replace


class Builder:
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        self.vllm_config, self.device = vllm_config, device


def fill_spans(out, ranges, starts, lens):
    for request, spans in ranges.items():
        tokens = range(starts[request], starts[request + 1])
        for position, token in enumerate(tokens, int(lens[request]) - len(tokens)):
            out[token] = next((span for span in spans if span[0] <= position <= span[1]), -1)
    return (out >= 0).any()


def local_lens(lens, ranks, rank, interleave):
    keys = torch.arange(WIDTH * PAGE, device=lens.device)
    return ((keys < lens[:, None]) & (keys // interleave % ranks == rank)).sum(1).int()


def vllm_backend(config, shuffled=False, group=None):
    """`group` stands for the ranks of decode context parallelism."""
    ranks, rank = (group.world_size, group.rank) if group else (1, 0)
    envs = Names(VLLM_BATCH_INVARIANT=False, VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=shuffled)
    kinds = ("decoder", "encoder", "encoder_only", "encoder_decoder")
    modules = {
        "vllm": {"envs": envs, "__version__": "0.35.0"},
        "vllm.config": {"CUDAGraphMode": Names(FULL="FULL"), "get_current_vllm_config": lambda: config},
        "vllm.distributed.parallel_state": {
            "get_dcp_world_size_and_rank": lambda enabled: (ranks, rank) if enabled else (1, 0),
            "get_dcp_group": lambda: group,
        },
        "vllm.platforms": {"current_platform": Names(fp8_dtype=lambda: FP8)},
        "vllm.utils.torch_utils": {
            "async_tensor_h2d": lambda data, device: torch.tensor(data, device=device)
        },
        "vllm.v1.attention.backend": {
            "AttentionBackend": object,
            "AttentionCGSupport": Names,
            "AttentionImpl": type("Impl", (), {"dcp_world_size": ranks}),
            "AttentionMetadataBuilder": Builder,
            "AttentionType": Names(**{kind.upper(): kind for kind in kinds}),
            "CommonAttentionMetadata": CommonAttentionMetadata,
            "max_decode_query_len": lambda config: 1,
        },
        "vllm.v1.attention.backends.utils": {
            "fill_mm_prefix_query_ranges": fill_spans,
            "get_dcp_local_seq_lens": local_lens,
        },
        "vllm.v1.kv_cache_interface": {"AttentionSpec": object, "KVCacheLayout": type},
    }
    return load_plugin("_vllm.backend", modules).PagefillBackend


def vllm_config(device, graphs):
    compilation = Names(static_forward_context={}, max_cudagraph_capture_size=64)
    compilation.cudagraph_mode = Names(mixed_mode=lambda: graphs)
    return Names(
        attention_config=Names(use_non_causal=False),
        cache_config=Names(block_size=PAGE),
        compilation_config=compilation,
        device_config=Names(device=torch.device(device)),
        model_config=Names(is_mm_prefix_lm=False, is_diffusion=False),
        parallel_config=Names(cp_kv_cache_interleave_size=4),
        scheduler_config=Names(max_num_batched_tokens=64),
    )


@contextlib.contextmanager
def default_dtype(dtype):
    """As vLLM sets it while it makes a model."""
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Vllm:
    """A layer and the runner's fixed buffers, padded to 8 requests and 64 tokens."""

    def __init__(self, device, layout="NHD", cache="auto", graphs="PIECEWISE", group=None, **options):
        self.device, self.dtype = device, BF16 if cache == "auto" else FP8
        config = vllm_config(device, graphs)
        backend = vllm_backend(config, layout == "shuffled", group)
        with torch.device(device), default_dtype(BF16):
            self.impl = backend.get_impl_cls()(Q_HEADS, SIZE, 0.1, HEADS, kv_cache_dtype=cache, **options)
            self.layer = Names(impl=self.impl, head_size_v=SIZE)
        with torch.device(device):
            self.layer._q_scale, self.layer._k_scale, self.layer._v_scale = torch.tensor([1.0, 0.25, 0.5])
            self.qkv = torch.zeros(64, Q_HEADS + 2 * HEADS, SIZE, dtype=BF16)
            self.out = torch.full((64, Q_HEADS, SIZE), torch.nan, dtype=BF16)
            self.starts, self.lens, self.table = (
                torch.zeros(n, dtype=torch.int32) for n in (9, 8, (8, WIDTH))
            )
            self.slots = torch.full((64,), -1)
            self.allocate(layout, 16 * (cache == "fp8_per_token_head"))
        config.compilation_config.static_forward_context["layer"] = self.layer
        spec = Names(dcp_sharded=True, block_size=PAGE)
        self.builder = backend.get_builder_cls()(spec, ["layer"], config, self.out.device)

    def allocate(self, layout="NHD", scale_bytes=0):
        stored = torch.uint8 if self.dtype == FP8 else BF16
        if layout == "shuffled":
            self.cache = torch.zeros(2, PAGES, PAGE, HEADS * SIZE, dtype=stored).transpose(0, 1)
            halves = self.cache.view(self.dtype).unflatten(3, (HEADS, SIZE)).unbind(1)
            self.halves = pagefill.vectorized_view(*halves)
        else:
            self.cache = torch.zeros(PAGES, PAGE, HEADS, 2 * SIZE + scale_bytes, dtype=stored).transpose(1, 2)
            self.cache = self.cache.contiguous() if layout == "HND" else self.cache
            self.halves = self.cache.view(self.dtype).transpose(1, 2).split(SIZE, -1)[:2]

    def build(self, **changes):
        longest, host = int(self.starts.diff().max()), (self.starts.cpu(), self.lens.cpu().clone())
        common = CommonAttentionMetadata(self.starts, host[0], self.lens, host[1], self.table, 64, longest)
        return self.builder.build(0, common.replace(**changes))

    def load(self, r):
        """Put `r`'s old tokens in the cache and its new ones in the buffers. Returns its options."""
        k, v, slots, scales = cached(r, self.dtype)
        old = r.k_cache.flatten(0, 1), r.v_cache.flatten(0, 1)
        pagefill.write_kv(*old, *self.halves, torch.arange(len(old[0]), device=self.device))
        fill(self.qkv, torch.cat([r.q, k, v], 1), 0)
        for buffer, values, rest in (
            (self.starts, r.cu_q, len(r.q)),
            (self.lens, r.lens, 0),
            (self.table, r.table, 0),
            (self.slots, slots, -1),
        ):
            fill(buffer, values, rest)
        return scales | {"scale": 0.1, "causal": True}

    def forward(self, metadata, query=None):
        q, k, v = self.qkv.split([Q_HEADS, HEADS, HEADS], 1)
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, self.slots)
        return self.impl.forward(
            self.layer, q if query is None else query, k, v, self.cache, metadata, self.out
        )
