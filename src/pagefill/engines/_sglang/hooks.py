"""What pagefill changes in SGLang, through its two registries of hooks. No other backend is touched."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from pagefill.engines._sglang import images

NAME = "pagefill"
_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
# These admit only backends that SGLang knows to have windows, sinks or chunks.
_ARCHITECTURES = ("GptOss", "Gemma4", "Llama4", "Exaone4", "ExaoneMoE", "ExaoneMoe")
# These admit trees over pages above 1 only with backends that it knows to read them.
_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")
_ADDER = "managers.scheduler_components.prefill_admission.PrefillAdder"

Resolve = Callable[[Any], None]


def register() -> None:
    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    choices.CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS.append(NAME)
    register_attention_backend(NAME)(_backend)
    register_resolution_hook("handle_model_specific_adjustments")(_admit_models)
    register_resolution_hook("handle_speculative_decoding")(_admit_trees)
    register_resolution_hook("handle_model_capability_adjustments")(_keep_encoders_prompts_whole)


def _is_chosen(args: Any) -> bool:
    return NAME in attention_backends_of(resolved_view(args))


def _resolve_as(name: str, args: Any, resolve: Resolve) -> None:
    """Run a step of SGLang's settings, which sees `name` wherever ours was given."""
    ours = [field for field in _FIELDS if getattr(resolved_view(args), field) == NAME]
    declare_resolution(args, NAME, **dict.fromkeys(ours, name))
    resolve(args)
    declare_resolution(args, NAME, **dict.fromkeys(ours, NAME))


def _admit_models(args: Any, resolve: Resolve) -> None:
    if _is_chosen(args) and model_config_of(args).hf_config.architectures[0].startswith(_ARCHITECTURES):
        return _resolve_as("triton", args, resolve)
    return resolve(args)


def _admit_trees(args: Any, resolve: Resolve) -> None:
    if _is_chosen(args) and (resolved_view(args).speculative_algorithm or "").upper() in _ALGORITHMS:
        return _resolve_as("flashinfer", args, resolve)
    return resolve(args)


def _keep_encoders_prompts_whole(args: Any, resolve: Resolve) -> None:
    """Each token of an encoder depends on the later ones, yet SGLang would cache and chunk BERT's prompts."""
    resolve(args)
    if _is_chosen(args) and "bert" in model_config_of(args).hf_config.model_type:
        declare_resolution(
            args, NAME, disable_radix_cache=True, chunked_prefill_size=args.chunked_prefill_size or -1
        )


def _backend(runner: Any) -> Any:
    from pagefill.engines._sglang.backend import PagefillBackend

    # Only now, since a hook imports its target.
    algorithm, config = runner.spec_algorithm, runner.model_config.hf_config
    if runner.is_draft_worker and algorithm.is_frozen_kv_mtp():
        _wrap(
            "speculative.frozen_kv_mtp_worker_v2.FrozenKVMTPDraftWorker._init_draft_attn_backend",
            _frozen_draft,
        )
    elif runner.is_draft_worker:
        _wrap("speculative.draft_utils.DraftBackendFactory._create_backend", _draft_backends)
        if algorithm.is_eagle() or algorithm.is_standalone():
            _wrap("speculative.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs", _capture_draft_extend)
    if runner.use_mla_backend:
        _choose_mla_forms(runner.model_config.hf_text_config)
    if images.most_tokens(config):
        _wrap(f"{_ADDER}._select_prefill_admission", images.first_chunk)
        _wrap(f"{_ADDER}._add_chunked_req", images.later_chunk)
        if config.model_type.startswith("gemma4"):
            _wrap("models.gemma4_mm.Gemma4ForConditionalGeneration.prepare_attn_masks", _gemma_4_masks)
    if _is_sparse(runner):
        from pagefill.engines._sglang.sparse import SparseBackend

        return SparseBackend(runner)
    return PagefillBackend(runner)


def _is_sparse(runner: Any) -> bool:
    from sglang.srt.configs.model_config import is_deepseek_dsa

    return bool(is_deepseek_dsa(runner.model_config.hf_config))


def _choose_mla_forms(config: Any) -> None:
    """As for SGLang's FA3: keys are projected for a fresh prompt or a long prefix, and otherwise latent."""
    from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
    from sglang.srt.models.deepseek_common import attention_backend_handler as forms
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as take_parts
    from sglang.srt.runtime_context import get_exec

    # SGLang applies this scale of Mistral's only to latent queries that it joins itself.
    scaled = bool(getattr(config, "llama_4_scaling", None))
    if not (scaled or torch.version.hip or NAME in take_parts):
        take_parts.append(NAME)

    invariant = get_exec().deterministic.enable_deterministic_inference

    def choose(attention: Any, forward_batch: Any) -> Any:
        if scaled or invariant or is_in_prefill_graph_scope():
            return forms.AttnForwardMethod.MLA
        if getattr(attention, "use_dsa", False):
            return forms.handle_attention_dsa(attention, forward_batch)
        return forms.handle_attention_fa3(attention, forward_batch)

    forms.AttentionBackendRegistry.register(NAME, choose)


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()  # which skips a target that it has done


def _draft_backends(
    create: Callable[..., Any], factory: Any, field: str, known: dict[str, Any], *others: Any, **keywords: Any
) -> Any:
    from pagefill.engines._sglang.backend import DraftBackend, PagefillBackend

    runner = factory.draft_model_runner

    def ours() -> tuple[str, Any]:
        if keywords.get("stamps_children"):
            return NAME, DraftBackend(runner, factory.topk, factory.speculative_num_steps)
        return NAME, PagefillBackend(runner)

    def sparse() -> tuple[str, Any]:
        from pagefill.engines._sglang.sparse import SparseBackend, SparseDraftBackend

        seed = {"seed_dsa_topk_from_draft_extend": factory.seed_dsa_topk_from_draft_extend}
        if keywords.get("stamps_children"):
            return NAME, SparseDraftBackend(runner, factory.topk, factory.speculative_num_steps, **seed)
        return NAME, SparseBackend(runner, **seed)

    return create(factory, field, known | {NAME: sparse if _is_sparse(runner) else ours}, *others, **keywords)


def _capture_draft_extend(capture: Callable[..., Any], worker: Any) -> None:
    """SGLang has a graph for the draft model's pass over accepted tokens, but only for backends it knows."""
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_exec
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEDraftExtendCudaGraphRunner

    from pagefill.engines._sglang.backend import PagefillBackend

    capture(worker)
    if (
        isinstance(worker.draft_extend_attn_backend, PagefillBackend)
        and worker.cuda_graph_runner_for_draft_extend is None
        and worker.device == "cuda"
        and get_exec().graph.cuda_graph_config.decode.backend != "disabled"
        and not envs.SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH.get()
    ):
        worker.cuda_graph_runner_for_draft_extend = EAGLEDraftExtendCudaGraphRunner(worker)


def _frozen_draft(create: Callable[..., Any], worker: Any) -> Any:
    """Each branch of such a draft's tree is an ordinary decode over the target's cache."""
    if worker._resolve_draft_backend_type() == NAME:
        return worker.draft_model_runner.attn_backend
    return create(worker)


def _gemma_4_masks(prepare: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """For us it would only log, untruly, that images attend causally."""
    from sglang.srt.runtime_context import attention_backends

    if attention_backends()[0] != NAME:
        prepare(*arguments, **keywords)
