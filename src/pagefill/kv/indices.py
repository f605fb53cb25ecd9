"""The gather's indices, from any table form. Whatever the table holds, nothing outside it is read."""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, I64, Struct, Words
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import jit, pointer
from pagefill.kv.spans import TableArgs, key_slot, key_span, table_args
from pagefill.spec.cache import Cache
from pagefill.spec.table import Table


class _Args(Struct):
    table: TableArgs
    slots: Words
    starts: Words
    bases: I64
    """Of each request: as in its Span, or -1 if it is left out."""
    capacity: I32
    rows: I32
    mark_bad: I32
    keys_per_entry: I32
    limit: I32
    """A good entry is below this."""


class _Build(NamedTuple):
    block: int = 1024


def gather_indices(
    table: Table, cache: Cache, capacity: int, mark_bad: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`slots` and `starts`, as `on_cpu.gather_indices` describes them."""
    like, build, keys_per_entry = table.cu_seqlens_q, _Build(), table.keys_per_entry(cache.page_size)
    slots = like.new_empty(capacity + table.requests * mark_bad, dtype=torch.int32)
    starts, bases = slots.new_empty(table.requests + 1), like.new_empty(table.requests, dtype=torch.int64)
    a = _Args(
        table_args(table, cache.pages, cache.page_size), slots.data_ptr(), starts.data_ptr(),
        bases.data_ptr(), capacity, len(slots), mark_bad, keys_per_entry, cache.slots // keys_per_entry,
    )  # fmt: skip
    variant(lay_out_requests, build)(like.get_device(), 1, a)
    if a.rows:
        variant(find_slots, build)(like.get_device(), -(-a.rows // build.block), a)
    return slots, starts


@jit
def lay_out_requests(a: _Args, B: tl.constexpr) -> None:
    """Write each request's start and base."""
    starts = pointer(a.starts, tl.int32, 4)
    tl.store(starts, 0)
    keys_before, rows_before = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, a.table.requests, B.block):
        b = first + tl.arange(0, B.block)
        real = b < a.table.requests
        span = key_span(a.table, b, real)
        length = tl.where(span.sound, span.length, 0)
        good = span.sound & (keys_before + tl.cumsum(length, 0) <= a.capacity)
        rows = tl.where(good | (a.mark_bad == 0), length, 1)
        tl.store(starts + b + 1, tl.minimum(rows_before + tl.cumsum(rows, 0), 2**31 - 1), real)
        tl.store(pointer(a.bases, tl.int64, 8) + b, tl.where(good, span.base, -1), real)
        keys_before += tl.sum(length, 0)
        rows_before += tl.sum(rows, 0)


@jit
def find_slots(a: _Args, B: tl.constexpr) -> None:
    """Write the slot of each gathered row, or -1."""
    starts = pointer(a.starts, tl.int32, 4)
    row = tl.program_id(0) * B.block + tl.arange(0, B.block)
    used = (row < a.rows) & (row < tl.load(starts + a.table.requests))
    request = request_at(starts, a.table.requests, row, used, 1, 0)
    base = tl.load(pointer(a.bases, tl.int64, 8) + request, used, -1)
    key = row - tl.load(starts + request, used, 0)
    slot = key_slot(a.table, base, key, base >= 0, a.keys_per_entry, a.limit)
    tl.store(pointer(a.slots, tl.int32, 16) + row, slot, row < a.rows)


@jit
def request_at(
    starts: tl.tensor,
    requests: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    UNIT: tl.constexpr,
    GAP: tl.constexpr,
) -> tl.tensor:
    """The last request to begin at or before each place, where b begins at `starts[b] // UNIT + b * GAP`."""
    request, left = tl.zeros(place.shape, tl.int32), requests
    while left > 1:
        later = request + left // 2
        begins = tl.load(starts + later, wanted, 0) // UNIT + later * GAP
        request = tl.where(wanted & (begins <= place), later, request)
        left -= left // 2
    return request
