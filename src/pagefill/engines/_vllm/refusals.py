"""What an operator reads when vLLM starts with something that this backend cannot do."""

from pagefill.errors import PagefillError

OTHER_BACKEND = "leave out --attention-backend CUSTOM, so that vLLM picks a backend of its own"
NO_DCP = "leave out --decode-context-parallel-size"
NO_SHUFFLE = "unset VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"


def unsupported(feature: str, way_round: str = OTHER_BACKEND) -> PagefillError:
    return PagefillError(f"pagefill's vLLM backend does not support {feature}; {way_round}")
