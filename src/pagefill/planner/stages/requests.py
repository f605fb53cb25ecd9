"""Checks all that a table says of each request, short of its entries. Later stages trust what this writes."""

import triton.language as tl

from pagefill.jit.triton_language import anywhere, jit, read
from pagefill.kv.spans import key_span
from pagefill.planner.stages.args import REQUEST, RULE, WHOLE, Args, request_at, wide
from pagefill.planner.stages.distant import has_many_decodes, keys_to_quantise


@jit
def describe_requests(a: Args, B: tl.constexpr) -> None:
    count = a.table.requests
    disordered = tl.zeros([B.block], tl.int1)
    mask_so_far, distant_so_far = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    if B.mixed_precision:
        stays_exact = has_many_decodes(a, B)
    for first in range(0, count + 1, B.block):
        b = first + tl.arange(0, B.block)
        request, kept = request_at(a, b), b <= count
        q_start = read(a.table.cu_seqlens_q, b, kept)
        q_stop = tl.where(b < count, read(a.table.cu_seqlens_q, b + 1, b < count), a.tokens)
        base, kv_len, measured, sound = key_span(a.table, b, b < count)
        disordered |= (q_start > q_stop) | ((b == 0) & (q_start != 0))
        q_len = q_stop - q_start
        real = (b < count) & (q_len > 0)

        if B.ruled:
            # A block of unknown size hides where the later ones start, so it counts as overrunning the mask.
            block = tl.where(measured, q_len * kv_len, a.rule.length + 1)
            block = tl.where(a.rule.kind == RULE.TREE_MASK, q_len * q_len, block)
            block = tl.where(real, tl.minimum(block, a.rule.length + 1), 0)
            mask_stop = mask_so_far + tl.cumsum(block, 0)
            mask_so_far += tl.sum(block, 0)
            sound &= tl.where(a.rule.kind == RULE.KEY_RANGES, q_stop, mask_stop) <= a.rule.length
            tl.store(wide(request + REQUEST.MASK), mask_stop - block, kept)
        if a.packed.data != 0:
            gathered = real & (kv_len > 0)
            base, stop = read(a.packed, b, gathered), read(a.packed, b + 1, gathered)
            sound &= ~gathered | (base >= 0) & (base <= stop) & (stop <= a.capacity) & (kv_len <= stop - base)

        kv_len = tl.where(real & sound, kv_len, 0)
        if B.mixed_precision:
            distant = tl.where(stays_exact, 0, keys_to_quantise(a, q_len, kv_len))
            distant_stop = tl.minimum(distant_so_far + tl.cumsum(distant, 0), a.distant.capacity)
            distant_so_far += tl.sum(distant, 0)
            tl.store(request + REQUEST.DISTANT_STOP, distant_stop, kept)

        write_request(a, b, q_start, q_len, kv_len, real & ~sound, base)

    if anywhere(disordered):
        tl.debug_barrier()
        describe_tokens(a, a.tokens * 0, a.tokens >= 0, B)


@jit
def describe_indexed_tokens(a: Args, B: tl.constexpr) -> None:
    """With `key_indices`, the table only says how many tokens are real."""
    count, bounds = a.table.requests, a.table.cu_seqlens_q
    disordered = tl.zeros([B.block], tl.int1)
    for first in range(0, count + 1, B.block):
        b = first + tl.arange(0, B.block)
        q_start = read(bounds, b, b <= count)
        q_stop = tl.where(b < count, read(bounds, b + 1, b < count), a.tokens)
        disordered |= (q_start > q_stop) | ((b == 0) & (q_start != 0))
    flagged = anywhere(disordered)
    describe_tokens(a, read(bounds, count, ~flagged).to(tl.int32), flagged, B)


@jit
def describe_tokens(a: Args, real: tl.tensor, flagged: tl.tensor, B: tl.constexpr) -> None:
    """Each of the first `real` tokens is a request, and the rest are padding."""
    for first in range(0, a.layout.requests + 1, B.block):
        b = first + tl.arange(0, B.block)
        q_len = tl.where(b == a.layout.requests, a.tokens - real, (b < real).to(tl.int32))
        kv_len = tl.where(b < real, a.key_indices, 0)
        write_request(a, b, tl.minimum(b, real), q_len, kv_len, flagged & (q_len > 0), b)
        if B.mixed_precision:
            tl.store(request_at(a, b) + REQUEST.DISTANT_STOP, 0, b <= a.layout.requests)


@jit
def write_request(
    a: Args,
    b: tl.tensor,
    q_start: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    flagged: tl.tensor,
    base: tl.tensor,
) -> None:
    request, kept = request_at(a, b), b <= a.layout.requests
    tl.store(request + REQUEST.Q_START, q_start, kept)
    tl.store(request + REQUEST.Q_LEN, q_len, kept)
    tl.store(request + REQUEST.KV_LEN, kv_len, kept)
    tl.store(request + REQUEST.FLAGGED, flagged.to(tl.int32), kept)
    tl.store(request + REQUEST.FIRST_TILE, q_start.to(tl.int32) * a.group // a.tile_rows + b, kept)
    tl.store(request + REQUEST.FIRST_STEP, 0, kept)
    tl.store(request + REQUEST.PARTIAL, WHOLE, kept)
    tl.store(wide(request + REQUEST.BASE), base, kept)
