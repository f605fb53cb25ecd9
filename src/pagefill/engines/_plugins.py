"""The entry points that vLLM and SGLang call in each of their processes. They only register."""

from pagefill import env


def register_with_vllm() -> None:
    """Take the name CUSTOM, unless another plugin has.

    A name of our own would fail in spawned workers, which unpickle the choice before they load plugins.
    """
    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "pagefill.engines._vllm.choice.Backend")
    if env.fp8_queries():
        # It changes the model's graph, and vLLM keys its cache of compiled graphs by these variables.
        envs.environment_variables["PAGEFILL_FP8_QUERIES"] = env.fp8_queries


def register_with_sglang() -> None:
    from pagefill.engines._sglang import hooks

    hooks.register()
