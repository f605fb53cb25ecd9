"""What pagefill cannot do in SGLang. All of it is refused while the engine starts."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.spec_utils import resolve_draft_decode_window

from pagefill.engines._sglang import images
from pagefill.engines._sglang.layers import CACHE_TYPES
from pagefill.errors import PagefillError
from pagefill.spec.packed import FORMATS

_DEFAULT = "leave out --attention-backend, so that SGLang picks its own"
_SPARSE = ("DeepseekV3", "GlmMoeDsa")


def refuse_if(condition: object, feature: str, way_round: str = _DEFAULT) -> None:
    if condition:
        raise PagefillError(f"pagefill does not support {feature} in SGLang; {way_round}")


def check_model(runner: Any) -> None:
    config = runner.model_config.hf_config
    refuse_if(runner.model_config.is_encoder_decoder, "cross-attention")
    refuse_if(get_exec().dllm.dllm_algorithm, "diffusion models")
    refuse_if(runner.prefill_aware_swa, "windows that keep the whole prompt (Unlimited-OCR)")
    refuse_if(config.model_type.startswith("inkling"), "relative position biases (Inkling)")
    refuse_if(
        getattr(config, "has_minicpm_sparse_attention", False) and not envs.SGLANG_MINICPM_FORCE_DENSE.get(),
        "MiniCPM's sparse attention",
        f"{_DEFAULT}, or set SGLANG_MINICPM_FORCE_DENSE=1",
    )
    if tokens := images.most_tokens(config) if runner.model_config.is_multimodal else 0:
        least = tokens + runner.page_size - 1
        refuse_if(
            0 < (get_schedule().chunked_prefill_size or 0) < least,
            "chunks that cannot hold an image",
            f"pass a --chunked-prefill-size of at least {least}",
        )
        refuse_if(
            get_exec().graph.cuda_graph_config.prefill.backend == "full",
            "images under full prefill graphs",
            "pass --cuda-graph-backend-prefill breakable",
        )


def check_settings(runner: Any) -> None:
    parallel, cache_type = get_parallel(), runner.kv_cache_dtype_str
    refuse_if(cache_type not in CACHE_TYPES, f"--kv-cache-dtype {cache_type}", "pass auto or fp8_e4m3")
    refuse_if(runner.runner_ids.is_translating, "--enable-unified-memory", "leave it out")
    refuse_if(
        max(parallel.attn_cp_size, parallel.attn_dcp_size) > 1, "context parallelism", "use --tp-size instead"
    )
    if runner.spec_algorithm.is_none():
        return
    refuse_if(envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get(), "SGLANG_ENABLE_OVERLAP_PLAN_STREAM", "unset it")
    refuse_if(
        runner.spec_algorithm.is_dflash_family() and envs.SGLANG_RAGGED_VERIFY_MODE.get() == "compact",
        "SGLANG_RAGGED_VERIFY_MODE=compact",
        "unset it",
    )
    refuse_if(
        runner.is_draft_worker and any(resolve_draft_decode_window(runner)),
        "--speculative-draft-window-size for this draft model",
        "leave it out, or pass --speculative-draft-attention-backend triton",
    )


def check_sparse(runner: Any) -> None:
    """The other sparse models add sinks, pooled keys or hybrid layers to SGLang's own backend."""
    name, pool = runner.model_config.hf_config.architectures[0], runner.token_to_kv_pool
    refuse_if(not name.startswith(_SPARSE), f"the sparse attention of {name}")
    refuse_if(type(pool) is not DSATokenToKVPool, f"caches in a {type(pool).__name__}")
    refuse_if(pool.index_kpool > 1, "an indexer with pooled keys")
    refuse_if(
        pool.dsa_kv_cache_store_fp8
        and (pool.kv_cache_dim != FORMATS["deepseek_v32"].nbytes or pool.kv_scale_ue8m0),
        "this layout of an FP8 cache",
        "pass --kv-cache-dtype bfloat16",
    )
    refuse_if(
        verifies_trees(runner),
        "trees of drafts with sparse MLA",
        "use a draft model with --speculative-eagle-topk 1",
    )


def check_layer(runner: Any, module: Any, pool: Any) -> None:
    refuse_if(module.is_cross_attention, "cross-attention")
    refuse_if(module.xai_temperature_len > 0, "Grok's attention temperature")
    refuse_if(module.window_anchor_at_start, "windows anchored at a request's start")
    refuse_if(module.out_dtype, "a layer's out_dtype")
    refuse_if(module.pos_encoding_mode != "NONE", f"pos_encoding_mode {module.pos_encoding_mode}")
    refuse_if(module.logit_capping_method != "tanh", f"logit_capping_method {module.logit_capping_method}")
    latent = type(pool) in (MLATokenToKVPool, DSATokenToKVPool)
    refuse_if(
        not latent and type(pool).set_kv_buffer is not MHATokenToKVPool.set_kv_buffer,
        f"caches in a {type(pool).__name__}",
    )
    refuse_if(latent and module.sliding_window_size > 0, "windows over a latent cache")
    refuse_if(  # such a model splits its heads over all ranks, though each rank's cache has more of them
        not latent and get_parallel().attn_dp_size > 1 and module.tp_k_head_num != pool.head_num,
        "data-parallel attention for a model that was not written for it",
        "pass --dp-size in place of --attn-dp-size",
    )
    refuse_if(
        module.attn_type.value != "decoder"
        and ((get_schedule().chunked_prefill_size or 0) > 0 or not get_memory().disable_radix_cache),
        "bidirectional layers over part of a prompt",
        "pass --disable-radix-cache --chunked-prefill-size -1",
    )
    refuse_if(
        module.use_irope and runner.attention_chunk_size and verifies_trees(runner),
        "trees of drafts with chunked attention",
        "use a draft model with --speculative-eagle-topk 1",
    )


def verifies_trees(runner: Any) -> bool:
    """False where the drafts are known to be chains, which need no mask."""
    algorithm = runner.spec_algorithm
    drafts_chains = (
        algorithm.is_eagle() or algorithm.is_standalone()
    ) and get_spec().speculative_eagle_topk == 1
    return not (algorithm.is_none() or algorithm.is_dflash_family() or drafts_chains)
