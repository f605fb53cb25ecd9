"""The layout of a plan: the flat int32 tensor that the planner writes and the attention kernels read.

    header | records | merges | row masks | bits | the planner's own working space

The query heads that share a KV head are packed into rows: row r of a request is token `r // group`, head
`r % group` of the group. A *record* is one tile of `tile_rows` such rows over a range of key tiles, for any
KV head. Kernels take *items* in order: item n is record `n // heads` for KV head `n % heads`, but see
`Header.BY_HEAD`.

Key tiles lie at absolute positions, tile t holding keys `t * tile_keys` onwards. A row tile walks them in
*steps*: step s is tile `s` below `sink_steps`, and tile `s + gap` from there on.

Every row of `out` belongs to exactly one whole record or one merge. Each enum gives word offsets.
"""

from enum import IntEnum


class Header(IntEnum):
    RECORDS = 0  # how many records there are; they start at word HEADER_WORDS
    MERGES = 1  # how many merges
    MERGES_AT = 2  # the word at which each of these parts starts, a multiple of 4
    ROW_MASKS_AT = 3
    BITS_AT = 4
    # The last records may form the decode queue; see stages/decode_queue.py. The first workers start there,
    # and every worker turns to the other queue when its own is empty.
    DECODE_RECORDS = 5
    DECODE_WORKERS = 6
    # Kernels do best to take the items of this many first records head by head; see stages/head_order.py.
    BY_HEAD = 7


class Record(IntEnum):
    Q_START = 0  # the request's first token in q
    Q_LEN = 1
    KV_LEN = 2  # 0 for padding rows and for a flagged request
    FIRST_ROW = 3  # a multiple of tile_rows

    FIRST_STEP = 4
    STEPS = 5  # at least 1, even if no row sees a key
    SINK_STEPS = 6
    GAP = 7

    # Every real row sees every key of the tiles UNMASKED_START <= t < UNMASKED_STOP, so they need no mask.
    UNMASKED_START = 8
    UNMASKED_STOP = 9
    # No row sees a key outside [0, SINK_STOP) and [SEEN_START, SEEN_STOP), which lie within [0, KV_LEN).
    # Without a rule, each key inside is seen by some query of the request, so it is sound and can be loaded.
    SEEN_START = 10
    SEEN_STOP = 11

    SINK_STOP = 12
    PART = 13  # WHOLE, FLAGGED, or which part of a split row tile this is; see Merge
    MERGE = 14  # for a part, the index of its merge
    REQUEST = 15  # 0 for padding rows and for a flagged request

    # An int64: the request's first table entry, in elements from `entries.data_ptr()`; or, for a varlen
    # table and on the gather path, its first slot.
    BASE = 16


class Merge(IntEnum):
    """A split row tile. Part p keeps its result for KV head h in partial slot `p * heads + h`."""

    Q_START = 0
    Q_LEN = 1
    FIRST_ROW = 2
    FIRST_PART = 3
    PARTS = 4  # at least 2, in key order; the first has FIRST_STEP 0


class RowMask(IntEnum):
    """What one token of q sees, window and sink tokens applied. Only batches with a rule have row masks.

    It sees key j if START <= j < STOP, or SINK_START <= j < SINK_STOP, or WORD_START <= j // 32 < WORD_STOP
    and bit j % 32 of word `BITS_AT + OFFSET + j // 32` is set. All of these lie within the request's keys.
    Padding tokens and those of a flagged request see nothing.
    """

    POSITION = 0
    START = 1
    STOP = 2
    SINK_START = 3
    SINK_STOP = 4
    WORD_START = 5
    WORD_STOP = 6
    OFFSET = 7


HEADER_WORDS = 16
RECORD_WORDS = 20
MERGE_WORDS = 8
ROW_MASK_WORDS = 8

WHOLE = -1
FLAGGED = -2  # the request's table is bad: its rows of out and lse are NaN


def partial_slots(workers: int) -> int:
    """No plan has more parts than this, summed over KV heads."""
    return 4 * workers
