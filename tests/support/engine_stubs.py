"""Loads an engine's backend without the engine, so that its hooks can be driven where that is not installed.

tests/engines runs the real ones.
"""

import dataclasses
import enum
import importlib.util
import sys
from types import SimpleNamespace as Names

import pytest
import torch

TreeMaskMode = enum.Enum("TreeMaskMode", "FULL_MASK QLEN_ONLY")


def _load(name, modules):
    spec = importlib.util.find_spec(f"pagefill.engines.{name}")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for path, names in modules.items():
            patch.setitem(sys.modules, path, Names(**names))
        spec.loader.exec_module(module)
    return module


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
    return _load("_vllm", modules)


class SglangBackend:
    @property
    def kv_layers(self):
        return self.token_to_kv_pool.layer_router


class ForwardMode(enum.Enum):
    EXTEND, DECODE, TARGET_VERIFY, IDLE, DLLM_EXTEND = range(5)

    def __getattr__(self, name):
        if not name.startswith("is_"):
            raise AttributeError(name)
        return lambda: name == f"is_{self.name.lower()}"


def sglang_backend(mask_mode=TreeMaskMode.FULL_MASK):
    def write_loc(step, window_locs):
        return Names(loc=step.out_cache_loc, window=window_locs)

    modules = {
        "layers.attention.base_attn_backend": {"AttentionBackend": SglangBackend, "SharedReadEnds": object},
        "mem_cache.kv.alloc.id_space": {"IdSpaceKind": Names(SLIDING_WINDOW="window")},
        "mem_cache.memory_pool": {
            "KVWriteLoc": Names(for_batch=write_loc),
            "window_write_locs": lambda _, ids: ids,
        },
        "runtime_context": {
            "get_exec": lambda: Names(deterministic=Names(enable_deterministic_inference=False)),
            "get_parallel": lambda: Names(attn_cp_size=1, attn_dcp_size=1),
        },
        "speculative.eagle_utils": {
            "TreeMaskMode": TreeMaskMode,
            "default_tree_mask_mode": lambda: mask_mode,
        },
    }
    return _load("_sglang", {f"sglang.srt.{path}": names for path, names in modules.items()})


def recorded(device, function):
    """Warm up and capture `function`, and return what replays it. A CPU replays by calling it again."""
    function()
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result
