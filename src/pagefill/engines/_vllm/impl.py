"""One attention layer. A step with a prompt runs this eagerly, so all that can be is worked out once."""

from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from pagefill import attention, env, write_kv
from pagefill.engines._startup import require_one_rounding, start_builds
from pagefill.engines._vllm import ahead
from pagefill.engines._vllm.cache import CACHE_NAMES, E4M3_NAMES, CacheFormat
from pagefill.engines._vllm.context_parallel import attend_across_ranks
from pagefill.engines._vllm.metadata import PagefillMetadata
from pagefill.engines._vllm.refusals import NO_DCP, NO_SHUFFLE, unsupported


class Views(NamedTuple):
    """A layer's cache as pagefill takes it, and the keywords of each call."""

    kv_cache: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    writing: dict[str, Any]
    attending: dict[str, Any]


class PagefillImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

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
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self.logits_soft_cap, self.sinks = kv_cache_dtype, logits_soft_cap, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.supports_quant_query_input = (
            env.fp8_queries() and kv_cache_dtype in E4M3_NAMES and not self.is_encoder
        )
        shuffled, e4m3 = bool(envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT), current_platform.fp8_dtype()
        self._format = CacheFormat.named(kv_cache_dtype, self.num_kv_heads, head_size, e4m3, shuffled)
        self._sharded = self.dcp_world_size > 1 and not self.is_encoder
        self._kv_view_cache: Views | None = None  # vLLM clears this, by name, when it frees a cache
        self._q_scale: torch.Tensor | None = None
        self._q_scale_by_kv_head: torch.Tensor | None = None

        if isinstance(sinks, torch.nn.Parameter):
            # Otherwise each call would widen them, and a copy would miss an update of the weights.
            sinks.data = sinks.data.float()
        options = {
            "scale": self.scale,
            # vLLM's window counts the token itself. Without causality it reaches as far ahead as behind.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "softcap": logits_soft_cap or None,
            "sink_logits": sinks,
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "invariant": bool(envs.VLLM_BATCH_INVARIANT) or None,
            "mixed_precision": env.mixed_precision() or None,
        }
        require_one_rounding(options["invariant"], "VLLM_BATCH_INVARIANT")
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._require_supported(attn_type, others | {"chunk_lookback": chunk_lookback >= 0})
        self._start_builds(get_current_vllm_config(), attn_type == AttentionType.ENCODER_DECODER)

    def _require_supported(self, attn_type: str, others: dict[str, Any]) -> None:
        for name, value in others.items():
            if value is not None and value is not False:
                raise unsupported(name)
        if self.kv_cache_dtype not in CACHE_NAMES:  # a model that picks its own backend skips vLLM's check
            raise unsupported(f"a cache of {self.kv_cache_dtype}", f"choose among {', '.join(CACHE_NAMES)}")
        if self._format.by_token and self._format.shuffled:
            raise unsupported("scales by token in the shuffled layout", NO_SHUFFLE)
        # A rank's keys do not lie at their positions, and vLLM does not share out an encoder's.
        for feature, used in (
            ("a sliding window", "window" in self._options),
            ("ALiBi", "alibi_slopes" in self._options),
            ("cross-attention", attn_type == AttentionType.ENCODER_DECODER),
        ):
            if used and self._sharded:
                raise unsupported(f"{feature} under decode context parallelism", NO_DCP)

    def _start_builds(self, config: Any, is_cross: bool) -> None:
        """They run while vLLM loads weights and compiles. Only the builder will know the last two sizes."""
        model, options = config.model_config, self._options
        self.kind = ahead.Layer(
            q_heads=self.num_heads,
            dtype=torch.get_default_dtype(),
            cache=self._format,
            causal=frozenset({not is_cross, not (is_cross or config.attention_config.use_non_causal)}),
            ranged=model.is_mm_prefix_lm or model.is_diffusion or self._sharded,
            window="window" in options,
            softcap="softcap" in options,
            alibi="alibi_slopes" in options,
            sink_logits="sink_logits" in options,
            invariant="invariant" in options,
            mixed_precision="mixed_precision" in options,
            fp8_queries=self.supports_quant_query_input,
            ranks=self.dcp_world_size if self._sharded else 1,
            value_size=self.head_size,
            page_size=0 if self.is_encoder else config.cache_config.block_size,
        )
        earlier = (
            getattr(m, "impl", None) for m in config.compilation_config.static_forward_context.values()
        )
        kinds = [impl.kind for impl in earlier if isinstance(impl, PagefillImpl)]
        if self.kind not in kinds:
            start_builds(
                ahead.calls(ahead.with_equal_pages([*kinds, self.kind])), config.device_config.device
            )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """When weights are loaded anew, graphs still hold the address of this copy."""
        if self._q_scale is not None and self._q_scale_by_kv_head is not None:
            self._q_scale.view(self.num_kv_heads, -1).copy_(self._q_scale_by_kv_head[:, None])

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        views = self._kv_view_cache
        if views is None or views.kv_cache is not kv_cache:
            if not kv_cache.numel():  # an encoder has none, nor has any layer while vLLM measures memory
                return
            views = self._bind(layer, kv_cache)
        write_kv(key, value, views.k, views.v, slot_mapping, **views.writing)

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
        """Rows past the last request's are padding, which `attention` fills with zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("a quantised output", "turn off the fusion of attention and quantisation")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        batch, out = attn_metadata.batch, output
        if self.is_encoder:
            attention(query, key, value, batch, causal=False, out=out, **self._options)
            return output
        views = self._kv_view_cache
        if views is None or views.kv_cache is not kv_cache:
            views = self._bind(layer, kv_cache)
        _, k, v, _, options = views
        if query.dtype is self._format.fp8:
            options = options | {"q_scale": self._q_scale}
        if (tokens := attn_metadata.ranged_tokens) is not None:
            query, out = query[:tokens], output[:tokens]
            if attn_metadata.mm_prefix_range is not None:
                batch = attn_metadata.mm_prefix_range
                if "window" in options:  # an image is seen to its end, however far ahead
                    options = options | {"window": (options["window"][0], -1)}
        if self._sharded:
            attend_across_ranks(query, k, v, batch, out, causal=attn_metadata.causal, **options)
        else:
            attention(query, k, v, batch, causal=attn_metadata.causal, out=out, **options)
        return output

    def _bind(self, layer: Any, kv_cache: torch.Tensor) -> Views:
        """Scales stay tensors, so that graphs see those of weights that are loaded later."""
        k, v, scales = self._format.views(kv_cache)
        if self._format.fp8 is not None:
            scales = scales or {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
            if layer._q_scale.numel() == 1:
                self._q_scale = layer._q_scale
            elif self._q_scale_by_kv_head is not layer._q_scale:
                self._q_scale_by_kv_head = layer._q_scale
                with torch.inference_mode(False):  # it is refreshed outside that mode
                    self._q_scale = layer._q_scale.repeat_interleave(self.num_heads // self.num_kv_heads)
        writing = scales | {"compute_scales": True} if self._format.by_token else scales
        self._kv_view_cache = Views(kv_cache, k, v, writing, self._options | scales)
        return self._kv_view_cache
