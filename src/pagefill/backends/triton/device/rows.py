"""An item of the plan and its packed rows: where q comes from, and where the result goes."""

from typing import NamedTuple

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.jit.triton_language import anywhere, jit, pointer, row_at
from pagefill.kv.elements import widen
from pagefill.planner.stages.args import HEADER, LISTED, RECORD, wide


class Item(NamedTuple):
    """A record, for one KV head."""

    record: tl.tensor
    head: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    base: tl.tensor
    flagged: tl.tensor


class PackedRows(NamedTuple):
    """The query heads of a KV head, then the tokens, as one axis (packed GQA).

    Rows past the request's end are not `real`, and stand in for its last token.
    """

    real: tl.tensor
    index: tl.tensor
    """Among the request's tokens."""
    token: tl.tensor
    q_head: tl.tensor


@jit
def load_item(plan: tl.tensor, record: tl.tensor, head: tl.tensor) -> Item:
    q_start, q_len = tl.load(record + RECORD.Q_START), tl.load(record + RECORD.Q_LEN)
    kv_len, base = tl.load(record + RECORD.KV_LEN), tl.load(wide(record + RECORD.BASE))
    flagged = tl.load(record + RECORD.FLAGGED) != 0
    lane = tl.arange(0, HEADER.WORDS - HEADER.CHECKER_FAULTS)
    if anywhere(tl.load(plan + HEADER.CHECKER_FAULTS + lane) != 0):
        shares = tl.load(plan + HEADER.SHARES)
        faults = plan + tl.load(plan + HEADER.FAULTS_AT) + tl.load(record + RECORD.REQUEST) * shares
        applies = (kv_len > 0) & (tl.load(record + RECORD.MEMBERS) == 0)
        flagged |= anywhere(tl.load(faults + lane, (lane < shares) & applies, other=0))
    return Item(record, head, q_start, q_len, tl.where(flagged, 0, kv_len), base, flagged)


@jit
def key_field(item: Item, WORD: tl.constexpr) -> tl.tensor:
    """One of the record's that a flagged request lacks."""
    return tl.where(item.flagged, 0, tl.load(item.record + WORD))


@jit
def packed_rows(
    row: tl.tensor, q_start: tl.tensor, q_len: tl.tensor, head: tl.tensor, B: tl.constexpr
) -> PackedRows:
    index = tl.minimum(row // B.group, q_len - 1)
    return PackedRows(row // B.group < q_len, index, q_start + index, head * B.group + row % B.group)


@jit
def rows_of_item(plan: tl.tensor, item: Item, B: tl.constexpr) -> PackedRows:
    row = tl.load(item.record + RECORD.FIRST_ROW) + tl.arange(0, B.tile_rows)
    rows = packed_rows(row, item.q_start, item.q_len, item.head, B)
    listed = plan + tl.load(plan + HEADER.LISTED_AT) + rows.token * LISTED.WORDS
    token = tl.load(listed + LISTED.TOKEN, tl.load(item.record + RECORD.MEMBERS) != 0, other=rows.token)
    return PackedRows(rows.real, rows.index, token, rows.q_head)


@jit
def operand(loaded: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Stored values as the matrix units take them. Nothing is rounded."""
    SLOW_TO_BF16: tl.constexpr = B.uses_ptxas or B.emulates_bf16  # from FP8, by Triton's own conversion
    if loaded.dtype == tl.int8:
        WIDE: tl.constexpr = tl.bfloat16 if B.dot_type == tl.bfloat16 else tl.float16
        loaded = widen(loaded, B.kv_format, B.wide_format).to(WIDE, bitcast=True)
    elif loaded.dtype.primitive_bitwidth == 8 and B.dot_type == tl.bfloat16 and SLOW_TO_BF16:
        wide = (loaded.to(tl.float16) if B.uses_ptxas else loaded).to(tl.float32)
        loaded = (wide.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return loaded.to(B.dot_type)


@jit
def load_queries(
    a: Args, rows: PackedRows, FIRST: tl.constexpr, WIDTH: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    channel = FIRST + tl.arange(0, WIDTH)[None, :]
    source = row_at(a.q, rows.token, rows.q_head, B.q_type, B.alignment)[:, None] + channel
    SPLIT: tl.constexpr = B.features.q_split
    if SPLIT > 0 and FIRST + WIDTH > SPLIT:
        rest = a.options.q_rest
        steps = rows.token.to(tl.int64) * rest.outer + rows.q_head.to(tl.int64) * rest.inner
        second = pointer(rest.data, B.q_type, 1) + steps[:, None] + (channel - SPLIT)
        source = second if FIRST >= SPLIT else tl.where(channel < SPLIT, source, second)
    return operand(tl.load(source, channel < B.head_size, other=0.0), B)


@jit
def store_result(
    a: Args, rows: PackedRows, column: tl.tensor, out: tl.tensor, lse: tl.tensor, B: tl.constexpr
) -> None:
    target = row_at(a.out, rows.token, rows.q_head, B.out_type, B.out_alignment)[:, None] + column[None, :]
    tl.store(target, out.to(B.out_type), rows.real[:, None] & (column < B.value_size)[None, :])
    index = rows.token * (a.kv_heads * B.group) + rows.q_head
    tl.store(pointer(a.lse, tl.float32, 4) + index, lse, rows.real & (a.lse != 0))
