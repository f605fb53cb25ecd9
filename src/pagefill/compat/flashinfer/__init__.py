"""FlashInfer's prefill wrappers and their companions, on any of pagefill's backends."""

from pagefill.compat.flashinfer._functions import (
    append_paged_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
    merge_state,
)
from pagefill.compat.flashinfer._paged import BatchPrefillWithPagedKVCacheWrapper
from pagefill.compat.flashinfer._ragged import BatchPrefillWithRaggedKVCacheWrapper

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "append_paged_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
    "merge_state",
]
