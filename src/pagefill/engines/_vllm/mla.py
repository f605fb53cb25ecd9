"""Latent attention (MLA). vLLM splits a step, projects and stores; pagefill computes each attention.

Decodes and short prompts attend over the latent cache in place. For longer prompts vLLM projects the latent
vectors to whole keys, a chunk of the cached prefix at a time, and calls `Prefill`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import torch
import vllm
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from pagefill import Batch, attention, env, merge
from pagefill.engines._startup import announce, finish_builds, start_builds
from pagefill.engines._vllm.backend import Declarations
from pagefill.engines._vllm.latent import CACHE_NAMES, PACKED, PAGE_SIZE, Latent, Query, joined_keys
from pagefill.engines._vllm.refusals import unsupported
from pagefill.errors import refusal

MAX_LATENT_QUERIES = 256
"""With DeepSeek's sizes, projecting a key, copying it and reading it cost about what so many queries save."""


class Prefill(MLAPrefillBackend):
    """The layers of a cache group share one, and so its batches."""

    supported_dtypes: ClassVar = Declarations.supported_dtypes
    _keeps_fp32 = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        context = prefill_metadata.chunked_context
        self._new = Batch.from_varlen(prefill_metadata.query_start_loc)
        self._chunks = {
            chunk.index: Batch.from_varlen(chunk.query_start_loc, chunk.cu_seq_lens)
            for chunk in (context.chunks if context else ())
        }
        self._options: dict[str, Any] = {"scale": self.scale, "invariant": bool(envs.VLLM_BATCH_INVARIANT)}

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if output_scale is not None:
            raise refusal("output_scale", "a tensor", "None")
        if not return_softmax_lse:
            alone: torch.Tensor = attention(q, k, v, self._new, out=out, **self._options)
            return alone
        return self._part(q, k, v, self._new, out, causal=True)

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._part(q, k, v, self._chunks[chunk.index], out, causal=False)

    @contextlib.contextmanager
    def parts_in_fp32(self) -> Iterator[None]:
        """vLLM's own layers merge only parts that have the dtype of their output."""
        self._keeps_fp32 = True
        try:
            yield
        finally:
            self._keeps_fp32 = False

    def _part(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        out: torch.Tensor | None,
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if out is None and self._keeps_fp32:
            out = q.new_empty(*q.shape[:2], v.shape[2], dtype=torch.float32)
        out, lse = attention(q, k, v, batch, causal=causal, out=out, return_lse=True, **self._options)
        return out, lse.T.contiguous()


class LatentLayer:
    """What dense and sparse layers add to vLLM's own classes."""

    supports_pcp = False

    def __init__(self: Any, **given: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if given.get(name) is not None:
                raise unsupported(f"{name} in MLA")
        super().__init__(**given)
        config, indices = get_current_vllm_config(), getattr(self, "topk_indices_buffer", None)
        cache = config.cache_config
        self.kind = kind = Latent(
            heads=self.num_heads,
            rank=self.kv_lora_rank,
            rotary=self.qk_rope_head_dim,
            prefill_sizes=(self.qk_head_dim, self.v_head_dim),
            dtype=torch.get_default_dtype(),
            cache_name=self.kv_cache_dtype,
            e4m3=current_platform.fp8_dtype(),
            page_size=cache.block_size if cache.user_specified_block_size else PAGE_SIZE,
            topk=0 if indices is None else indices.shape[-1],
            invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )
        if kind.cache_name == PACKED and (kind.rank, kind.rotary, kind.dtype) != (512, 64, torch.bfloat16):
            raise unsupported(f"{PACKED} but for 512 + 64 channels of bfloat16", "pass --kv-cache-dtype fp8")
        self.supports_quant_query_input = kind.fp8_queries
        self._kv_view_cache = None  # vLLM clears this, by name, when it frees a cache
        # The layer asks for its prefill backend next. A choice of the user's stands.
        if config.attention_config.mla_prefill_backend is None:
            if not MLAPrefillBackendEnum.CUSTOM.is_overridden():
                register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.Prefill")
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM
        earlier = config.compilation_config.static_forward_context.values()
        if not any(getattr(getattr(layer, "impl", None), "kind", None) == kind for layer in earlier):
            start_builds(kind.calls(), config.device_config.device)

    def _concat_k_nope_k_pe(self: Any, k_nope: torch.Tensor, k_pe: torch.Tensor) -> torch.Tensor:
        """vLLM has a fast copy only for 128 heads, and only with FlashInfer."""
        if self._use_flashinfer_concat_mla_k or not k_pe.numel() or k_pe.dtype != k_nope.dtype:
            return cast(torch.Tensor, cast(Any, super())._concat_k_nope_k_pe(k_nope, k_pe))
        return joined_keys(k_nope, k_pe)

    def views(self: Any, cache: torch.Tensor, flatten: Any = None) -> tuple[Any, Any]:
        """vLLM may pass a new view of the same memory at every call."""
        where = cache.data_ptr(), cache.shape
        if self._kv_view_cache is None or self._kv_view_cache[0] != where:
            self._kv_view_cache = where, self.kind.views(flatten(cache) if flatten else cache)
        views: tuple[Any, Any] = self._kv_view_cache[1]
        return views


def finish_start(builder: Any, layer_names: list[str]) -> None:
    announce("vLLM", vllm.__version__, builder.device)
    layers = builder.vllm_config.compilation_config.static_forward_context
    known = {
        "page_size": builder.kv_cache_spec.block_size,
        "non_causal": getattr(builder, "non_causal_multi_token_decode", False),
    }
    kinds = {layers[name].impl.kind._replace(**known) for name in layer_names}
    finish_builds((call for kind in kinds for call in kind.calls()), builder.device)


class LatentImpl(LatentLayer, MLACommonImpl):
    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        (k, v), batch = self.views(kv_c_and_k_pe_cache), attn_metadata.decode.batch
        return self.kind.attend(q, k, v, batch, layer, scale=self.scale, causal=attn_metadata.causal), None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """vLLM's own copies a fresh prompt's result, and rounds each part of one over a cached prefix."""
        prefill, cached = attn_metadata.prefill, (kv_c_and_k_pe_cache, attn_metadata, k_scale)
        backend = prefill.prefill_backend
        if not isinstance(backend, Prefill) or prefill.q_data_type != q.dtype or output_scale is not None:
            super().forward_mha(q, kv_c_normed, k_pe, *cached, output, output_scale)
            return
        out = output.view(-1, self.num_heads, self.v_head_dim)
        if prefill.chunked_context is None:
            backend.run_prefill_new_tokens(q, *self._projected(kv_c_normed, k_pe), False, out)
            return
        with backend.parts_in_fp32():
            new, new_lse = backend.run_prefill_new_tokens(q, *self._projected(kv_c_normed, k_pe), True)
            prefix, prefix_lse = self._compute_prefill_context(q, *cached)
        merge([prefix, new], [prefix_lse.T, new_lse.T], out=out)

    def _projected(self, latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both = self.kv_b_proj(latent)[0].view(len(latent), self.num_heads, -1)
        k, v = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        return self._concat_k_nope_k_pe(k, rotary), v


@dataclasses.dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Any = None
    batch: Batch | None = None

    def renew(self) -> "Decodes":
        table = self.query_start_loc, self.block_table, self.seq_lens
        self.batch = Batch.from_block_table(*table, share_prefixes=env.shares_prefixes())
        return self


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MAX_LATENT_QUERIES
    supports_draft_decode_metadata_update = supports_non_causal_multi_token_decode = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        finish_start(self, layer_names)

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        **_: Any,
    ) -> Decodes:
        return Decodes(block_table_tensor, seq_lens_device, None, query_start_loc_device).renew()

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The lengths have changed in place, and a `Batch` keeps its plan."""
        metadata.decode.renew()


class LatentBackend(Declarations, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = list(CACHE_NAMES)

    @staticmethod
    def get_impl_cls() -> Any:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return LatentBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
