"""An item of the plan and its packed rows: where q comes from, and where the result goes."""

from typing import NamedTuple

import triton.language as tl

from pagefill.backends.triton.device.args import Args, Rows, pointer, stride
from pagefill.jit.triton_language import inline
from pagefill.kv.elements import widen
from pagefill.planner.stages.words import RECORD


class Item(NamedTuple):
    """A record, for one KV head."""

    record: tl.tensor
    head: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    base: tl.tensor


class PackedRows(NamedTuple):
    """The query heads of a KV head, then the tokens, as one axis (packed GQA).

    Rows past the request's end are not `real`, and stand in for its last token.
    """

    real: tl.tensor
    index: tl.tensor
    """Among the request's tokens."""
    token: tl.tensor
    q_head: tl.tensor


@inline
def load_item(record: tl.tensor, head: tl.tensor) -> Item:
    q_start = tl.load(record + RECORD.Q_START)
    q_len = tl.load(record + RECORD.Q_LEN)
    base = tl.load((record + RECORD.BASE).to(tl.pointer_type(tl.int64)))
    return Item(record, head, q_start, q_len, tl.load(record + RECORD.KV_LEN), base)


@inline
def packed_rows(
    row: tl.tensor, q_start: tl.tensor, q_len: tl.tensor, head: tl.tensor, B: tl.constexpr
) -> PackedRows:
    index = tl.minimum(row // B.group, q_len - 1)
    return PackedRows(row // B.group < q_len, index, q_start + index, head * B.group + row % B.group)


@inline
def row_pointers(tensor: Rows, rows: PackedRows, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    steps = rows.token.to(tl.int64) * tensor.token + rows.q_head.to(tl.int64) * tensor.head
    return pointer(tensor.at, TYPE, ALIGNMENT) + stride(steps, TYPE, ALIGNMENT)


@inline
def operand(loaded: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Stored values as the matrix units take them. Nothing is rounded."""
    if loaded.dtype == tl.int8:
        WIDE: tl.constexpr = tl.bfloat16 if B.dot_type == tl.bfloat16 else tl.float16
        loaded = widen(loaded, B.kv_format, B.wide_format).to(WIDE, bitcast=True)
    elif loaded.dtype.primitive_bitwidth == 8 and B.dot_type == tl.bfloat16:  # the direct conversion is slow
        bits = loaded.to(tl.float16).to(tl.float32).to(tl.int32, bitcast=True) >> 16
        loaded = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return loaded.to(B.dot_type)


@inline
def load_queries(
    a: Args, rows: PackedRows, FIRST: tl.constexpr, WIDTH: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    channel = FIRST + tl.arange(0, WIDTH)[None, :]
    source = row_pointers(a.q, rows, B.q_type, B.alignment)[:, None] + channel
    return operand(tl.load(source, channel < B.head_size, other=0.0), B)


@inline
def partial_row(
    a: Args, split: tl.tensor, head: tl.tensor, row_in_tile: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    return (split * a.heads + head) * B.tile_rows + row_in_tile


@inline
def store_result(
    a: Args, rows: PackedRows, column: tl.tensor, out: tl.tensor, lse: tl.tensor, B: tl.constexpr
) -> None:
    target = row_pointers(a.out, rows, B.out_type, B.out_alignment)[:, None] + column[None, :]
    tl.store(target, out.to(B.out_type), rows.real[:, None] & (column < B.value_size)[None, :])
    index = rows.token * (a.heads * B.group) + rows.q_head
    tl.store(pointer(a.lse, tl.float32, 4) + index, lse, rows.real & (a.lse != 0))
