"""Stands for the parts of vLLM that its plugin imports."""

import dataclasses
from types import SimpleNamespace as Names

import torch

from engine_stubs import load_plugin


@dataclasses.dataclass
class CommonAttentionMetadata:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table_tensor: torch.Tensor
    num_actual_tokens: int
    seq_lens_cpu_upper_bound: torch.Tensor | None
    causal: bool = True
    mm_req_doc_ranges: dict | None = None
    rswa_prefix_lens: torch.Tensor | None = None

    replace = dataclasses.replace


class VllmBackend:
    @classmethod
    def supports_kv_cache_dtype(cls, name):
        return name in cls.supported_kv_cache_dtypes


def vllm_backend(shuffled=False):
    bases = {"AttentionBackend": VllmBackend, "AttentionImpl": object, "AttentionMetadataBuilder": object}
    kinds = {"AttentionCGSupport": Names(ALWAYS=3), "AttentionType": Names(DECODER="decoder")}
    modules = {
        "vllm": {"envs": Names(VLLM_BATCH_INVARIANT=False, VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=shuffled)},
        "vllm.platforms": {"current_platform": Names(fp8_dtype=lambda: torch.float8_e4m3fn)},
        "vllm.v1.attention.backend": bases | kinds | {"CommonAttentionMetadata": CommonAttentionMetadata},
        "vllm.v1.kv_cache_interface": {"AttentionSpec": object, "KVCacheLayout": object},
    }
    return load_plugin("_vllm", modules)
