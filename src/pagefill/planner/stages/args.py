"""What every stage is given, and how it finds the parts of the plan."""

from typing import Any, NamedTuple, get_args

import triton.language as tl

from pagefill.jit.structs import I32, I64, Struct, Words, make_struct
from pagefill.jit.tensors import Column
from pagefill.jit.triton_language import jit, numbered, pointer, word_offsets
from pagefill.kv.spans import TableArgs
from pagefill.planner import layout, plan_format
from pagefill.spec import masking, table

HEADER = word_offsets(plan_format.Header)
RECORD = word_offsets(plan_format.Record)
MERGE = word_offsets(plan_format.Merge)
ROW_MASK = word_offsets(plan_format.RowMask)
LISTED = word_offsets(plan_format.Listed)
MEMBER = word_offsets(plan_format.Member)
REQUEST = word_offsets(plan_format.Request)
EXTENT = word_offsets(plan_format.Extent)
WHOLE = tl.constexpr(plan_format.WHOLE)
RUN = tl.constexpr(16)
"""Stages that compare all pairs take this many at once."""
RULE = numbered(get_args(table.Rule))

Layout: Any = make_struct(
    "Layout", {name: I64 if name.endswith("_at") else I32 for name in layout.Layout._fields[:-1]}
)
Masking: Any = make_struct("Masking", dict.fromkeys(masking.Masking._fields, I32))
Distant: Any = make_struct("Distant", dict.fromkeys(layout.Distant._fields, I32))


class RuleArgs(Struct):
    kind: I32
    data: Column
    length: I64
    row_stride: I64
    masking: Masking


class Checks(Struct):
    """See entries.py."""

    limit: I64
    """A sound entry is below this."""
    run: I64
    cell_keys: I32
    entry_cells: I32
    chunk_keys: I32
    shares: I32
    checkers: I32


class Args(Struct):
    table: TableArgs
    layout: Layout
    plan: Words
    sorted: Words
    """The tiles' ranking, downwards."""
    order: I64
    tokens: I32
    heads: I32
    group: I32
    tile_rows: I32
    tile_keys: I32
    row_merge_rows: I32
    workers: I32
    has_decode_queue: I32
    keys_per_entry: I32
    key_indices: I32
    """-1 for none."""
    masking: Masking
    """Under a rule it hides nothing, since a window then lies about positions that only row masks know."""
    stages: I32
    packed: Column
    """A Packing's starts."""
    capacity: I64
    checks: Checks
    rule: RuleArgs
    distant: Distant


class Build(NamedTuple):
    ruled: bool = True
    lanes: int = 1
    """The entries of a run that are compared at once; 1 if runs are of 1."""
    workers: int = 256
    mixed_precision: bool = False
    # What a program takes at a time:
    block: int = 256
    cells: int = 2048
    tokens: int = 32
    words: int = 64


@jit
def words_at(a: Args, word: tl.tensor) -> tl.tensor:
    return pointer(a.plan + 4 * tl.cast(word, tl.int64), tl.int32, 4)


@jit
def request_at(a: Args, b: tl.tensor) -> tl.tensor:
    return words_at(a, a.layout.requests_at) + b * REQUEST.WORDS


@jit
def wide(word: tl.tensor) -> tl.tensor:
    """For an int64 field."""
    return word.to(tl.pointer_type(tl.int64))


@jit
def run_of(values: tl.tensor, first: tl.tensor) -> tl.tensor:
    """RUN of a block's `values`, as a column for every thread. That is quicker than reading them again."""
    return tl.gather(values, first + tl.arange(0, RUN), 0)[:, None]


@jit
def last_at_most(
    field: tl.tensor,
    WORDS: tl.constexpr,
    value: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    last: tl.tensor,
) -> tl.tensor:
    """Of `count` structs from `first`, up to `last`: the last whose rising `field` is at most `value`."""
    while count > 1:
        later = first + count // 2
        first = tl.where(
            tl.load(field + later * WORDS, later <= last, other=2**31 - 1) <= value, later, first
        )
        count -= count // 2
    return first
