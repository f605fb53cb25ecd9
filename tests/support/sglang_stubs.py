"""Stands for the parts of SGLang that its backend imports, and for the runner that makes it."""

import enum
from types import SimpleNamespace as Names

import torch

import pagefill
from compat_support import HEADS, Q_HEADS, SIZE
from engine_stubs import BF16, PAGE, PAGES, SCALES, WIDTH, cached, fill, load_plugin, recorded

TreeMaskMode = enum.Enum("TreeMaskMode", "FULL_MASK QLEN_ONLY")


class Predicates(enum.Enum):
    def __getattr__(self, name):
        if not name.startswith("is_"):
            raise AttributeError(name)
        return lambda: name == f"is_{self.name.lower()}"


ForwardMode = Predicates("ForwardMode", "EXTEND DECODE TARGET_VERIFY DRAFT_EXTEND_V2 IDLE DLLM_EXTEND")
Algorithm = Predicates("Algorithm", "NONE NGRAM EAGLE DFLASH_FAMILY")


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
    use_hnd, head_num = False, HEADS

    def set_kv_buffer(self):
        raise AssertionError("pagefill writes the cache itself")


class LatentPool:
    kv_lora_rank, use_dsa, dsa_kv_cache_store_fp8 = 512, False, False


def sglang_settings(**changes):
    """SGLang's settings, which it keeps in several groups, and those of its model runner."""
    settings = Names(spec_algorithm=Algorithm.NONE, speculative_eagle_topk=1, speculative_num_draft_tokens=5)
    vars(settings).update(kv_cache_dtype_str="auto", attn_cp_size=1, attn_dcp_size=1, mask_mode=None)
    vars(settings).update(attn_dp_size=1)
    vars(settings).update(chunked_prefill_size=8192, disable_radix_cache=False, attention_chunk_size=None)
    vars(settings).update(is_draft_worker=False, use_mla_backend=False, prefill_aware_swa=False)
    vars(settings).update(runner_ids=Names(is_translating=False), dllm=Names(dllm_algorithm=None))
    vars(settings).update(deterministic=Names(enable_deterministic_inference=False))
    vars(settings).update(graph=Names(cuda_graph_config=Names(prefill=Names(backend="breakable"))))
    config = Names(model_type=changes.pop("model_type", "llama"), architectures=[""], mm_tokens_per_image=24)
    settings.model_config = Names(hf_config=config, dtype=BF16, is_encoder_decoder=False, is_multimodal=True)
    return Names(**vars(settings) | changes)


def sglang_backend(settings):
    groups = {f"get_{name}": lambda: settings for name in ("spec", "exec", "memory", "parallel", "schedule")}
    unset = Names(get=bool)
    modules = {
        "environ": {"envs": Names(SGLANG_ENABLE_OVERLAP_PLAN_STREAM=unset, SGLANG_RAGGED_VERIFY_MODE=unset)},
        "layers.attention.base_attn_backend": {"AttentionBackend": object, "SharedReadEnds": object},
        "layers.attention.verify_mask": {"VerifyMask": Names},
        "layers.radix_attention": {"RadixAttention": RadixAttention},
        "mem_cache.memory_pool": {
            "MHATokenToKVPool": Pool,
            "MLATokenToKVPool": LatentPool,
            "DSATokenToKVPool": None,
        },
        "runtime_context": groups | {"attention_backends": lambda: ("pagefill", "pagefill")},
        "speculative.eagle_utils": {
            "TreeMaskMode": TreeMaskMode,
            "default_tree_mask_mode": lambda: settings.mask_mode,
        },
        "speculative.spec_utils": {"resolve_draft_decode_window": lambda _: (0, 0)},
    }
    modules = {f"sglang.srt.{path}": names for path, names in modules.items()}
    return load_plugin("_sglang.backend", modules | {"sglang": {"__version__": "1.0.1"}})


