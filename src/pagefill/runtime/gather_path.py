"""The gather path: a call restated over a contiguous copy of its keys."""

import torch

from pagefill.runtime.gather_indices import Indices, Route, kernels_for
from pagefill.spec.cache import FP8, VECTOR_BYTES, Cache, Strides
from pagefill.spec.problem import Problem
from pagefill.spec.scales import Scale, ScaleKind
from pagefill.spec.table import Table


def is_widened(problem: Problem) -> bool:
    return problem.cache.dtype in FP8 and problem.q_dtype.itemsize == 2


def gathered_dtype(problem: Problem) -> torch.dtype:
    return problem.q_dtype if is_widened(problem) else problem.cache.dtype


def scratch_rows(capacity: int) -> int:
    """At least one, and up to an eighth over, so that batches of like size share a kernel's set-up."""
    grain = 1 << max(capacity.bit_length() - 4, 0)
    return min(max(-(-capacity // grain) * grain, 1), 2**31 - 1)


def scratch_bytes(problem: Problem, capacity: int) -> int:
    cache = problem.cache
    return capacity * cache.heads * (cache.head_size + cache.value_size) * gathered_dtype(problem).itemsize


def gathered_problem(problem: Problem, q_alignment: int, rows: int, v_transposed: bool) -> Problem:
    dtype, heads = gathered_dtype(problem), problem.cache.heads
    size, value_size = problem.cache.head_size, problem.cache.value_size
    v_line = size if problem.latent else value_size
    k_strides, v_strides = (Strides(heads * line, 0, line) for line in (size, v_line))
    if v_transposed:  # a page of V is a group of keys
        v_strides = Strides(heads * value_size * VECTOR_BYTES, 0, value_size * VECTOR_BYTES)
    cache = Cache("slots", dtype, rows, 1, heads, size, value_size, k_strides, v_strides)
    bits = q_alignment | (size | v_line) * dtype.itemsize
    return problem._replace(
        cache=cache, alignment=bits & -bits, form="varlen", run=1, v_transposed=v_transposed
    )


def gathered_table(table: Table, indices: Indices) -> Table:
    return Table(
        "varlen", table.cu_seqlens_q, starts=indices.starts, rule=table.rule, rule_data=table.rule_data
    )


class Gatherer:
    """Copies the keys of a batch's like layers.

    Each copy has memory of its own. Kept on the batch, it would stay taken between layers, and for as long as
    a server keeps the batch of a captured graph; and two threads could overwrite each other's.
    """

    def __init__(self, problem: Problem, v_transposed: bool, route: Route, indices: Indices) -> None:
        self.route, self.indices = route, indices
        self._problem, self._v_by_row = problem, not (problem.latent or v_transposed)
        self._rows, self._dtype = scratch_rows(indices.slots.shape[0]), gathered_dtype(problem)
        kernels = kernels_for(problem.device)
        self._copy = kernels.row_copier(problem.cache, self._v_by_row, *indices, self._dtype)
        self._groups = kernels.groups_for(self._rows, indices.starts.shape[0] - 1) if v_transposed else 0
        self._transpose_v = kernels.v_transposer(problem, *indices, self._groups) if v_transposed else None

    def __call__(
        self, k: torch.Tensor, v: torch.Tensor, k_scale: Scale, v_scale: Scale
    ) -> tuple[torch.Tensor, torch.Tensor, Scale, Scale]:
        """One layer's K and V, and any scales that go by page or token, by gathered row."""
        problem, rows, own_v = self._problem, self._rows, v if self._v_by_row else None
        cache = problem.cache
        k_out, v_out = empty_rows(cache, k, own_v, rows, self._dtype)
        self._copy(k, own_v, k_out, v_out)
        if self._transpose_v is not None:
            v_out = v.new_empty(self._groups, cache.heads, cache.value_size, VECTOR_BYTES)
            self._transpose_v(v, v_out)
        if type(k_scale) is not float:
            k_scale = _gathered_scale(k_scale, problem.k_scale, cache, self.indices, rows)
        if type(v_scale) is not float:
            v_scale = _gathered_scale(v_scale, problem.v_scale, cache, self.indices, rows)
        return k_out, k_out[..., : cache.value_size] if v_out is None else v_out, k_scale, v_scale


def copy_rows(
    cache: Cache, k: torch.Tensor, v: torch.Tensor | None, indices: Indices, dtype: torch.dtype, rows: int = 0
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The results have a row for each of the slots, or `rows` if that is more."""
    k_out, v_out = empty_rows(cache, k, v, max(indices.slots.shape[0], rows), dtype)
    kernels_for(k.device).gather_rows(cache, k, v, *indices, k_out, v_out)
    return k_out, v_out


def empty_rows(
    cache: Cache, k: torch.Tensor, v: torch.Tensor | None, rows: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (
        k.new_empty(rows, cache.heads, cache.head_size, dtype=dtype),
        None if v is None else v.new_empty(rows, cache.heads, cache.value_size, dtype=dtype),
    )


def _gathered_scale(scale: Scale, kind: ScaleKind, cache: Cache, indices: Indices, rows: int) -> Scale:
    if not isinstance(scale, torch.Tensor):
        return scale
    if kind == "head":
        return scale.as_strided((rows, 1, cache.heads), (0, 0, scale.stride(2)))
    strides = Strides(*scale.stride())  # the scales are a cache with a head size of 1
    pool = Cache("paged", scale.dtype, cache.pages, cache.page_size, cache.heads, 1, 1, strides, strides)
    return copy_rows(pool, scale[..., None], None, indices, scale.dtype, rows)[0].view(rows, 1, cache.heads)
