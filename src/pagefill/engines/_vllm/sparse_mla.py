"""MLA in which vLLM's indexer chooses each token's keys. vLLM turns them into slots, for `key_indices`."""

import dataclasses
from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from pagefill import Batch
from pagefill.engines._vllm.latent import PAGE_SIZE, Query
from pagefill.engines._vllm.mla import MAX_LATENT_QUERIES, LatentBackend, LatentLayer, finish_start


@dataclasses.dataclass
class SparseMetadata(SparseMLACommonMetadata):
    batches: dict[int, Batch] = dataclasses.field(default_factory=dict)
    """By the count of tokens: all the step's, or its decodes' alone if its prompts attend densely."""

    def batch(self, tokens: int) -> Batch:
        if tokens not in self.batches:
            requests = self.num_decodes if tokens == self.num_decode_tokens else self.num_reqs
            self.batches[tokens] = Batch.from_varlen(self.query_start_loc[: requests + 1])
        return self.batches[tokens]


class SparseImpl(LatentLayer, SparseMLACommonImpl):
    group_conversion_decode_only = True

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self.masked_mha_available = False  # which would run FlashAttention

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: SparseMetadata, layer: Any
    ) -> Any:
        self._metadata = attn_metadata  # vLLM does not pass it on
        return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)

    def _forward_mqa_kernel(
        self, q: Query, kv_cache: torch.Tensor, slots: torch.Tensor, *_: Any, layer: Any, **__: Any
    ) -> tuple[torch.Tensor, None]:
        (k, v), batch = self.views(kv_cache, _as_rows), self._metadata.batch(len(slots))
        return self.kind.attend(q, k, v, batch, layer, scale=self.scale, key_indices=slots), None


def _as_rows(cache: torch.Tensor) -> Any:
    """vLLM's slots count the rows of other layers that lie between this one's pages."""
    return flat_kv_row_view(cache, cache.shape[1])[0]


class SparseBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MAX_LATENT_QUERIES, supports_spec_as_decode=True)
        finish_start(self, layer_names)

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)
        metadata.batches = {}


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_SIZE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False
