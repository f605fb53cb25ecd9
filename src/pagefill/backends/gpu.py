"""What the GPU backends share: their kernels' arguments, their planner, and a layer's launch."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from pagefill.jit.scratch import Scratch, shared_scratch
from pagefill.jit.structs import F32, I32, U32, Bytes, Floats, Struct, Words, make_struct, setter
from pagefill.jit.tensors import Numbers, Pool, Rows, numbers, rows
from pagefill.planner.layout import PlanNotes, most_partial_rows
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.batch_state import Stream
from pagefill.spec.cache import dtype_name
from pagefill.spec.option_kinds import Number, Tensor
from pagefill.spec.options import KINDS, number_of, score_factor, switches_on
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.sharing import max_shared_tokens
from pagefill.spec.table import Table

_LOG2E = math.log2(math.e)
_MAX_LAYERS = 1024

_NUMBERS = [name for name, kind in KINDS.items() if isinstance(kind, Number)]
_TENSORS = [name for name, kind in KINDS.items() if isinstance(kind, Tensor)]
OptionArgs: Any = make_struct("OptionArgs", dict.fromkeys(_TENSORS, Numbers) | dict.fromkeys(_NUMBERS, F32))


class Entries(Struct):
    """The table's, in bytes. Only an entry's low 32 bits are read."""

    data: Bytes
    size: U32
    step: U32


class Args(Struct):
    q: Rows
    out: Rows
    entries: Entries
    plan: Words
    partial_out: Floats
    """`[partial rows, kv_heads, Dv]`: the results that are to be merged."""
    partial_lse: Floats
    lse: Floats
    """0 if it is not wanted."""
    k: Pool
    v: Pool
    options: OptionArgs
    kv_heads: I32
    pages: I32
    left: I32
    right: I32
    sink_tokens: I32
    score_factor: F32
    """From Q K^T to scores in base 2 or, with a cap, to tanh's argument. Tensor scales come on top."""
    cap_factor: F32
    """From tanh to scores in base 2."""
    value_factor: F32


_set_call = setter(Args, "q", "lse")


class Units(NamedTuple):
    """The bytes in which a kernel counts strides."""

    q: int
    cache: int
    out: int


class GpuKernel:
    """A backend adds `build` and `launch`."""

    arguments: Any = Args

    def __init__(
        self,
        problem: Problem,
        source: Problem,
        tile: tuple[int, int],
        workers: int,
        units: Units,
        has_decode_queue: bool,
    ) -> None:
        self.problem, self._units, splits = problem, units, not problem.features.invariant
        pool = source.cache.pages, source.cache.page_size
        shape = problem.cache.heads, problem.group, *tile
        shared = max_shared_tokens(problem)  # none on the gather path, which has no page table
        self.planner = Scheduler(
            *shape, workers, *pool, problem.masking, splits, has_decode_queue, shared, problem.key_count
        )
        self._most_scratch = 4 * most_partial_rows(self.planner) * (problem.cache.value_size + 1)
        """A stream takes it all at its first batch that may share, so that an engine's warm-up counts it."""
        self._layers: dict[Hashable, tuple[Struct, dict[str, Numbers], int, int, int, int]] = {}
        """Each layer's arguments on each stream. A call fills in the rest, under its scratch's lock."""

    def launch(self, stream: Stream, a: Any, plan: PlanNotes) -> None:
        raise NotImplementedError

    def bind(self, table: Table, plan: torch.Tensor, stream: Stream) -> Callable[[Operands], None]:
        entries_at, entry_size, entry_step = _entries(table)
        notes, plan_at = plan.__dict__["_pagefill"], plan.data_ptr()
        lse_bytes = 4 * notes.layout.partial_rows * self.planner.heads
        out_bytes = lse_bytes * self.problem.cache.value_size
        room = self._most_scratch if notes.layout.shared_tokens else out_bytes + lse_bytes
        shared = shared_scratch(plan, stream, room)
        offset, layers, handle = self.arguments.q.offset, self._layers, stream[1]

        def run(operands: Operands) -> None:
            q, k, v, out, lse, _, tensors, like = operands
            layer = k.data_ptr(), v.data_ptr(), like, handle
            a, options, q_token, q_head, out_token, out_head = layers.get(layer) or self._remember(
                layer, operands
            )
            scratch = shared or Scratch().grown(plan, out_bytes + lse_bytes)
            with scratch.lock:
                for name in tensors:
                    options[name].data = tensors[name].data_ptr()
                _set_call(
                    a, offset, q.data_ptr(), q_token, q_head, out.data_ptr(), out_token, out_head,
                    entries_at, entry_size, entry_step, plan_at, scratch.address, scratch.address + out_bytes,
                    0 if lse is None else lse.data_ptr(),
                )  # fmt: skip
                self.launch(stream, a, notes)
            notes.is_ready = True

        return run

    def describe_layer(self, operands: Operands) -> Any:
        """The arguments that a layer keeps from batch to batch."""
        q, k, v, out, _, options, tensors, _ = operands
        cache, masking, factor = self.problem.cache, self.problem.masking, score_factor(options)
        k_steps, v_steps = (
            [step * cache.dtype.itemsize // self._units.cache for step in strides]
            for strides in (cache.k_strides, cache.v_strides)
        )
        return self.arguments(
            q=rows(q, self._units.q),
            out=rows(out, self._units.out),
            k=(k.data_ptr(), *k_steps),
            v=(v.data_ptr(), *v_steps),
            options=OptionArgs(
                **{name: getattr(options, name) for name in _NUMBERS},
                **{name: numbers(KINDS[name].with_head_axis(x)) for name, x in tensors.items()},
            ),
            kv_heads=cache.heads,
            pages=cache.pages,
            left=masking.left,
            right=masking.right,
            sink_tokens=masking.sink_tokens,
            score_factor=factor / options.softcap if options.softcap else factor * _LOG2E,
            cap_factor=options.softcap * _LOG2E,
            value_factor=number_of(options.v_scale),
        )

    def _remember(self, layer: Hashable, operands: Operands) -> Any:
        if len(self._layers) >= _MAX_LAYERS:
            self._layers.clear()
        a = self.describe_layer(operands)
        options = {name: getattr(a.options, name) for name in operands.tensors}
        return self._layers.setdefault(layer, (a, options, a.q.token, a.q.head, a.out.token, a.out.head))


def _entries(table: Table) -> tuple[int, int, int]:
    entries = table.entries
    if entries is None:
        return 0, 0, 0
    size = entries.itemsize
    return entries.data_ptr(), size, entries.stride()[-1] * size


def key_words(problem: Problem) -> list[str]:
    """What every readable build key says."""
    cache, layout = problem.cache, problem.cache.order
    types = "/".join(map(dtype_name, (problem.q_dtype, cache.dtype, problem.out_dtype)))
    return [
        f"page_size={cache.page_size} layout={layout} table={problem.form} q/kv/out={types}",
        f"head={cache.head_size}/{cache.value_size} group={problem.group}",
        *[problem.rule] * (problem.rule != "none"),
        *(name if on is True else f"{name}={on}" for name, on in switches_on(problem.features).items()),
    ]
