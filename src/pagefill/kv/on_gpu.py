"""The operations of `on_cpu`, `transpose_v` and `appender`, as Triton kernels on the current stream."""

from pagefill.kv.append import appender
from pagefill.kv.gather import gather_rows
from pagefill.kv.indices import gather_indices
from pagefill.kv.merge import merge
from pagefill.kv.positions import locate_tokens
from pagefill.kv.transpose_v import transpose_v
from pagefill.kv.write import writer

__all__ = ["appender", "gather_indices", "gather_rows", "locate_tokens", "merge", "transpose_v", "writer"]