class Sglang:
    """A layer, its pools and the graph runner's fixed buffers. A window's pool has the pages in reverse."""

    def __init__(self, device, dtype=BF16, window=-1, layer=None, sinks=None, **settings):
        self.device, self.dtype = device, dtype
        self.runner = runner = sglang_settings(**{"page_size": PAGE} | settings)
        self.windowed = window >= 0 or bool(runner.attention_chunk_size)
        with torch.device(device):
            self.pool = torch.zeros(2, PAGES * PAGE, HEADS, SIZE, dtype=dtype)
            self.table = torch.zeros(10, WIDTH * PAGE + 4, dtype=torch.int32)
            self.to_window = torch.arange(PAGES * PAGE).view(PAGES, PAGE).flip(0).flatten()
            self.qkv = torch.zeros(64, Q_HEADS + 2 * HEADS, SIZE, dtype=BF16)
            self.rows, self.lens, self.new, self.slots = (
                torch.zeros(n, dtype=torch.int64) for n in (4, 4, 4, 64)
            )
        runner.model = torch.nn.Module()
        runner.model.sinks = sinks
        runner.model.attn = self.layer = RadixAttention(device, sliding_window_size=window, **layer or {})
        self.layer.use_irope = bool(runner.attention_chunk_size)
        stored = Names(kv=self.pool.unbind, view=Pool(), owner=not self.windowed)
        runner.req_to_token_pool = Names(req_to_token=self.table)
        runner.token_to_kv_pool = Names(layer_router=Names(read=lambda _: stored, layer=lambda _: stored))
        runner.token_to_kv_pool.full_to_swa_index_mapping = self.to_window
        self.plugin = sglang_backend(runner)
        self.backend = self.plugin.PagefillBackend(runner)

    def load(self, r, drafts=0):
        k, v, slots, scales = cached(r, self.dtype)
        old = r.k_cache.flatten(0, 1), r.v_cache.flatten(0, 1)
        places = torch.arange(len(old[0]), device=self.device) + PAGE  # page 0 takes the padding's writes
        pagefill.write_kv(*old, *self.pool, self.to_window[places] if self.windowed else places)
        rows = 9 - torch.arange(len(r.new), device=self.device)
        for row, own in zip(rows, r.slots, strict=True):
            self.table[row, : len(own)] = own + PAGE
        fill(self.qkv, torch.cat([r.q, k, v], 1), 0)
        fill(self.lens, r.lens - drafts, self.backend.get_cuda_graph_seq_len_fill_value())
        for buffer, values in ((self.rows, rows), (self.new, r.cu_q.diff()), (self.slots, slots + PAGE)):
            fill(buffer, values, 0)
        return scales | {"scale": 0.1, "causal": True, "window": (self.layer.sliding_window_size, -1)}

    def step(self, mode, tokens, spec_info=None, **others):
        step = Names(forward_mode=mode, spec_info=spec_info, ragged_verify_layout=None, bidir_blocks=None)
        vars(step).update(req_pool_indices=self.rows, seq_lens=self.lens, seq_lens_cpu=self.lens.cpu())
        vars(step).update(extend_seq_lens=self.new, out_cache_loc=self.slots[:tokens], _attn_output=None)
        return Names(**vars(step) | others)

    def attend(self, step, qkv=None, backend=None, **keywords):
        qkv = self.qkv[: len(step.out_cache_loc)] if qkv is None else qkv
        q, k, v = qkv.split([Q_HEADS, HEADS, HEADS], 1)
        out = (backend or self.backend).forward_extend(q.flatten(1), k, v, self.layer, step, **keywords)
        return out.view(q.shape)

    def forward(self, step, **keywords):
        self.backend.init_forward_metadata_in_graph(step)
        return self.attend(step, **keywords)

    def captured(self, step):
        self.backend.init_cuda_graph_state(4, 64)
        self.backend.init_forward_metadata_out_graph(step, in_capture=True)
        return recorded(self.device, lambda: self.forward(step))
