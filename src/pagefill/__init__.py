"""Prefill attention read straight from an LLM server's paged KV cache.

Only `__all__` and `__version__` are public.
"""

from pagefill.api.attention import attention
from pagefill.api.batch import Batch
from pagefill.api.explain import explain
from pagefill.api.gather import gather
from pagefill.api.merge import merge
from pagefill.api.write import write_kv
from pagefill.errors import PagefillError
from pagefill.spec.cache import vectorized_view
from pagefill.spec.packed import packed_view

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "PagefillError",
    "attention",
    "explain",
    "gather",
    "merge",
    "packed_view",
    "vectorized_view",
    "write_kv",
]
