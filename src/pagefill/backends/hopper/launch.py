"""Runs the kernel for one problem: its plan, its scratch and its arguments."""

import functools
import math
import struct

import torch

from pagefill.backends.hopper.boxes import choose_boxes
from pagefill.backends.hopper.build import Build, describe_build
from pagefill.backends.hopper.tiling import SHARED_BYTES, choose_tiling
from pagefill.jit import driver, store
from pagefill.kernels.plan_format import partial_slots
from pagefill.kernels.schedule import Scheduler
from pagefill.problem import Operands, Problem
from pagefill.scales import Scale
from pagefill.table import Table

_COUNTER_WORDS = 32
_LOG2E = math.log2(math.e)

# args.cuh's Args, padded to its alignment.
ARGUMENTS = struct.Struct("128s 128s 3q 3q 5q 5q 3q 6q 4q 4q 4q 4q 5i 3f 24x")
_NO_MAP = bytes(128)
_NO_NUMBERS = (0, 0, 0, 0)


class HopperKernel:
    def __init__(self, problem: Problem, source: Problem) -> None:
        # A row's bits depend on the width of the key tiles, which must then not depend on the path.
        tiling = choose_tiling(problem, choose_tiling(source).tile_keys if problem.invariant else None)
        cache, size = problem.cache, problem.cache.dtype.itemsize
        self._problem = problem
        self._boxes = boxes = choose_boxes(problem, tiling)
        self._build = describe_build(problem, tiling, boxes)
        self._function: driver.Function | None = None
        self._threads = tiling.threads
        self._workers = driver.multiprocessors(problem.device)
        self.planner = Scheduler(
            cache.heads,
            problem.group,
            tiling.tile_rows,
            tiling.tile_keys,
            self._workers,
            source.cache.pages,
            source.cache.page_size,
            problem.masking,
            not problem.invariant,
        )
        self._partial_rows = 0 if problem.invariant else partial_slots(self._workers) * tiling.tile_rows
        self.scratch_key = ("hopper", self._partial_rows, cache.value_size)

        k_shift, v_shift = (m.strides[-1].bit_length() - 1 for m in (boxes.k, boxes.v)) if boxes else (0, 0)
        self._k_strides = (*(stride * size for stride in cache.k_strides), k_shift)
        self._v_strides = (*(stride * size for stride in cache.v_strides), v_shift)
        masking = problem.masking
        self._counts = (cache.heads, cache.pages, masking.left, masking.right, masking.sink_tokens)

    @property
    def build(self) -> str:
        return str(self._build)

    def scratch(self) -> torch.Tensor:
        """The queue's counters, then lse and O of each part of a split row tile."""
        words = _COUNTER_WORDS + self._partial_rows * (1 + self._problem.cache.value_size)
        scratch = torch.empty(words, dtype=torch.int32, device=self._problem.device)
        scratch[:_COUNTER_WORDS].zero_()
        return scratch

    def run(self, operands: Operands, table: Table, plan: torch.Tensor, scratch: torch.Tensor | None) -> None:
        assert scratch is not None
        q, k, v, out, lse, factor, softcap, sink_logits, slopes, q_scale, k_scale, v_scale = operands
        function = self._function
        if function is None:
            function = self._function = _load(self._build, self._problem.device.index)

        k_at, v_at, scratch_at, boxes = k.data_ptr(), v.data_ptr(), scratch.data_ptr(), self._boxes
        q_size, out_size = q.element_size(), out.element_size()
        q_strides, out_strides = q.stride(), out.stride()
        entries, entry_size = table.entries, 0
        if entries is not None:
            entry_size = entries.element_size()
        partial_lse_at = scratch_at + 4 * _COUNTER_WORDS
        factor *= (q_scale if type(q_scale) is float else 1.0) * (k_scale if type(k_scale) is float else 1.0)
        function.launch(
            self._workers,
            self._threads,
            driver.tensor_map(k_at, boxes.k) if boxes else _NO_MAP,
            driver.tensor_map(v_at, boxes.v) if boxes else _NO_MAP,
            *(q.data_ptr(), q_strides[0] * q_size, q_strides[1] * q_size),
            *(out.data_ptr(), out_strides[0] * out_size, out_strides[1] * out_size),
            *(k_at, *self._k_strides, v_at, *self._v_strides),
            *((0, 0, 0) if entries is None else (entries.data_ptr(), entry_size, entries.stride(-1) * entry_size)),
            *(plan.data_ptr(), scratch_at, partial_lse_at + 4 * self._partial_rows, partial_lse_at),
            0 if lse is None else lse.data_ptr(),
            0 if sink_logits is None else sink_logits.data_ptr(),
            *_numbers(slopes),
            *_numbers(q_scale),
            *_numbers(k_scale),
            *_numbers(v_scale),
            *self._counts,
            factor / softcap if softcap else factor * _LOG2E,
            softcap * _LOG2E,
            v_scale if type(v_scale) is float else 1.0,
        )


def _numbers(view: Scale | None) -> tuple[int, ...]:
    """args.cuh's Numbers."""
    if view is None or isinstance(view, float):
        return _NO_NUMBERS
    return (view.data_ptr(), *(0, *view.stride())[-3:])


@functools.cache
def _load(build: Build, device_index: int) -> driver.Function:
    cubin = store.build(build.program()).cubin
    return driver.Function(cubin, "attend", ARGUMENTS, SHARED_BYTES, device_index)
