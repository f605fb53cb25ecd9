"""Runs the kernels for one problem: their plan, their scratch and their arguments."""

import math

import torch

from pagefill.backends.base import option_words
from pagefill.backends.triton import compiler
from pagefill.backends.triton.build import describe_build
from pagefill.backends.triton.chips import Chip
from pagefill.backends.triton.device.args import Args, Entries, MergeBuild, Numbers, Pool, Rows
from pagefill.backends.triton.tiling import choose_tiling
from pagefill.errors import refusal
from pagefill.planner.plan_format import partial_slots
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.cache import dtype_name
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.scales import Scale
from pagefill.spec.table import ENTRIES_NAME, Table

_LOG2E = math.log2(math.e)
_MERGERS = 16  # programs of one warp, for each multiprocessor
_NO_ENTRIES = Entries(0, 0, 0)
_NO_NUMBERS = Numbers(0, 0, 0, 0)


class TritonKernel:
    def __init__(self, problem: Problem, source: Problem, chip: Chip, multiprocessors: int) -> None:
        cache, masking = problem.cache, problem.masking
        self._problem, self._chip = problem, chip
        self._tiling = tiling = choose_tiling(problem, chip)
        self._build = build = describe_build(problem, chip, tiling)
        self._merge_build = MergeBuild.of(build)
        self._binaries: compiler.Binaries | None = None
        workers = max(multiprocessors * tiling.residents // build.slices, 1)
        self.planner = Scheduler(
            cache.heads,
            problem.group,
            tiling.tile_rows,
            tiling.tile_keys,
            workers,
            source.cache.pages,
            source.cache.page_size,
            masking,
            not problem.invariant,
        )
        self._partial_rows = 0 if problem.invariant else partial_slots(workers) * tiling.tile_rows
        self.scratch_key = ("triton", self._partial_rows, cache.value_size)
        self._merge_grid = (multiprocessors * _MERGERS, 1, 1)

        unit = problem.alignment // cache.dtype.itemsize
        self._k_steps = tuple(stride // unit for stride in cache.k_strides)
        self._v_steps = tuple(stride // unit for stride in cache.v_strides)
        self._q_unit = max(problem.alignment // problem.q_dtype.itemsize, 1)
        self._out_unit = problem.out_alignment // problem.out_dtype.itemsize
        self._counts = (cache.heads, cache.pages, masking.left, masking.right, masking.sink_tokens)

    @property
    def build(self) -> str:
        problem, build = self._problem, self._build
        types = "/".join(map(dtype_name, (problem.q_dtype, problem.cache.dtype, problem.out_dtype)))
        words = [
            f"triton {self._chip.name} page_size={build.page_size}",
            f"layout={'vectorized' if build.vectorized else 'linear'} table={build.form} q/kv/out={types}",
            f"head={build.head_size}/{build.value_size} group={build.group}",
            *option_words(build, problem.positive),
            f"tile={build.tile_rows}x{build.tile_keys}",
            f"look_up={build.grain}_keys loads={build.alignment}_bytes",
        ]
        return " ".join(words)

    def compile(self) -> compiler.Binaries:
        """Fill Triton's cache ahead of `run`."""
        return compiler.compile_build(self._build, self._tiling, self._chip)

    def scratch(self) -> torch.Tensor | None:
        """lse, then O, of each part of a split row tile."""
        if self._partial_rows == 0:
            return None
        words = self._partial_rows * (1 + self._problem.cache.value_size)
        return torch.empty(words, dtype=torch.float32, device=self._problem.device)

    def run(self, operands: Operands, table: Table, plan: torch.Tensor, scratch: torch.Tensor | None) -> None:
        q, k, v, out, lse, factor, softcap, sink_logits, slopes, q_scale, k_scale, v_scale = operands
        build, binaries = self._build, self._binaries
        if binaries is None:
            binaries = self._binaries = compiler.load(build, self._tiling, self._chip, q.get_device())

        scratch_at = 0 if scratch is None else scratch.data_ptr()
        factor *= (q_scale if type(q_scale) is float else 1.0) * (k_scale if type(k_scale) is float else 1.0)
        args = Args(
            _rows(q, self._q_unit),
            _rows(out, self._out_unit),
            Pool(k.data_ptr(), *self._k_steps),
            Pool(v.data_ptr(), *self._v_steps),
            _entries(table),
            plan.data_ptr(),
            scratch_at,
            scratch_at + 4 * self._partial_rows,
            0 if lse is None else lse.data_ptr(),
            0 if sink_logits is None else sink_logits.data_ptr(),
            _numbers(slopes),
            _numbers(q_scale),
            _numbers(k_scale),
            _numbers(v_scale),
            *self._counts,
            factor / softcap if softcap else factor * _LOG2E,
            softcap * _LOG2E,
            v_scale if type(v_scale) is float else 1.0,
        )
        # A program for every item that there can be. The GPU starts them in order, as the planner assumes.
        layout = self.planner.layout(table, q.shape[0])
        programs = (layout.tiles + layout.parts) * self.planner.heads * build.slices
        binaries.attend[programs, 1, 1](args, build)
        if layout.parts > 1:
            binaries.merge[self._merge_grid](args, self._merge_build)


def _rows(tensor: torch.Tensor, unit: int) -> Rows:
    token, head, _ = tensor.stride()
    return Rows(tensor.data_ptr(), token // unit, head // unit)


def _entries(table: Table) -> Entries:
    entries = table.entries
    if entries is None:
        return _NO_ENTRIES
    step = entries.stride(-1) * entries.itemsize
    if step >= 2**32:
        raise refusal(
            ENTRIES_NAME[table.form], f"strided {list(entries.stride())}", "entries under 4 GiB apart"
        )
    return Entries(entries.data_ptr(), entries.itemsize, step)


def _numbers(view: Scale | None) -> Numbers:
    if view is None or isinstance(view, float):
        return _NO_NUMBERS
    return Numbers(view.data_ptr(), *(0, *view.stride())[-3:])
