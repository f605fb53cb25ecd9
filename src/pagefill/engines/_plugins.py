"""The entry points that vLLM and SGLang call in each of their processes. They only register names."""

from typing import Any

from pagefill import env


def register_with_vllm() -> None:
    """Take the name CUSTOM, unless another plugin has.

    A name of our own would fail in spawned workers, which unpickle the choice before they load plugins.
    """
    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "pagefill.engines._vllm.backend.PagefillBackend")
    if env.fp8_queries():
        # It changes the model's graph, and vLLM keys its cache of compiled graphs by these variables.
        envs.environment_variables["PAGEFILL_FP8_QUERIES"] = env.fp8_queries


def register_with_sglang() -> None:
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices(["pagefill"])
    choices.add_deterministic_attention_backend_choices(["pagefill"])
    choices.add_radix_supported_deterministic_attention_backend_choices(["pagefill"])
    register_attention_backend("pagefill")(_sglang_backend)


def _sglang_backend(runner: Any) -> Any:
    from pagefill.engines._sglang import PagefillBackend

    return PagefillBackend(runner)
