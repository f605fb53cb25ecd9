"""The layout of a plan: the flat int32 tensor that the planner writes and the attention kernels read.

    header | records | merges | faults | listed tokens | sources | row masks | bits | working space

The query heads that share a KV head are packed into rows: row r of a request is token `r // group`, head
`r % group` of the group. A *record* is one tile of `tile_rows` such rows over a range of key tiles, for any
KV head. Kernels take *items* in order: item n is record `n // heads` for KV head `n % heads`, but see
`Header.by_head`.

Key tiles lie at absolute positions, tile t holding keys `t * tile_keys` onwards. A row tile walks them in
*steps*: step s is tile `s` below `sink_steps`, and tile `s + gap` from there on.

Every row of `out` belongs to exactly one whole record or one merge. Other records leave their rows' results
in *partial rows*: row r of the scratch for KV head h is `r * heads + h`.
"""

import ctypes
import math

from pagefill.jit.structs import I32, I64, Struct, array

MAX_CHECKERS = 128
"""The planner's programs that check the table's entries, while another writes the queue."""
MAX_SHARES = MAX_CHECKERS // 4
"""Of one request's entries, among the checkers. A lane reads each, as it does a word of theirs."""
MAX_DEPTH = 8
"""Of the tree of shared prefixes."""


class Counters(Struct):
    """The Hopper kernel's. They are zero between launches, so calls that share a plan share a stream."""

    tickets: array(I32, 2)  # type: ignore[valid-type]
    arrivals: I32
    """See csrc/merge.cuh."""
    blocks_done: I32


class Header(Struct):
    records: I32
    merges: I32
    """Of split row tiles."""
    merge_rows: I32
    """None of those has more real rows."""
    row_merges: I32
    """These follow. Each is `row_merge_rows` rows of a request that shares a prefix."""
    partial_rows: I32
    """About how many all the merges read."""
    by_head: I32
    """Kernels do best to take the items of this many first records head by head; see stages/head_order.py."""
    decode_records: I32
    """The last records may form the decode queue; see stages/decode_queue.py."""
    decode_workers: I32
    """The first workers start there. Every worker turns to the other queue when its own is empty."""
    shares: I32
    """Request b has a bad entry if any of this many words from `faults_at + b * shares` is not 0."""
    faults_at: I32
    """The word at which that part starts, as these are for the others. Each is a multiple of 4."""
    merges_at: I32
    listed_at: I32
    sources_at: I32
    row_masks_at: I32
    bits_at: I32
    unused: array(I32, 13)  # type: ignore[valid-type]
    counters: Counters
    checker_faults: array(I32, MAX_CHECKERS // 4)  # type: ignore[valid-type]
    """A byte for each checker. If all are 0, so are all the faults."""


class Record(Struct):
    first_step: I32
    steps: I32
    """At least 1, even if no row sees a key."""
    partial: I32
    """The partial row of the tile's first row, or WHOLE."""
    members: I32
    """0, unless the rows are those of a group of so many requests, which share these keys. Then `q_start`
    counts Listed tokens, every tile is unmasked, and faults do not apply: members' own records have them."""

    q_start: I32
    """The request's first token in q."""
    q_len: I32
    first_row: I32
    flagged: I32
    """Whether the request's table is bad: its rows of out and lse are NaN. A fault counts as this too."""

    # The rest is 0 for padding rows, and must be taken for 0 if the request is flagged.
    kv_len: I32
    request: I32
    sink_steps: I32
    gap: I32
    unmasked_start: I32
    """Every real row sees every key of the tiles unmasked_start <= t < unmasked_stop."""
    unmasked_stop: I32
    seen_start: I32
    """No row sees a key outside [0, sink_stop) and [seen_start, seen_stop), which lie within [0, kv_len).
    Without a rule, each key inside is seen by some query of the request, so it is sound and can be loaded."""
    seen_stop: I32
    sink_stop: I32
    merge: I32
    """For the planner alone: the tile's Merge if it is split, or -1."""
    base: I64
    """The request's first table entry, in elements from `entries.data_ptr()`; or, for a varlen table and on
    the gather path, its first slot; or, with `key_indices`, its one token."""


class Merge(Struct):
    """Of a split row tile, whose part p begins at partial row `(first_part + p) * tile_rows`; or a row merge,
    whose part p begins at the partial row that word `sources_at + first_part + p` names.

    A split tile whose rows have merges of their own has a `q_len` of 0.
    """

    q_start: I32
    q_len: I32
    first_row: I32
    first_part: I32
    parts: I32
    # For the planner alone: the tile's number, its place in the queue, and the steps after its first part.
    tile: I32
    place: I32
    tail: I32


class RowMask(Struct):
    """What one token of q sees, window and sink tokens applied. Only batches with a rule have row masks.

    It sees key j if start <= j < stop, or sink_start <= j < sink_stop, or word_start <= j // 32 < word_stop
    and bit j % 32 of word `bits_at + offset + j // 32` is set. All of these lie within the request's keys.
    Padding tokens and those of a flagged request see nothing.
    """

    position: I32
    start: I32
    stop: I32
    sink_start: I32
    sink_stop: I32
    word_start: I32
    word_stop: I32
    offset: I32


class Listed(Struct):
    """A token in a group's list."""

    token: I32
    # For the planner alone: its group, and its place in the list of the group around that, if not negative.
    group: I32
    outer: I32
    unused: I32


class Request(Struct):
    """In the working space. The batch's requests are followed by the padding tokens', and by the groups'."""

    q_start: I32
    q_len: I32
    kv_len: I32
    flagged: I32
    first_tile: I32
    first_step: I32
    """Its groups take the steps before."""
    partial: I32
    distant_stop: I32
    """With `mixed_precision`: where its keys end in the quantised copy, and the next request's start."""
    base: I64
    mask: I64
    """The offset of its block of the mask."""
    members: I32
    """Only a group has this."""
    unused: array(I32, 3)  # type: ignore[valid-type]


class Member(Struct):
    """In the working space: how far a request has come in stages/groups.py."""

    probe: I64
    limit: I32
    """The steps that lie before its first query; 0 if it is to join no more groups."""
    leader: I32
    final_leader: I32
    """Negative if it leaves its mates too early."""
    common: I32
    """The steps in which it agrees with the leader."""
    formed: I32
    """A leader's: the Request of its new group, or 0."""
    tokens_before: I32
    group: I32
    """The Request of its innermost group, or 0."""
    place: I32
    """Of its first token in that group's list."""
    first_row: I32
    """Among all members' rows."""
    unused: I32


class Extent(Struct):
    """In the working space, under a rule: bounds on what one token sees."""

    request: I32
    sink_stop: I32
    """It sees nothing outside [0, sink_stop) and [start, stop)."""
    start: I32
    """FAR and 0 if that range is empty, so that minima and maxima pass over it."""
    stop: I32
    unmasked_start: I32
    """It sees all of this range."""
    unmasked_stop: I32


WHOLE = -1


def words(struct: type[Struct]) -> int:
    return ctypes.sizeof(struct) // 4


def row_merge_rows(group: int, tile_rows: int) -> int:
    """So many of a token's rows lie in one tile, wherever the token is listed."""
    return math.gcd(group, tile_rows)


def partial_slots(workers: int) -> int:
    """No plan has more parts than this, summed over KV heads."""
    return 4 * workers
