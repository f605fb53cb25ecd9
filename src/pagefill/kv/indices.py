"""The gather's indices, from any table form. Whatever the table holds, nothing outside it is read."""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl

from pagefill.jit.triton_launcher import Launcher
from pagefill.spec.cache import Cache
from pagefill.spec.masking import FAR
from pagefill.spec.table import Table

_BLOCK = 1024
_FAR = tl.constexpr(FAR)


def gather_indices(
    table: Table, cache: Cache, capacity: int, mark_bad: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`slots` and `starts`, as `on_cpu.gather_indices` describes them."""
    device, requests = table.cu_seqlens_q.device, table.requests
    rows = capacity + requests * mark_bad
    slots = torch.empty(rows, dtype=torch.int32, device=device)
    starts = torch.empty(requests + 1, dtype=torch.int32, device=device)
    bases = torch.empty(requests, dtype=torch.int64, device=device)

    entries = table.entries
    lens = table.last_page_lens if table.kv_lens is None else table.kv_lens
    height, width = (cache.slots, 0) if entries is None else (entries.shape[0], entries.shape[-1])
    keys_per_entry = table.keys_per_entry(cache.page_size)
    _launch_lay_out(
        1, starts, bases, table.starts, lens, _step(table.starts, 0), _step(lens, 0), _step(entries, 0),
        height, width, requests, capacity, table.form, keys_per_entry, table.kv_lens is None, mark_bad,
        _BLOCK,
    )  # fmt: skip
    if rows:
        _launch_find_slots(
            -(-rows // _BLOCK), slots, starts, bases, entries, _step(entries, -1), requests,
            requests.bit_length(), rows, cache.slots // keys_per_entry, keys_per_entry, _BLOCK,
        )  # fmt: skip
    return slots, starts


def _step(tensor: torch.Tensor | None, axis: int) -> int:
    return 0 if tensor is None else tensor.stride(axis)


@triton.jit(
    do_not_specialize=[
        "firsts", "lens", "firsts_step", "lens_step", "entries_step", "height", "width", "requests",
        "capacity",
    ]
)  # fmt: skip
def _lay_out(
    starts, bases, firsts, lens, firsts_step: tl.int64, lens_step: tl.int64, entries_step: tl.int64,
    height: tl.int64, width: tl.int64, requests, capacity,
    FORM: tl.constexpr, KEYS_PER_ENTRY: tl.constexpr, LAST_PAGE: tl.constexpr, MARK_BAD: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Write each request's start, and its base: the offset of its first entry, or -1 if it is left out."""
    tl.store(starts, 0)
    keys_before = tl.zeros([], tl.int64)
    rows_before = tl.zeros([], tl.int64)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK).to(tl.int64)
        real = request < requests
        first = request
        if firsts is not None:
            first = tl.load(firsts + request * firsts_step, real, 0).to(tl.int64)
        if FORM == "page_list" or FORM == "varlen":
            stop = tl.load(firsts + (request + 1) * firsts_step, real, 0).to(tl.int64)
            good = real & (first >= 0) & (first <= stop) & (stop <= height)
            room = (stop - first) * KEYS_PER_ENTRY
        else:
            good = real & (first >= 0) & (first < height)
            room = tl.zeros_like(first) + width * KEYS_PER_ENTRY

        length = room
        if lens is not None:
            length = tl.load(lens + request * lens_step, real, 0).to(tl.int64)
            if LAST_PAGE:
                good &= (room == 0) | ((length >= 1) & (length <= KEYS_PER_ENTRY))
                length = tl.where(room == 0, 0, room - KEYS_PER_ENTRY + length)
        good &= (length >= 0) & (length <= room) & (length < _FAR)
        length = tl.where(good, length, 0)

        stops = keys_before + tl.cumsum(length, 0)
        keys_before += tl.sum(length, 0)
        good &= stops <= capacity
        if MARK_BAD:
            length = tl.where(good, length, 1)
            stops = rows_before + tl.cumsum(length, 0)
            rows_before += tl.sum(length, 0)
        tl.store(starts + request + 1, tl.minimum(stops, 2**31 - 1), real)
        base = first if FORM == "varlen" else first * entries_step
        tl.store(bases + request, tl.where(good, base, -1), real)


@triton.jit(do_not_specialize=["entries", "entries_step", "requests", "halvings", "rows", "limit"])
def _find_slots(
    slots, starts, bases, entries, entries_step: tl.int64, requests, halvings, rows, limit,
    KEYS_PER_ENTRY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the slot of each gathered row, or -1. An entry is good if it is below `limit`."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    used = (row < rows) & (row < tl.load(starts + requests))
    request = request_at(starts, requests, halvings, row, used, 1, 0)
    base = tl.load(bases + request, used, -1)
    key = row - tl.load(starts + request, used, 0)
    if entries is None:
        entry = base + key
    else:
        entry = tl.load(entries + base + key // KEYS_PER_ENTRY * entries_step, base >= 0, -1)
    good = (base >= 0) & (entry >= 0) & (entry < limit)
    tl.store(slots + row, tl.where(good, entry * KEYS_PER_ENTRY + key % KEYS_PER_ENTRY, -1), row < rows)


@triton.jit
def request_at(starts, requests, halvings, place, wanted, UNIT: tl.constexpr, GAP: tl.constexpr):
    """The last request to begin at or before each place, where b begins at `starts[b] // UNIT + b * GAP`."""
    request = tl.zeros(place.shape, tl.int32)
    for halving in range(halvings):
        later = request + (1 << halvings - 1 - halving)
        exists = wanted & (later < requests)
        begins = tl.load(starts + later, exists, 0) // UNIT + later * GAP
        request = tl.where(exists & (begins <= place), later, request)
    return request


_launch_lay_out, _launch_find_slots = Launcher(_lay_out), Launcher(_find_slots)
