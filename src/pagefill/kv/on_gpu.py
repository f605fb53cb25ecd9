"""The operations of `on_cpu`, and `transpose_v`, as Triton kernels on the current device and stream."""

from pagefill.kv.gather import gather_rows
from pagefill.kv.indices import gather_indices
from pagefill.kv.merge import merge
from pagefill.kv.transpose_v import transpose_v
from pagefill.kv.write import writer

__all__ = ["gather_indices", "gather_rows", "merge", "transpose_v", "writer"]
