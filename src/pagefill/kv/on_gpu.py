"""The operations of `on_cpu`, and those of `arrange`, as Triton kernels on the current device and stream."""

from pagefill.kv.gather import gather_rows, row_copier
from pagefill.kv.indices import gather_indices
from pagefill.kv.merge import merge
from pagefill.kv.transpose_v import groups_for, v_transposer
from pagefill.kv.write import write

__all__ = ["gather_indices", "gather_rows", "groups_for", "merge", "row_copier", "v_transposer", "write"]
