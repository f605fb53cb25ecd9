"""The names of `flashinfer.prefill`."""

import functools

from pagefill.compat._shared import missing_name
from pagefill.compat.flashinfer._paged import BatchPrefillWithPagedKVCacheWrapper
from pagefill.compat.flashinfer._ragged import BatchPrefillWithRaggedKVCacheWrapper
from pagefill.compat.flashinfer._single import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
__getattr__ = functools.partial(missing_name, __name__)
