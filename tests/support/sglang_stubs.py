"""Stands for the parts of SGLang that its backend imports, and for the runner that makes it."""

import enum
from types import SimpleNamespace as Names

import torch

from compat_support import Q_HEADS, SIZE
from engine_stubs import SCALES, load_plugin

TreeMaskMode = enum.Enum("TreeMaskMode", "FULL_MASK QLEN_ONLY")


class Predicates(enum.Enum):
    def __getattr__(self, name):
        if not name.startswith("is_"):
            raise AttributeError(name)
        return lambda: name == f"is_{self.name.lower()}"


ForwardMode = Predicates("ForwardMode", "EXTEND DECODE TARGET_VERIFY DRAFT_EXTEND_V2 IDLE DLLM_EXTEND")
Algorithm = Predicates("Algorithm", "NONE NGRAM EAGLE")


class RadixAttention(torch.nn.Module):
    def __init__(self, device, **changes):
        super().__init__()
        vars(self).update(layer_id=0, tp_q_head_num=Q_HEADS, qk_head_dim=SIZE, scaling=0.1, logit_cap=0.0)
        vars(self).update(sliding_window_size=-1, use_irope=False, attn_type=Names(value="decoder"))
        vars(self).update(is_cross_attention=False, xai_temperature_len=-1, window_anchor_at_start=False)
        vars(self).update(out_dtype=None, pos_encoding_mode="NONE", logit_capping_method="tanh")
        vars(self).update({name: torch.tensor(scale, device=device) for name, scale in SCALES.items()})
        vars(self).update({"q_scale_float": None} | changes)


class Pool:
    use_hnd = False

    def set_kv_buffer(self):
        raise AssertionError("pagefill writes the cache itself")


def sglang_settings(**changes):
    """SGLang's settings, which it keeps in several groups, and those of its model runner."""
    settings = Names(spec_algorithm=Algorithm.NONE, speculative_eagle_topk=1, speculative_num_draft_tokens=5)
    vars(settings).update(kv_cache_dtype_str="auto", attn_cp_size=1, attn_dcp_size=1, mask_mode=None)
    vars(settings).update(chunked_prefill_size=8192, disable_radix_cache=False, attention_chunk_size=None)
    vars(settings).update(is_draft_worker=False, use_mla_backend=False, prefill_aware_swa=False)
    vars(settings).update(runner_ids=Names(is_translating=False), dllm=Names(dllm_algorithm=None))
    vars(settings).update(deterministic=Names(enable_deterministic_inference=False))
    vars(settings).update(graph=Names(cuda_graph_config=Names(prefill=Names(backend="breakable"))))
    config = Names(model_type=changes.pop("model_type", "llama"), architectures=[""], mm_tokens_per_image=24)
    settings.model_config = Names(hf_config=config, is_encoder_decoder=False, is_multimodal=True)
    return Names(**vars(settings) | changes)


def sglang_backend(settings):
    groups = {f"get_{name}": lambda: settings for name in ("spec", "exec", "memory", "parallel", "schedule")}
    modules = {
        "environ": {"envs": Names(SGLANG_ENABLE_OVERLAP_PLAN_STREAM=Names(get=bool))},
        "layers.attention.base_attn_backend": {"AttentionBackend": object, "SharedReadEnds": object},
        "layers.attention.verify_mask": {"VerifyMask": Names},
        "layers.radix_attention": {"RadixAttention": RadixAttention},
        "mem_cache.memory_pool": {"MHATokenToKVPool": Pool},
        "runtime_context": groups | {"attention_backends": lambda: ("pagefill", "pagefill")},
        "speculative.eagle_utils": {
            "TreeMaskMode": TreeMaskMode,
            "default_tree_mask_mode": lambda: settings.mask_mode,
        },
        "speculative.spec_utils": {"resolve_draft_decode_window": lambda _: (0, 0)},
    }
    modules = {f"sglang.srt.{path}": names for path, names in modules.items()}
    return load_plugin("_sglang.backend", modules | {"sglang": {"__version__": "1.0.1"}})
