"""vLLM's attention backend: one `Batch` a step and cache group, over the cache as it lies."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import pagefill
from pagefill.compat._shared import refuse_given
from pagefill.errors import refusal, require_flag

_FP8_NAMES = ("fp8", "fp8_e4m3", "fp8_e5m2")


@dataclasses.dataclass
class PagefillMetadata:
    batch: pagefill.Batch
    num_actual_tokens: int
    causal: bool


class PagefillBuilder(AttentionMetadataBuilder):
    # vLLM's tables lie in buffers that stay put, and the first layer in a graph records the planning.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:  # the base's is abstract
        super().__init__(*arguments, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagefillMetadata:
        common = common_attn_metadata
        refuse_given(
            mm_req_doc_ranges=common.mm_req_doc_ranges or None, rswa_prefix_lens=common.rswa_prefix_lens
        )
        bounds = common.seq_lens_cpu_upper_bound
        batch = pagefill.Batch.from_block_table(
            common.query_start_loc,
            common.block_table_tensor[: len(common.seq_lens)],
            common.seq_lens,
            max_kv_tokens=None if bounds is None else int(bounds.sum()),
        )
        return PagefillMetadata(batch, common.num_actual_tokens, require_flag("causal", common.causal))

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> PagefillMetadata:
        """With no bound on the lengths, since the graph will replay longer ones."""
        return self.build(0, common_attn_metadata.replace(seq_lens_cpu_upper_bound=None))


class PagefillImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        chunk_lookback: int = -1,
        **others: Any,
    ) -> None:
        refuse_given(chunk_lookback=chunk_lookback >= 0, **others)
        if attn_type != AttentionType.DECODER:
            raise refusal("attn_type", attn_type, "decoder")
        if not PagefillBackend.supports_kv_cache_dtype(kv_cache_dtype):
            raise refusal(
                "kv_cache_dtype", kv_cache_dtype, ", ".join(PagefillBackend.supported_kv_cache_dtypes)
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.kv_cache_dtype, self.logits_soft_cap, self.sinks = kv_cache_dtype, logits_soft_cap, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # vLLM's window counts the token itself. Without causality it reaches as far ahead as behind.
        self._window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._shuffled = bool(envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT)
        self._fp8 = None
        if kv_cache_dtype in _FP8_NAMES:
            self._fp8 = torch.float8_e5m2 if kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel():  # there is none yet while vLLM measures memory
            pagefill.write_kv(key, value, *self._halves(kv_cache), slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagefillMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse_given(output_scale=output_scale, output_block_scale=output_block_scale)
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        # A gather's room would be fixed in a graph, whichever way its metadata was built.
        capturing = query.is_cuda and torch.cuda.is_current_stream_capturing()
        pagefill.attention(
            query[:tokens],
            *self._halves(kv_cache),
            attn_metadata.batch,
            causal=attn_metadata.causal,
            scale=self.scale,
            window=self._window,
            softcap=self.logits_soft_cap,
            sink_logits=self.sinks,
            alibi_slopes=self.alibi_slopes,
            q_scale=layer._q_scale if query.dtype == self._fp8 else None,
            out=output[:tokens],
            invariant=self._invariant,
            path="direct" if capturing else "auto",
            **self._scales(layer),
        )
        return output

    def _halves(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V, from `[P, H, S, D + Dv]` or the shuffled `[P, 2, S, H * D]`."""
        if self._fp8 is not None:
            kv_cache = kv_cache.view(self._fp8)
        if self._shuffled:
            return pagefill.vectorized_view(*kv_cache.unflatten(-1, (self.num_kv_heads, -1)).unbind(1))
        k, v = kv_cache.transpose(1, 2).tensor_split((self.head_size,), -1)
        return k, v

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {} if self._fp8 is None else {"k_scale": layer._k_scale, "v_scale": layer._v_scale}


class PagefillBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8_NAMES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagefillImpl]:
        return PagefillImpl

    @staticmethod
    def get_builder_cls() -> type[PagefillBuilder]:
        return PagefillBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """A shuffled page keeps all of its K and then all of its V."""
        if not envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT or spec.state_content_bytes is not None:
            return spec
        if spec.head_size_v != spec.head_size:
            raise refusal("head_size_v", spec.head_size_v, f"K's {spec.head_size}, in the shuffled layout")
        row_bytes = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return dataclasses.replace(spec, num_head_slots=2, state_content_bytes=row_bytes)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        return (KVCacheLayout.LHBNC, KVCacheLayout.LBHNC) if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT else None

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v == head_size or not envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
