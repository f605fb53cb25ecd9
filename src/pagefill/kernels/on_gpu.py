"""The operations of `on_cpu`, as Triton kernels. They run on the current device and stream."""

from pagefill.kernels.gather import gather_rows, row_copier
from pagefill.kernels.indices import gather_indices
from pagefill.kernels.merge import merge
from pagefill.kernels.write import write

__all__ = ["gather_indices", "gather_rows", "merge", "row_copier", "write"]
