"""Stands for the parts of SGLang that its plugin imports."""

import enum
from types import SimpleNamespace as Names

from engine_stubs import load_plugin

TreeMaskMode = enum.Enum("TreeMaskMode", "FULL_MASK QLEN_ONLY")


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
    return load_plugin("_sglang", {f"sglang.srt.{path}": names for path, names in modules.items()})
