"""Word offsets for the kernels: those of the plan, and those of what the stages hand to one another."""

from enum import IntEnum
from typing import get_args

import triton.language as tl

from pagefill.jit.triton_language import constants, inline, numbered
from pagefill.planner import plan_format
from pagefill.spec import masking
from pagefill.spec.table import Form, Rule


class Request(IntEnum):
    """In int64. After the batch's requests comes one more, which holds the padding tokens."""

    Q_START = 0
    Q_LEN = 1
    KV_LEN = 2
    FLAGGED = 3
    BASE = 4  # as in a record
    ENTRIES = 5  # the offset of its first table entry
    MASK = 6  # the offset of its block of the mask
    FIRST_TILE = 7
    FIRST_CHUNK = 8  # its entries are checked in chunks


class Extent(IntEnum):
    """Bounds on what one token sees. Only batches with a rule have extents."""

    REQUEST = 0
    SINK_STOP = 1  # it sees nothing outside [0, SINK_STOP) and [START, STOP)
    START = 2  # FAR and 0 if that range is empty, so that minima and maxima pass over it
    STOP = 3
    UNMASKED_START = 4  # it sees all of this range
    UNMASKED_STOP = 5


HEADER = constants(plan_format.Header, WORDS=plan_format.HEADER_WORDS)
RECORD = constants(plan_format.Record, WORDS=plan_format.RECORD_WORDS)
MERGE = constants(plan_format.Merge, WORDS=plan_format.MERGE_WORDS)
ROW_MASK = constants(plan_format.RowMask, WORDS=plan_format.ROW_MASK_WORDS)
PART = constants(WHOLE=plan_format.WHOLE, FLAGGED=plan_format.FLAGGED)
REQUEST = constants(Request, WORDS=len(Request))
EXTENT = constants(Extent, WORDS=len(Extent))
FORM = constants(**numbered(get_args(Form)))
RULE = constants(**numbered(get_args(Rule)))
FAR = tl.constexpr(masking.FAR)


@inline
def find_request(requests: tl.tensor, count: tl.tensor, word: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """The last of requests 0 to `count` whose `word`, which rises from 0, is at most `value`."""
    found = (value * 0).to(tl.int64)
    left = count + 1
    while left > 1:
        half = left // 2
        found += tl.where(tl.load(requests + (found + half) * REQUEST.WORDS + word) <= value, half, 0)
        left -= half
    return found
