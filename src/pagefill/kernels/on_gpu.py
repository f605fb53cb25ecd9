"""The operations of `on_cpu`, and those of `arrange`, as Triton kernels on the current device and stream."""

from pagefill.kernels.arrange import groups_for, value_arranger
from pagefill.kernels.gather import gather_rows, row_copier
from pagefill.kernels.indices import gather_indices
from pagefill.kernels.merge import merge
from pagefill.kernels.write import write

__all__ = ["gather_indices", "gather_rows", "groups_for", "merge", "row_copier", "value_arranger", "write"]
