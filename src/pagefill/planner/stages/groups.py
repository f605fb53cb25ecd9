"""Finds the groups of requests that begin with the same pages, from the root of their tree downwards.

Each round goes a level deeper. Requests of one group (at first, all) that have the same entry some way past
what they already share are *mates*, and the first of them *leads*. Every entry of each is compared with the
leader's. Those that agree far enough form a new group, which becomes a Request of its own: its queries are a
list of its members' tokens, and its keys the leader's, as far as all agree. Lengths are counted in steps.
"""

from typing import NamedTuple

import triton.language as tl

from pagefill.jit.triton_language import anywhere, constants, jit, jit_apart, low_word_at
from pagefill.kv.spans import FAR
from pagefill.planner.plan_format import MAX_DEPTH
from pagefill.planner.stages.args import (
    LISTED,
    MEMBER,
    REQUEST,
    RUN,
    Args,
    request_at,
    run_of,
    wide,
    words_at,
)
from pagefill.planner.stages.balance import COST

SHARING = constants(
    MIN_KEYS=512,  # nearly every batch shares a chat template, which L2 serves well enough
    ROWS_PER_STEP=16,  # writing and merging the partial results of this many rows takes as long as a step
    ROUNDS=MAX_DEPTH,
)


class Groups(NamedTuple):
    count: tl.tensor
    tiles: tl.tensor
    listed: tl.tensor
    """The tokens in their lists."""
    partials: tl.tensor
    """Those, and each member's own."""


class Mates(NamedTuple):
    """For each request, over its mates and itself."""

    count: tl.tensor
    common: tl.tensor
    tokens: tl.tensor
    tokens_before: tl.tensor


@jit_apart
def find_groups(a: Args, B: tl.constexpr) -> Groups:
    depth = a.tokens * 0
    groups = Groups(depth, depth, depth, depth)
    searching = a.layout.shared_tokens > 0
    while searching:
        write_probes(a, depth == 0, B)
        tl.debug_barrier()
        searching = elect_leaders(a, B)
        if searching:
            tl.debug_barrier()
            compare_entries(a, B)
            tl.debug_barrier()
            drop_early_leavers(a, B)
            tl.debug_barrier()
            groups = form_groups(a, groups, B)
            tl.debug_barrier()
            join_groups(a, B)
            tl.debug_barrier()
            depth += 1
            searching = depth < SHARING.ROUNDS
    return groups


@jit
def member_at(a: Args, b: tl.tensor) -> tl.tensor:
    return words_at(a, a.layout.members_at) + b * MEMBER.WORDS


@jit
def alone(b: tl.tensor) -> tl.tensor:
    """A probe, or a leader, that no other request has."""
    return -1 - b


