"""Turns vLLM's description of a step into a `Batch`, which the layers of a cache group share."""

import dataclasses
from typing import Any

import numpy as np
import torch
import vllm
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens

from pagefill import Batch, env
from pagefill.engines._startup import announce, finish_builds, start_builds
from pagefill.engines._vllm import ahead


@dataclasses.dataclass
class PagefillMetadata:
    """vLLM's wrappers add attributes to this, and copy it by its fields."""

    common: CommonAttentionMetadata
    batch: Batch
    causal: bool
    ranged_tokens: int | None = None
    """The rows of `key_ranges`, if either batch has them. q must be cut to as many."""
    mm_prefix_range: Batch | None = None
    """The batch in which each image sees itself whole. Gemma 4 clears this, by name, for its full layers."""


class PagefillBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        announce("vLLM", vllm.__version__, device)
        compilation = vllm_config.compilation_config
        layers = [compilation.static_forward_context[name] for name in layer_names]
        self._encoder = layers[0].impl.is_encoder
        page_size = 0 if self._encoder else kv_cache_spec.block_size
        self._unbuilt = {m.impl.kind._replace(value_size=m.head_size_v, page_size=page_size) for m in layers}
        start_builds(ahead.calls(self._unbuilt), device)
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded and not self._encoder)
        self._interleave = vllm_config.parallel_config.cp_kv_cache_interleave_size
        self._longest_in_graph = max_decode_query_len(vllm_config)
        if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            self._longest_in_graph = max(self._longest_in_graph, compilation.max_cudagraph_capture_size)
        self._ranges: torch.Tensor | None = None
        # A wrapper's `build`, as for chunked attention, makes tables of its own, which would go stale.
        self.supports_draft_decode_metadata_update = type(self).build is PagefillBuilder.build

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM's tables lie in buffers that stay put, and the first layer in a graph records the planning.

        Images come only with prompts, and a graph that was captured without them would not see them.
        """
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_spans else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagefillMetadata:
        common = common_attn_metadata
        if self._unbuilt:
            self._finish_builds(common.causal)
        if self._encoder:
            return PagefillMetadata(common, Batch.from_varlen(common.query_start_loc), False)
        causal, several = common.causal, common.max_query_len > 1
        if isinstance(causal, torch.Tensor) or (causal and several and self._ranks > 1):
            batch = self._batch(common, key_ranges=self._key_ranges(common, self._held_ranges()))
            metadata = PagefillMetadata(common, batch, False, common.num_actual_tokens)
        else:
            # A graph replays longer requests than it was captured with, so a step that fits one gives no
            # bound, and is never gathered. Not every capture goes through `build_for_cudagraph_capture`.
            bounds = common.seq_lens_cpu_upper_bound
            bounded = common.max_query_len > self._longest_in_graph and bounds is not None
            batch = self._batch(common, max_kv_tokens=int(bounds.numpy().sum()) if bounded else None)
            metadata = PagefillMetadata(common, batch, causal)
        if common.mm_req_doc_ranges and several and causal is True:
            self._add_spans(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: PagefillMetadata) -> None:
        """The lengths have changed in place, and a `Batch` keeps its plan. The host's bound is stale too."""
        common = metadata.common.replace(seq_lens_cpu_upper_bound=None, mm_req_doc_ranges=None)
        metadata.batch = self.build(0, common).batch

    def _finish_builds(self, causal: bool | torch.Tensor) -> None:
        """At the first of vLLM's warm-up steps, which shows whether a wrapper turns causality off."""
        seen = {False} if causal is False else set()
        finish_builds(
            ahead.calls(kind._replace(causal=kind.causal | seen) for kind in self._unbuilt), self.device
        )
        self._unbuilt.clear()

    def _batch(self, common: CommonAttentionMetadata, **keywords: Any) -> Batch:
        table, lens = common.block_table_tensor, common.seq_lens
        if self._ranks > 1:
            lens = common.dcp_local_seq_lens
        if table.shape[0] != lens.shape[0]:
            table = table[: lens.shape[0]]
        return Batch.from_block_table(
            common.query_start_loc, table, lens, share_prefixes=env.shares_prefixes(), **keywords
        )

    def _add_spans(self, metadata: PagefillMetadata) -> None:
        common = metadata.common
        spans = np.full((common.num_actual_tokens, 2), -1, np.int32)  # each token's first and last key
        if fill_mm_prefix_query_ranges(
            spans, common.mm_req_doc_ranges, common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        ):
            stops = async_tensor_h2d(spans[:, 1] + 1, self.device)
            ranges = self._key_ranges(common, stops.new_zeros(len(stops), 2), stops)
            metadata.ranged_tokens = len(ranges)
            metadata.mm_prefix_range = self._batch(common, key_ranges=ranges)

    def _held_ranges(self) -> torch.Tensor:
        """A buffer whose address graphs can hold."""
        if self._ranges is None:
            tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
            tokens = max(tokens, self.vllm_config.compilation_config.max_cudagraph_capture_size or 0)
            self._ranges = torch.zeros(tokens, 2, dtype=torch.int32, device=self.device)
        return self._ranges

    def _key_ranges(
        self, common: CommonAttentionMetadata, buffer: torch.Tensor, span_stops: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Fill in where each token's keys stop, among this rank's. Only the device knows the lengths."""
        ends, lens = common.query_start_loc[1:], common.seq_lens
        tokens = torch.arange(common.num_actual_tokens, dtype=ends.dtype, device=self.device)
        request = torch.bucketize(tokens, ends[:-1], right=True)  # padding joins the last
        stops = (lens - ends + 1)[request] + tokens
        if isinstance(common.causal, torch.Tensor):
            stops = torch.where(common.causal[request] != 0, stops, lens[request])
        if span_stops is not None:
            stops = torch.maximum(stops, span_stops)
        if self._ranks > 1:
            stops = get_dcp_local_seq_lens(stops, self._ranks, self._rank, self._interleave)
        ranges = buffer[: len(tokens)]
        ranges[:, 1] = stops
        return ranges
