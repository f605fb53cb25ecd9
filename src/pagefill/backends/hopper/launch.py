"""Runs the kernel for one problem: its plan, its scratch and its arguments."""

import functools
import math
import struct

import torch

from pagefill.backends.hopper.build import Build, choose_build
from pagefill.backends.hopper.tiling import SHARED_BYTES
from pagefill.jit import driver, store
from pagefill.planner.plan_format import partial_slots
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.scales import Scale
from pagefill.spec.table import Table

_COUNTER_WORDS = 32
_LOG2E = math.log2(math.e)
_MAX_LAYERS = 1024

# args.cuh's Args, padded to its alignment. Fields that seldom change come packed: maps, pools, views, counts.
ARGUMENTS = struct.Struct("256s 3q 3q 96s q 2I 6q 128s 20s 3f 16x")
_POOLS = struct.Struct("4q 3I 4x 4q 3I 4x")
_VIEWS = struct.Struct("4q 4q 4q 4q")
_COUNTS = struct.Struct("5i")
_NO_NUMBERS = (0, 0, 0, 0)


class HopperKernel:
    def __init__(self, problem: Problem, source: Problem) -> None:
        self._build, self._boxes = choose_build(problem, source)
        tiling, boxes = self._build.tiling, self._boxes
        cache, size = problem.cache, problem.cache.dtype.itemsize
        self._problem = problem
        self._function: driver.Function | None = None
        self._threads = 128 * tiling.warpgroups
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
            split=not problem.invariant,
            has_decode_queue=True,
        )
        self._partial_rows = 0 if problem.invariant else partial_slots(self._workers) * tiling.tile_rows
        self.scratch_key = ("hopper", self._partial_rows, cache.value_size)

        k_steps, v_steps = (boxes.k.steps, boxes.v.steps) if boxes else ((0, 0, 0), (0, 0, 0))
        self._k_strides = (*(stride * size for stride in cache.k_strides), *k_steps)
        self._v_strides = (*(stride * size for stride in cache.v_strides), *v_steps)
        masking = problem.masking
        self._counts = _COUNTS.pack(
            cache.heads, cache.pages, masking.left, masking.right, masking.sink_tokens
        )
        self._q_size, self._out_size = problem.q_dtype.itemsize, problem.out_dtype.itemsize
        self._layers: dict[tuple[int, int], tuple[bytes, bytes]] = {}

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

        addresses = k.data_ptr(), v.data_ptr()
        maps, pools = self._layers.get(addresses) or self._describe_layer(*addresses)
        (q_token, q_head, _), (out_token, out_head, _) = q.stride(), out.stride()
        q_size, out_size = self._q_size, self._out_size
        entries, entries_at, entry_size, entry_stride = table.entries, 0, 0, 0
        if entries is not None:
            entries_at, entry_size = entries.data_ptr(), entries.itemsize
            entry_stride = entries.stride()[-1] * entry_size
        scratch_at = scratch.data_ptr()
        partial_lse_at = scratch_at + 4 * _COUNTER_WORDS
        views = b""  # packed as zeros
        if slopes is not None or not type(q_scale) is type(k_scale) is type(v_scale) is float:
            views = _VIEWS.pack(*_numbers(slopes), *_numbers(q_scale), *_numbers(k_scale), *_numbers(v_scale))
        factor *= (q_scale if type(q_scale) is float else 1.0) * (k_scale if type(k_scale) is float else 1.0)
        function.launch(
            self._workers, self._threads,
            maps,
            q.data_ptr(), q_token * q_size, q_head * q_size,
            out.data_ptr(), out_token * out_size, out_head * out_size,
            pools,
            entries_at, entry_size, entry_stride,
            plan.data_ptr(), scratch_at, partial_lse_at + 4 * self._partial_rows, partial_lse_at,
            0 if lse is None else lse.data_ptr(),
            0 if sink_logits is None else sink_logits.data_ptr(),
            views,
            self._counts,
            factor / softcap if softcap else factor * _LOG2E,
            softcap * _LOG2E,
            v_scale if type(v_scale) is float else 1.0,
        )  # fmt: skip

    def _describe_layer(self, k_at: int, v_at: int) -> tuple[bytes, bytes]:
        """The tensor maps and the pools of K and V at these addresses."""
        boxes = self._boxes
        maps = (
            driver.tensor_map(k_at, boxes.k.shape) + driver.tensor_map(v_at, boxes.v.shape) if boxes else b""
        )
        layer = maps, _POOLS.pack(k_at, *self._k_strides, v_at, *self._v_strides)
        if len(self._layers) >= _MAX_LAYERS:
            self._layers.clear()
        self._layers[k_at, v_at] = layer
        return layer


def _numbers(view: Scale | None) -> tuple[int, ...]:
    """args.cuh's Numbers."""
    if view is None or isinstance(view, float):
        return _NO_NUMBERS
    return (view.data_ptr(), *(0, *view.stride())[-3:])


@functools.cache
def _load(build: Build, device_index: int) -> driver.Function:
    cubin = store.build(build.program()).cubin
    return driver.Function(cubin, "attend", ARGUMENTS, SHARED_BYTES, device_index)
