"""What the backend declares to vLLM, which checks a model against it as it makes each layer."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from pagefill.engines._vllm.cache import CACHE_NAMES, SCALE_BYTES
from pagefill.engines._vllm.impl import PagefillImpl
from pagefill.engines._vllm.metadata import PagefillBuilder
from pagefill.engines._vllm.refusals import NO_SHUFFLE, OTHER_BACKEND, unsupported


class Declarations(AttentionBackend):
    """What the MLA backends declare too."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def validate_configuration(cls, *arguments: Any, **keywords: Any) -> list[str]:
        """vLLM's own reasons name the feature, but no way round."""
        reasons: list[str] = super().validate_configuration(*arguments, **keywords)
        if not cls.supports_kv_cache_dtype(keywords.get("kv_cache_dtype")):
            reasons.append(f"pagefill takes a --kv-cache-dtype of {', '.join(cls.supported_kv_cache_dtypes)}")
        return reasons and [*reasons, f"to serve this, {OTHER_BACKEND}"]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class PagefillBackend(Declarations):
    supported_kv_cache_dtypes: ClassVar = list(CACHE_NAMES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[PagefillImpl]:
        return PagefillImpl

    @staticmethod
    def get_builder_cls() -> type[PagefillBuilder]:
        return PagefillBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """The sizes of the pages that `CacheFormat` reads."""
        if spec.state_content_bytes is not None:
            return spec
        if spec.kv_quant_mode.is_per_token_head:
            row_bytes = spec.head_size + spec.head_size_v + SCALE_BYTES
            return dataclasses.replace(spec, state_content_bytes=row_bytes)
        if not envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT:
            return spec
        if spec.head_size_v != spec.head_size:
            raise unsupported("K and V of different head sizes in the shuffled layout", NO_SHUFFLE)
        row_bytes = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return dataclasses.replace(spec, num_head_slots=2, state_content_bytes=row_bytes)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        return (KVCacheLayout.LHBNC, KVCacheLayout.LBHNC) if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT else None

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v == head_size or not envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT

    @classmethod
    def _always(cls, *_: object) -> bool:
        return True

    supports_attn_type = supports_mm_prefix = supports_non_causal = _always
    supports_per_head_quant_scales = supports_sink = supports_sliding_window = _always
    # So that the option reaches `PagefillImpl`, whose refusal gives a way round, as vLLM's does not.
    supports_alibi_sqrt = _always
