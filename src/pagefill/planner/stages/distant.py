"""With `mixed_precision`: which keys are distant. Two plans divide the keys by this one rule.

A long request's keys from `first_key` on are quantised, into a copy that holds such requests end to end. One
plan takes from there, for each row tile, the keys that are far behind all its rows. Those need no mask. The
other takes the rest from the cache: the first keys and the nearest, as with sink tokens and a window.
"""

import triton.language as tl

from pagefill.jit.triton_language import jit, read
from pagefill.kv.spans import key_span
from pagefill.planner.stages.args import REQUEST, Args, request_at
from pagefill.planner.stages.decode_queue import SHARE
from pagefill.spec import mixed_precision

NEAREST_KEYS = tl.constexpr(mixed_precision.NEAREST_KEYS)
TILE_ROWS = tl.constexpr(128)
"""For weighing a batch's work. The two plans must agree, though their tiles differ."""


@jit
def has_many_decodes(a: Args, B: tl.constexpr) -> tl.tensor:
    """Whether they would have a decode queue. Running beside a prefill then gains more than 8 bits would."""
    decodes, total = tl.zeros([B.block], tl.int64), tl.zeros([B.block], tl.int64)
    for first in range(0, a.table.requests, B.block):
        b = first + tl.arange(0, B.block)
        real = b < a.table.requests
        q_len = read(a.table.cu_seqlens_q, b + 1, real) - read(a.table.cu_seqlens_q, b, real)
        _, kv_len, _, sound = key_span(a.table, b, real)
        tiles = tl.cdiv(q_len.to(tl.int64) * a.group, TILE_ROWS)
        work = tl.where(real & sound, tiles * tl.maximum(kv_len - q_len // 2, 0), 0)
        decodes += tl.where(tiles == 1, work, 0)
        total += work
    return tl.sum(decodes, 0) * SHARE.DECODES >= tl.sum(total, 0)


@jit
def distant_from(a: Args, position: tl.tensor) -> tl.tensor:
    """How many keys are distant from a query there."""
    return tl.maximum(position + 1 - NEAREST_KEYS - a.distant.first_key, 0) // a.distant.keys * a.distant.keys


@jit
def keys_to_quantise(a: Args, q_len: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    rows, keys = q_len.to(tl.int64) * a.group, kv_len.to(tl.int64) - q_len // 2
    pays = (keys > 0) & (a.distant.key_cost * keys + a.distant.row_cost * rows < rows * keys)
    return tl.where(pays, distant_from(a, kv_len - 1), 0)


@jit
def distant_keys(
    a: Args, b: tl.tensor, prefix: tl.tensor, first_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of a row tile of request `b`: where they start in the copy, and how many they are."""
    real = b < a.layout.requests
    start = tl.load(request_at(a, b - 1) + REQUEST.DISTANT_STOP, real & (b > 0), 0)
    stop = tl.load(request_at(a, b) + REQUEST.DISTANT_STOP, real, 0)
    position = prefix + first_row // a.distant.rows * a.distant.rows // a.group
    return start, tl.minimum(distant_from(a, position), stop - start)
