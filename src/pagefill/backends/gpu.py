"""What the GPU backends share: their kernels' arguments, their planner, and a layer's launch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pagefill.jit.structs import F32, I32, I64, U32, Bytes, Floats, Struct, Words, make_struct
from pagefill.jit.tensors import Numbers, Pool, Rows, numbers, rows
from pagefill.planner.layout import lay_out
from pagefill.planner.plan_format import partial_slots
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.cache import dtype_name
from pagefill.spec.option_kinds import Number, Tensor
from pagefill.spec.options import KINDS, Options, number_of, score_factor, switches_on
from pagefill.spec.problem import Operands, Problem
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
    last: I64
    """The offset of the furthest."""


class Args(Struct):
    q: Rows
    out: Rows
    k: Pool
    v: Pool
    entries: Entries
    plan: Words
    partial_out: Floats
    """`[slots, tile rows, Dv]`, for the parts of split row tiles."""
    partial_lse: Floats
    lse: Floats
    """0 if it is not wanted."""
    options: OptionArgs
    max_records: I32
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
        self.planner = Scheduler(*shape, workers, *pool, problem.masking, splits, has_decode_queue)
        self._partial_rows = splits * partial_slots(workers) * tile[0]
        self._layers: dict[tuple[int, int, Options], Struct] = {}

    def launch(self, device: int, a: Any) -> None:
        raise NotImplementedError

    def bind(self, table: Table, tokens: int, plan: torch.Tensor) -> Callable[[Operands], None]:
        entries, layout, device = _entries(table), lay_out(self.planner, table, tokens), plan.get_device()
        q_unit, _, out_unit = self._units
        out_words = self._partial_rows * self.problem.cache.value_size

        def run(operands: Operands) -> None:
            q, k, v, out, lse, options, tensors = operands
            layer = k.data_ptr(), v.data_ptr(), options
            a = self.arguments.from_buffer_copy(self._layers.get(layer) or self._remember(layer))
            a.q, a.out, a.entries = rows(q, q_unit), rows(out, out_unit), entries
            a.plan, a.max_records = plan.data_ptr(), layout.tiles + layout.parts
            if lse is not None:
                a.lse = lse.data_ptr()
            for name, view in tensors.items():
                setattr(a.options, name, numbers(view))
            if layout.parts > 1:
                # It is freed at once, so PyTorch hands it on to the next call that cannot overlap this one.
                scratch = plan.new_empty(out_words + self._partial_rows)
                a.partial_out = scratch.data_ptr()
                a.partial_lse = a.partial_out + 4 * out_words
            self.launch(device, a)

        return run

    def describe_layer(self, k_at: int, v_at: int, options: Options) -> Any:
        """The arguments that a layer keeps from batch to batch."""
        cache, masking, factor = self.problem.cache, self.problem.masking, score_factor(options)
        k_steps, v_steps = (
            [step * cache.dtype.itemsize // self._units.cache for step in strides]
            for strides in (cache.k_strides, cache.v_strides)
        )
        return self.arguments(
            k=(k_at, *k_steps),
            v=(v_at, *v_steps),
            options=OptionArgs(**{name: getattr(options, name) for name in _NUMBERS}),
            kv_heads=cache.heads,
            pages=cache.pages,
            left=masking.left,
            right=masking.right,
            sink_tokens=masking.sink_tokens,
            score_factor=factor / options.softcap if options.softcap else factor * _LOG2E,
            cap_factor=options.softcap * _LOG2E,
            value_factor=number_of(options.v_scale),
        )

    def _remember(self, layer: tuple[int, int, Options]) -> Struct:
        if len(self._layers) >= _MAX_LAYERS:
            self._layers.clear()
        return self._layers.setdefault(layer, self.describe_layer(*layer))


def _entries(table: Table) -> Entries:
    entries = table.entries
    if entries is None or entries.numel() == 0:
        return Entries(last=-1)
    size, strides = entries.itemsize, entries.stride()
    last = (entries.shape[-1] - 1) * strides[-1] + (len(strides) - 1) * (entries.shape[0] - 1) * strides[0]
    return Entries(entries.data_ptr(), size, strides[-1] * size, last * size)


def key_words(problem: Problem) -> list[str]:
    """What every readable build key says."""
    cache, layout = problem.cache, "vectorized" if problem.cache.layout == "vectorized" else "linear"
    types = "/".join(map(dtype_name, (problem.q_dtype, cache.dtype, problem.out_dtype)))
    return [
        f"page_size={cache.page_size} layout={layout} table={problem.form} q/kv/out={types}",
        f"head={cache.head_size}/{cache.value_size} group={problem.group}",
        *[problem.rule] * (problem.rule != "none"),
        *(name if on is True else f"{name}={on}" for name, on in switches_on(problem.features).items()),
    ]
