"""Decodes a table's bounds on the device, as spec/spans.py does on the host. It stays inside them."""

from typing import Any, NamedTuple, get_args

import triton.language as tl

from pagefill.jit.structs import I32, I64, Struct
from pagefill.jit.tensors import Column, column
from pagefill.jit.triton_language import jit, numbered, read, read_at, within
from pagefill.spec import masking
from pagefill.spec.spans import table_height
from pagefill.spec.table import Form, Table

_FORMS = get_args(Form)
FORM = numbered(_FORMS)
FAR = tl.constexpr(masking.FAR)


class TableArgs(Struct):
    """Every form as rows of keys. A request owns one row, or a span of them."""

    form: I32
    requests: I32
    cu_seqlens_q: Column
    starts: Column
    lens: Column
    lens_are_of_last_pages: I64
    entries: Column
    height: I64
    row_stride: I64
    row_keys: I64


COLUMNS = {name: name for name in ("cu_seqlens_q", "starts", "entries")}
COLUMNS |= {"kv_lens": "lens", "last_page_lens": "lens"}
"""Which of those each of a Table's tensors is."""


def table_args(table: Table, pages: int, page_size: int) -> Any:
    entries, last = table.entries, table.last_page_lens
    stride, keys = 1, 1
    if entries is not None:
        width = 1 if table.form == "page_list" else entries.shape[1]
        stride, keys = entries.stride()[0], width * table.keys_per_entry(page_size)
    return (
        _FORMS.index(table.form), table.requests, column(table.cu_seqlens_q), column(table.starts),
        column(table.kv_lens if last is None else last), last is not None, column(entries),
        table_height(table, pages * page_size), stride, keys,
    )  # fmt: skip


class Span(NamedTuple):
    base: tl.tensor
    """The offset of the request's first entry, or its first slot (varlen); 0 unless it is sound."""
    length: tl.tensor
    """As given. It means nothing unless `measured`."""
    measured: tl.tensor
    sound: tl.tensor


@jit
def key_span(table: TableArgs, b: tl.tensor, real: tl.tensor) -> Span:
    """Of each request `b`. All loads go out together."""
    spans = (table.form == FORM.PAGE_LIST) | (table.form == FORM.VARLEN)
    row = read(table.starts, b, real & (table.form != FORM.BLOCK_TABLE))
    end = read(table.starts, b + 1, real & spans)
    given = read(table.lens, b, real & (table.lens.data != 0))

    row = tl.where(table.form == FORM.BLOCK_TABLE, b.to(tl.int64), row)
    end = tl.where(spans, end, row + 1)
    placed = (row >= 0) & (row <= end) & (end <= table.height)
    room = tl.where(spans, tl.where(placed, end - row, 0), 1) * table.row_keys
    ragged = (table.lens_are_of_last_pages != 0) & (room > 0)
    length = tl.where((table.lens.data != 0) & (table.lens_are_of_last_pages == 0), given, room)
    length += tl.where(ragged, given - table.row_keys, 0)
    measured = real & within(length, 0, FAR) & (length <= room) & (placed | ~spans)
    measured &= within(given, 1, table.row_keys + 1) | ~ragged
    return Span(tl.where(measured & placed, row, 0) * table.row_stride, length, measured, measured & placed)


@jit
def key_slot(
    table: TableArgs,
    base: tl.tensor,
    key: tl.tensor,
    wanted: tl.tensor,
    keys_per_entry: tl.tensor,
    limit: tl.tensor,
) -> tl.tensor:
    """The slot of each `wanted` key of the span at `base`, if its entry is from 0 to below `limit`; or -1."""
    entries, key = table.entries, key.to(tl.int32)
    column = (key // keys_per_entry).to(tl.int64)
    entry = read_at(entries, base + column * entries.stride, wanted & (entries.data != 0))
    entry = tl.where(entries.data != 0, entry, base + key)
    slot = entry.to(tl.int32) * keys_per_entry + key % keys_per_entry
    return tl.where(wanted & within(entry, 0, limit), slot, -1)
