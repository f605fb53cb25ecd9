"""A member of a group has a partial result from its own keys, and one from each of its groups' row tiles.

Any of those tiles may be split too, and neighbouring rows may lie in different ones. So a member's rows have
*row merges*, which list their partial rows. Each is for as many rows as always lie together.
"""

import triton.language as tl

from pagefill.jit.triton_language import anywhere, jit, jit_apart
from pagefill.planner.stages.args import (
    LISTED,
    MEMBER,
    MERGE,
    RECORD,
    REQUEST,
    Args,
    last_at_most,
    request_at,
    words_at,
)
from pagefill.planner.stages.groups import Groups, member_at


@jit
def place_members(a: Args, groups: Groups, B: tl.constexpr) -> None:
    """Numbers the members' rows, whose partial results follow those of the groups."""
    own, rows_so_far = a.layout.parts * a.tile_rows + groups.listed * a.group, groups.listed * 0
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        shares = tl.load(member_at(a, b) + MEMBER.GROUP, b < a.layout.requests, 0) > 0
        rows = tl.load(request_at(a, b) + REQUEST.Q_LEN, shares, 0) * a.group
        first_row = rows_so_far + tl.cumsum(rows, 0) - rows
        tl.store(member_at(a, b) + MEMBER.FIRST_ROW, first_row, b < a.layout.requests)
        tl.store(request_at(a, b) + REQUEST.PARTIAL, own + first_row, shares)
        rows_so_far += tl.sum(rows, 0)


@jit_apart
def write_row_merges(a: Args, row_merges: tl.tensor, merges: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """After the split tiles' `merges`. Returns how many partial rows they list."""
    count, listed_so_far = a.layout.requests, row_merges * 0
    AT_ONCE: tl.constexpr = 2 * B.block  # each is a long chain of loads, so a thread follows several
    for first in range(0, row_merges, AT_ONCE):
        number = first + tl.arange(0, AT_ONCE)
        real, row = number < row_merges, number * a.row_merge_rows
        b = last_at_most(member_at(a, 0) + MEMBER.FIRST_ROW, MEMBER.WORDS, row, row * 0, count, count - 1)
        row -= tl.load(member_at(a, b) + MEMBER.FIRST_ROW)
        parts, source = number * 0, number * 0
        for writes in range(2):  # the first pass only counts
            source = listed_so_far + tl.cumsum(parts, 0) - parts
            parts = list_sources(a, b, row, real, source, writes == 1)
        merge = words_at(a, a.layout.merges_at) + (merges + number) * MERGE.WORDS
        tl.store(merge + MERGE.Q_START, tl.load(request_at(a, b) + REQUEST.Q_START), real)
        tl.store(merge + MERGE.Q_LEN, tl.load(request_at(a, b) + REQUEST.Q_LEN), real)
        tl.store(merge + MERGE.FIRST_ROW, row, real)
        tl.store(merge + MERGE.FIRST_PART, source, real)
        tl.store(merge + MERGE.PARTS, parts, real)
        listed_so_far += tl.sum(parts, 0)
    return listed_so_far * a.row_merge_rows


@jit
def list_sources(
    a: Args, b: tl.tensor, row: tl.tensor, real: tl.tensor, source: tl.tensor, writes: tl.tensor
) -> tl.tensor:
    """Walks from a member's row to that row in each of its groups, outwards. Returns its count of parts."""
    count, head = row * 0, row % a.group
    place = tl.load(member_at(a, b) + MEMBER.PLACE, real, 0) + row // a.group
    while anywhere(real):
        tile = tl.load(request_at(a, b) + REQUEST.FIRST_TILE, real, 0) + row // a.tile_rows
        draft = words_at(a, a.layout.drafts_at) + tile * RECORD.WORDS
        split = tl.load(draft + RECORD.MERGE, real, -1)
        merge = words_at(a, a.layout.merges_at) + split * MERGE.WORDS
        parts = tl.where(real, tl.load(merge + MERGE.PARTS, split >= 0, 1), 0)
        partial = tl.load(merge + MERGE.FIRST_PART, split >= 0, 0) * a.tile_rows
        partial += tl.load(draft + RECORD.PARTIAL, real & (split < 0), 0) + row % a.tile_rows
        if writes:
            for part in range(tl.max(parts, 0)):
                target = words_at(a, a.layout.sources_at) + source + count + part
                tl.store(target, partial + part * a.tile_rows, part < parts)
        count += parts

        real &= place >= 0
        listed = words_at(a, a.layout.listed_at) + place * LISTED.WORDS
        b = tl.load(listed + LISTED.GROUP, real, 0)
        row = (place - tl.load(request_at(a, b) + REQUEST.Q_START, real, 0)) * a.group + head
        place = tl.load(listed + LISTED.OUTER, real, -1)
    return count