@jit
def write_probes(a: Args, is_first_round: tl.tensor, B: tl.constexpr) -> None:
    """A probe is a request's group, and its entry for the last key of the shortest level worth having."""
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        request, member, real = request_at(a, b), member_at(a, b), b < a.layout.requests
        q_len, kv_len = tl.load(request + REQUEST.Q_LEN, real, 0), tl.load(request + REQUEST.KV_LEN, real, 0)
        base, stop = (
            tl.load(wide(request + REQUEST.BASE), real),
            tl.load(request + REQUEST.FIRST_STEP, real, 0),
        )
        stop += tl.cdiv(SHARING.MIN_KEYS, a.tile_keys)
        if is_first_round:  # a request of several row tiles already reads its keys for full tiles
            limit = tl.where(q_len * a.group <= a.tile_rows, (kv_len - q_len) // a.tile_keys, 0)
            group = limit * 0
            tl.store(member + MEMBER.LIMIT, limit, real)
            tl.store(member + MEMBER.GROUP, 0, real)
        else:
            limit, group = tl.load(member + MEMBER.LIMIT, real, 0), tl.load(member + MEMBER.GROUP, real, 0)
        index = (stop * a.tile_keys - 1) // a.keys_per_entry
        offset = base + index.to(tl.int64) * a.table.entries.stride
        entry = tl.load(low_word_at(a.table.entries, offset), stop <= limit, 0)
        probe = tl.where(stop <= limit, group.to(tl.int64) << 32 | entry.to(tl.uint32).to(tl.int64), alone(b))
        tl.store(wide(member + MEMBER.PROBE), probe, real)


@jit
def elect_leaders(a: Args, B: tl.constexpr) -> tl.tensor:
    """Returns whether any request has a mate."""
    has_mate = tl.zeros([B.block], tl.int1)
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        real, leader = b < a.layout.requests, b
        mine = tl.load(wide(member_at(a, b) + MEMBER.PROBE), real)
        for others in range(0, first + 1, B.block):
            other = others + tl.arange(0, B.block)
            probes = tl.load(wide(member_at(a, other) + MEMBER.PROBE), other < a.layout.requests)
            for run in range(0, tl.minimum(a.layout.requests - others, B.block), RUN):
                mate = tl.where(run_of(probes, run) == mine, tl.arange(0, RUN)[:, None], FAR)
                leader = tl.minimum(leader, others + run + tl.min(mate, 0))
        tl.store(member_at(a, b) + MEMBER.LEADER, leader, real)
        has_mate |= real & (leader < b)
    return anywhere(has_mate)


@jit
def compare_entries(a: Args, B: tl.constexpr) -> None:
    """How far each request agrees with its leader. Kernels read only an entry's low word, so that counts."""
    LANES: tl.constexpr = 8  # for each request
    IN_FLIGHT: tl.constexpr = 16  # entries of each row, for each lane
    REQUESTS: tl.constexpr = B.block // LANES
    entries = a.table.entries
    step = tl.cast(entries.stride << (entries.data & 1), tl.int32).to(tl.int64)  # in words
    lane, ahead = tl.arange(0, LANES)[:, None, None], LANES * tl.arange(0, IN_FLIGHT)[None, None, :]
    for first in range(0, a.layout.requests, REQUESTS):
        b = tl.minimum(first + tl.arange(0, REQUESTS), a.layout.requests - 1)[None, :, None]
        leader = tl.load(member_at(a, b) + MEMBER.LEADER)
        limit = tl.minimum(
            tl.load(member_at(a, b) + MEMBER.LIMIT), tl.load(member_at(a, leader) + MEMBER.LIMIT)
        )
        start = tl.load(request_at(a, b) + REQUEST.FIRST_STEP) * a.tile_keys // a.keys_per_entry
        stop = tl.where(leader < b, (limit * a.tile_keys - 1) // a.keys_per_entry + 1, start)
        mine = tl.load(wide(request_at(a, b) + REQUEST.BASE))
        theirs = tl.load(wide(request_at(a, leader) + REQUEST.BASE))
        differs_at = tl.full([LANES, REQUESTS, 1], FAR, tl.int32)
        for done in range(0, tl.max(stop - start), LANES * IN_FLIGHT):
            index = start + lane + done
            offset, wanted = index.to(tl.int64) * entries.stride, ahead < stop - index
            own = tl.load(low_word_at(entries, mine + offset) + ahead * step, wanted, 0)
            leaders = tl.load(low_word_at(entries, theirs + offset) + ahead * step, wanted, 0)
            agreed = tl.min(tl.where(own != leaders, ahead, FAR), 2, keep_dims=True)
            differs_at = tl.minimum(differs_at, tl.where(agreed < FAR, index + agreed, FAR))
        keys = tl.min(differs_at, 0, keep_dims=True).to(tl.int64) * a.keys_per_entry
        common = tl.minimum(keys, FAR).to(tl.int32) // a.tile_keys
        tl.store(member_at(a, b) + MEMBER.COMMON, tl.minimum(common, limit))


@jit
def drop_early_leavers(a: Args, B: tl.constexpr) -> None:
    """Where three quarters go on together, the rest would only cut them short. They try again next round."""
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        member, real = member_at(a, b), b < a.layout.requests
        leader, common = tl.load(member + MEMBER.LEADER, real), tl.load(member + MEMBER.COMMON, real)
        balance = b * 0  # the mates that go further, less three times the others
        for others in range(0, a.layout.requests, B.block):
            other = others + tl.arange(0, B.block)
            exists = other < a.layout.requests
            leaders = tl.load(member_at(a, other) + MEMBER.LEADER, exists, -1)
            commons = tl.load(member_at(a, other) + MEMBER.COMMON, exists)
            for run in range(0, tl.minimum(a.layout.requests - others, B.block), RUN):
                weight = tl.where(run_of(commons, run) > common, 1, -3)
                balance += tl.sum(tl.where(run_of(leaders, run) == leader, weight, 0), 0)
        steps = common - tl.load(request_at(a, b) + REQUEST.FIRST_STEP, real)
        stays = (steps >= tl.cdiv(SHARING.MIN_KEYS, a.tile_keys)) & (balance < 0)
        tl.store(member + MEMBER.FINAL_LEADER, tl.where(stays, leader, alone(b)), real)


@jit
def survey_mates(a: Args, b: tl.tensor, B: tl.constexpr) -> Mates:
    leader = tl.load(member_at(a, b) + MEMBER.FINAL_LEADER, b < a.layout.requests)
    count, common, tokens, before = b * 0, b * 0 + FAR, b * 0, b * 0
    for others in range(0, a.layout.requests, B.block):
        other = others + tl.arange(0, B.block)
        exists = other < a.layout.requests
        leaders = tl.load(member_at(a, other) + MEMBER.FINAL_LEADER, exists, FAR)
        commons = tl.load(member_at(a, other) + MEMBER.COMMON, exists)
        q_lens = tl.load(request_at(a, other) + REQUEST.Q_LEN, exists)
        for run in range(0, tl.minimum(a.layout.requests - others, B.block), RUN):
            is_mate = run_of(leaders, run) == leader
            their_tokens = tl.where(is_mate, run_of(q_lens, run), 0)
            count += tl.sum(is_mate.to(tl.int32), 0)
            common = tl.minimum(common, tl.min(tl.where(is_mate, run_of(commons, run), FAR), 0))
            tokens += tl.sum(their_tokens, 0)
            before += tl.sum(tl.where(tl.arange(0, RUN)[:, None] < b - others - run, their_tokens, 0), 0)
    return Mates(count, common, tokens, before)


@jit
def form_groups(a: Args, groups: Groups, B: tl.constexpr) -> Groups:
    """Each leader writes its group's Request, if the group pays and there is room for it."""
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        request, member, real = request_at(a, b), member_at(a, b), b < a.layout.requests
        mates = survey_mates(a, b, B)
        start, rows = tl.load(request + REQUEST.FIRST_STEP, real, 0), mates.tokens * a.group
        tiles = tl.cdiv(rows, a.tile_rows)
        saved = (mates.count - tiles).to(tl.int64) * (mates.common - start)
        pays = real & (mates.tokens_before == 0) & (mates.count > 1)
        pays &= saved >= tiles * COST.ITEM + rows // SHARING.ROWS_PER_STEP

        tiles, tokens = tl.where(pays, tiles, 0), tl.where(pays, mates.tokens, 0)
        partials = tl.where(start == 0, 2 * tokens, tokens)
        tile_stop = groups.tiles + tl.cumsum(tiles, 0)
        formed = pays & (tile_stop <= a.layout.shared_tiles)
        formed &= groups.partials + tl.cumsum(partials, 0) <= a.layout.shared_tokens
        number = a.layout.requests + groups.count + tl.cumsum(formed.to(tl.int32), 0)
        group, listed = request_at(a, number), groups.listed + tl.cumsum(tokens, 0) - tokens
        tl.store(group + REQUEST.Q_START, listed, formed)
        tl.store(group + REQUEST.Q_LEN, tokens, formed)
        tl.store(group + REQUEST.KV_LEN, mates.common * a.tile_keys, formed)
        tl.store(group + REQUEST.FLAGGED, 0, formed)
        tl.store(group + REQUEST.MEMBERS, mates.count, formed)
        tl.store(group + REQUEST.FIRST_TILE, a.layout.tiles + tile_stop - tiles, formed)
        tl.store(group + REQUEST.FIRST_STEP, start, formed)
        tl.store(group + REQUEST.PARTIAL, a.layout.parts * a.tile_rows + listed * a.group, formed)
        tl.store(wide(group + REQUEST.BASE), tl.load(wide(request + REQUEST.BASE), formed), formed)
        tl.store(member + MEMBER.FORMED, tl.where(formed, number, 0), real)
        tl.store(member + MEMBER.TOKENS_BEFORE, mates.tokens_before, real)
        groups = Groups(
            groups.count + tl.sum(formed.to(tl.int32), 0),
            groups.tiles + tl.sum(tl.where(formed, tiles, 0), 0),
            groups.listed + tl.sum(tl.where(formed, tokens, 0), 0),
            groups.partials + tl.sum(tl.where(formed, partials, 0), 0),
        )
    return groups


@jit
def join_groups(a: Args, B: tl.constexpr) -> None:
    """Members list their tokens, and skip their group's keys. Those whose group did not form give up."""
    for first in range(0, a.layout.requests, B.block):
        b = first + tl.arange(0, B.block)
        request, member, real = request_at(a, b), member_at(a, b), b < a.layout.requests
        leader = tl.load(member + MEMBER.FINAL_LEADER, real, -1)
        stayed = leader >= 0
        number = tl.load(member_at(a, leader) + MEMBER.FORMED, stayed, 0)
        group, joins = request_at(a, number), number > 0
        place = tl.load(group + REQUEST.Q_START, joins) + tl.load(member + MEMBER.TOKENS_BEFORE, joins)
        outer = tl.load(member + MEMBER.PLACE, tl.load(member + MEMBER.GROUP, joins, 0) > 0, -FAR)
        q_start, q_len = tl.load(request + REQUEST.Q_START, joins), tl.load(request + REQUEST.Q_LEN, joins, 0)
        for i in range(tl.max(q_len, 0)):
            listed = words_at(a, a.layout.listed_at) + (place + i) * LISTED.WORDS
            tl.store(listed + LISTED.TOKEN, q_start + i, i < q_len)
            tl.store(listed + LISTED.GROUP, number, i < q_len)
            tl.store(listed + LISTED.OUTER, outer + i, i < q_len)
        tl.debug_barrier()
        tl.store(request + REQUEST.FIRST_STEP, tl.load(group + REQUEST.KV_LEN, joins) // a.tile_keys, joins)
        tl.store(member + MEMBER.GROUP, number, joins)
        tl.store(member + MEMBER.PLACE, place, joins)
        tl.store(member + MEMBER.LIMIT, 0, stayed & ~joins)
