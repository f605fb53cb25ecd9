"""The gather path: a call restated over a contiguous copy of its keys. And the public `gather`'s copy."""

import contextlib
from collections.abc import Iterator

import torch

from pagefill import env
from pagefill.jit.streams import current_stream, is_capturing, made_current
from pagefill.planner.validation import check_table
from pagefill.runtime.batch_state import require_unchanged, state_of
from pagefill.runtime.gather_indices import check_kept, kept_indices, kernels_for, route_for
from pagefill.runtime.gather_room import Shapes, divided
from pagefill.spec.batch import Batch
from pagefill.spec.batch_state import Indices
from pagefill.spec.cache import FP8, VECTOR_BYTES, Cache, Strides
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.scales import spread
from pagefill.spec.table import Table


def is_widened(problem: Problem) -> bool:
    return problem.cache.dtype in FP8 and (problem.q_dtype.itemsize == 2 or problem.cache.packed is not None)


def gathered_dtype(problem: Problem) -> torch.dtype:
    return problem.q_dtype if is_widened(problem) else problem.cache.dtype


def scratch_rows(capacity: int) -> int:
    """At least one, and up to an eighth over, so that batches of like size share a kernel's set-up."""
    grain = 1 << max(capacity.bit_length() - 4, 0)
    return min(max(-(-capacity // grain) * grain, 1), 2**31 - 1)


def scratch_shapes(problem: Problem, capacity: int, requests: int, v_transposed: bool) -> Shapes:
    """Of the copies of K and, unless it is a view of K, of V."""
    cache, rows, dtype = problem.cache, scratch_rows(capacity), gathered_dtype(problem)
    k, v = (rows, cache.heads, cache.head_size), (rows, cache.heads, cache.value_size)
    if v_transposed:  # each request begins a new group of keys
        return [(dtype, k), (dtype, (-(-rows // VECTOR_BYTES) + requests, *v[1:], VECTOR_BYTES))]
    return [(dtype, k)] if problem.latent else [(dtype, k), (dtype, v)]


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

    It borrows memory for each. Kept on the batch, that would stay taken between layers, and for as long as a
    server keeps the batch of a captured graph; and two threads could overwrite each other's.
    """

    def __init__(self, problem: Problem, v_transposed: bool, indices: Indices) -> None:
        self._problem, self._indices, self._v_transposed = problem, indices, v_transposed
        self._shapes = scratch_shapes(problem, len(indices.slots), len(indices.starts) - 1, v_transposed)

    @contextlib.contextmanager
    def __call__(self, operands: Operands) -> Iterator[Operands]:
        """With K and V, and their scales, by gathered row."""
        problem, indices = self._problem, self._indices
        cache, kernels = problem.cache, kernels_for(problem.device)
        scales = {
            name: self._scale(name, operands) for name in ("k_scale", "v_scale") & operands.tensors.keys()
        }
        with divided(problem.device, self._shapes) as (k, *own_v):
            v = own_v[0] if own_v else k[..., : cache.value_size]
            by_row = (operands.v, v) if own_v and not self._v_transposed else (None, None)
            kernels.gather_rows(cache, operands.k, by_row[0], *indices, k, by_row[1])
            if self._v_transposed:
                kernels.transpose_v(problem, operands.v, *indices, v)
            yield operands._replace(k=k, v=v, tensors=operands.tensors | scales)

    def _scale(self, name: str, operands: Operands) -> torch.Tensor:
        scale, cache, rows = (
            operands.tensors[name],
            self._problem.cache,
            scratch_rows(len(self._indices.slots)),
        )
        if getattr(self._problem.features, name) == "head":
            return scale
        scale = spread(scale, (cache.pages, cache.page_size, cache.heads))
        strides = Strides(*scale.stride())  # the scales are a cache with a head size of 1
        pool = Cache("paged", scale.dtype, cache.pages, cache.page_size, cache.heads, 1, 1, strides, strides)
        return copy_rows(pool, scale[..., None], None, self._indices, scale.dtype, rows)[0].view(rows, 1, -1)


def gather_batch(
    k: torch.Tensor, v: torch.Tensor | None, cache: Cache, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """`gather` on real tensors."""
    table, device, pool = batch._table, k.device, (cache.pages, cache.page_size)
    kernels_for(device)  # refuses a device that has none
    with made_current(device):
        stream = current_stream(device)
        if env.checks_tables() and not is_capturing(stream) and not k.is_meta:
            check_table(table, None, cache, None)
            require_unchanged(batch, device, stream)
        state = state_of(batch, device, stream)
        if pool not in state.gathers:
            if k.is_cpu:
                check_table(table, None, cache, None)
            route = route_for(table, cache, device, mark_bad=True)
            state.gathers[pool] = route, kept_indices(state, cache, route).starts.int().contiguous()
        route, starts = state.gathers[pool]
        indices = kept_indices(state, cache, route)
        check_kept(table, state.indices_snapshots, cache, route, indices)
        return *copy_rows(cache, k, v, indices, dtype_of_copy(cache)), starts


def dtype_of_copy(cache: Cache) -> torch.dtype:
    return cache.dtype if cache.packed is None else torch.bfloat16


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
