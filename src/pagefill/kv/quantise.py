"""Quantises a layer's queries and distant keys for `mixed_precision`, from any cache layout.

For each long request and KV head, a sample gives K's mean, and a `balance` by channel that evens out the
sizes of q and K, as in SmoothQuant. Neither changes q . k, so a poor sample costs precision and no more:

    q . k = (q * balance) . ((k - mean) / balance) + q . mean

The two factors go to INT8, with a scale for each query row and each block of keys. V goes to e4m3 with a
scale for each block, and is laid out as in transpose_v.py. A row or block with NaN or inf gets such a scale.

The plan says which requests are long, and where their keys go.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import F32, I32, Bytes, Floats, Struct, Words
from pagefill.jit.tensors import Pool, Rows, rows
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import TYPES, jit, pointer, row_at, word_offsets
from pagefill.kv.addressing import Side, addresses, side_of
from pagefill.kv.spans import TableArgs, key_slot, table_args
from pagefill.kv.transpose_v import key_of_byte
from pagefill.planner import plan_format
from pagefill.planner.stages.args import last_at_most
from pagefill.spec import mixed_precision
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.table import Table

REQUEST = word_offsets(plan_format.Request)
BLOCK = tl.constexpr(mixed_precision.BLOCK_KEYS)
_PROGRAMS_PER_SM = 8
_MAX_REGISTERS = 128
"""So that an SM has 16 warps, of which some load while others convert."""


class Quantised(NamedTuple):
    q: torch.Tensor
    """int8 `[T, Hq, D]`"""
    k: torch.Tensor
    """int8 `[keys, H, D]`"""
    v: torch.Tensor
    """The bytes of e4m3 `[keys / 16, H, D, 16]`."""
    q_scales: torch.Tensor
    """`[T, Hq, 2]`: the scale, and q . mean."""
    kv_scales: torch.Tensor
    """`[blocks, H, 2, 4]`: K's and V's, each first in the 16 bytes that TMA moves at least."""
    channels: torch.Tensor
    """`[B, H, 2, D]`: the mean and the balance."""


class _Args(Struct):
    table: TableArgs
    q: Rows
    k: Pool
    v: Pool
    q_out: Bytes
    k_out: Bytes
    v_out: Bytes
    q_scales: Floats
    kv_scales: Floats
    channels: Floats
    requests: Words
    first_key: I32
    keys_per_entry: I32
    limit: I32
    """A good entry is below this."""
    sign: F32


class _Build(NamedTuple):
    k: Side
    v: Side
    dtype: tl.dtype
    q_alignment: int
    heads: int
    group: int


class _Request(NamedTuple):
    q_start: tl.tensor
    q_len: tl.tensor
    base: tl.tensor
    start: tl.tensor
    """Of its distant keys in the copy."""
    keys: tl.tensor


def shapes(
    problem: Problem, requests: int, tokens: int, keys: int
) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Of a Quantised's tensors."""
    heads, size = problem.cache.heads, problem.cache.head_size
    return [
        (torch.int8, (tokens, problem.q_heads, size)),
        (torch.int8, (keys, heads, size)),
        (torch.int8, (keys // 16, heads, size, 16)),
        (torch.float32, (tokens, problem.q_heads, 2)),
        (torch.float32, (keys // mixed_precision.BLOCK_KEYS, heads, 2, 4)),
        (torch.float32, (requests, heads, 2, size)),
    ]


def quantise(
    problem: Problem,
    table: Table,
    requests: int,
    first_key: int,
    operands: Operands,
    sign: float,
    out: Quantised,
    multiprocessors: int,
) -> None:
    """`requests` is the address of the plan's. q is multiplied by `sign`."""
    cache, q = problem.cache, operands.q
    (k_side, k), (v_side, v) = side_of(cache, operands.k, is_v=False), side_of(cache, operands.v, is_v=True)
    unit, keys_per_entry = problem.alignment, table.keys_per_entry(cache.page_size)
    build = _Build(k_side, v_side, TYPES[q.dtype], unit, cache.heads, problem.group)
    a = _Args(
        table_args(table, cache.pages, cache.page_size), rows(q, unit), k, v, *(x.data_ptr() for x in out),
        requests, first_key, keys_per_entry, cache.slots // keys_per_entry, sign,
    )  # fmt: skip
    device, programs = q.get_device(), _PROGRAMS_PER_SM * multiprocessors
    warps = max(cache.head_size // 16, 8)  # with 4, a block's addresses spill
    variant(sample_channels, build, num_warps=warps)(device, min(table.requests * cache.heads, programs), a)
    variant(quantise_blocks, build, num_warps=warps, maxnreg=_MAX_REGISTERS)(device, programs, a)


@jit
def sample_channels(a: _Args, B: tl.constexpr) -> None:
    """From a block's worth of a request's distant keys, and of its rows, evenly spread."""
    sample = tl.arange(0, BLOCK)[:, None]
    for task in range(tl.program_id(0), a.table.requests * B.heads, tl.num_programs(0)):
        b, head = _split(task, B)
        request = _request_at(a, b)
        if request.keys > 0:
            k = _ordinary(_load_keys(a, a.k, request, sample * (request.keys // BLOCK), head, B.k, B))
            token = request.q_start + (sample.to(tl.int64) * request.q_len // BLOCK).to(tl.int32)
            q = _ordinary(_load_queries(a, token, head * B.group + sample % B.group, B))
            mean = tl.sum(k, 0) / BLOCK
            balance = tl.sqrt(tl.sqrt(_relative_power(k - mean[None, :]) / _relative_power(q)))
            channels = _channels_at(a, b, head, B)
            tl.store(channels, mean[None, :])
            tl.store(channels + B.k.size, balance[None, :])


@jit
def _split(task: tl.tensor, B: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Neighbouring tasks take the heads of one request or block."""
    return tl.cast(task // B.heads, tl.int32), tl.cast(task % B.heads, tl.int32)


@jit
def _ordinary(x: tl.tensor) -> tl.tensor:
    """A sample leaves out what is NaN or huge, which then harms only its own row or block."""
    x = x.to(tl.float32)
    return tl.where(tl.abs(x) < 2.0**50, x, 0.0)


@jit
def _relative_power(x: tl.tensor) -> tl.tensor:
    """Each channel's mean square, over that of all. The floor is for one that is idle only in the sample."""
    power = tl.sum(x * x, 0)
    return power / (tl.sum(power, 0) / x.shape[1] + 2.0**-100) + 2.0**-12


@jit
def quantise_blocks(a: _Args, B: tl.constexpr) -> None:
    """The programs share out the blocks of keys, and then each long request's blocks of rows."""
    count, stops = a.table.requests, pointer(a.requests, tl.int32, 16) + REQUEST.DISTANT_STOP
    tasks = tl.load(stops + (count - 1) * REQUEST.WORDS) // BLOCK * B.heads
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        block, head = _split(task, B)
        b = last_at_most(stops - REQUEST.WORDS, REQUEST.WORDS, block * BLOCK, count * 0, count, count - 1)
        _quantise_keys(a, b, block, head, B)

    done = tasks * 0
    while done < tasks // B.heads * BLOCK:
        b = last_at_most(stops - REQUEST.WORDS, REQUEST.WORDS, done, count * 0, count, count - 1)
        request = _request_at(a, b)
        own = tl.cdiv(request.q_len * B.group, BLOCK) * B.heads
        # Each request's blocks begin at another program.
        first = (tl.num_programs(0) - 1 - tl.program_id(0) + request.q_start) % tl.num_programs(0)
        for task in range(first, own, tl.num_programs(0)):
            block, head = _split(task, B)
            _quantise_queries(a, b, request, block, head, B)
        done += request.keys


@jit
def _quantise_keys(a: _Args, b: tl.tensor, block: tl.tensor, head: tl.tensor, B: tl.constexpr) -> None:
    SIZE: tl.constexpr = B.k.size
    request, place, channel = _request_at(a, b), tl.arange(0, BLOCK)[:, None], tl.arange(0, SIZE)
    first, block = block * BLOCK - request.start, block.to(tl.int64)
    k = _load_keys(a, a.k, request, first + place, head, B.k, B)
    v = _load_keys(a, a.v, request, first + place // 16 * 16 + key_of_byte(place % 16), head, B.v, B)
    scales = pointer(a.kv_scales, tl.float32, 16) + (block * B.heads + head) * 8

    channels = _channels_at(a, b, head, B)
    k = (k.to(tl.float32) - tl.load(channels)) * (1 / tl.load(channels + SIZE))
    k_scale = _scale(tl.max(_size_bits(k)), 127)
    k_out = pointer(a.k_out, tl.int8, 16) + (block * BLOCK * B.heads + head) * SIZE
    tl.store(k_out + place * (B.heads * SIZE) + channel[None, :], _to_int8(k * (1 / k_scale)))
    tl.store(scales, k_scale)

    v = v.to(tl.float32)
    v_scale = _scale(tl.max(_size_bits(v)), 448)
    v = (v * (1 / v_scale)).to(tl.float8e4nv).to(tl.int8, bitcast=True)
    group, byte = tl.arange(0, BLOCK // 16)[:, None, None], tl.arange(0, 16)[None, None, :]
    v_out = pointer(a.v_out, tl.int8, 16) + (block * (BLOCK // 16) * B.heads + head) * (SIZE * 16)
    v_out += (group * (B.heads * SIZE) + channel[None, :, None]) * 16 + byte
    tl.store(v_out, v.reshape(BLOCK // 16, 16, SIZE).permute(0, 2, 1))
    tl.store(scales + 4, v_scale)


@jit
def _quantise_queries(
    a: _Args, b: tl.tensor, request: _Request, block: tl.tensor, head: tl.tensor, B: tl.constexpr
) -> None:
    row = tl.minimum(block * BLOCK + tl.arange(0, BLOCK)[:, None], request.q_len * B.group - 1)
    token, q_head = request.q_start + row // B.group, head * B.group + row % B.group
    q, channels = _load_queries(a, token, q_head, B).to(tl.float32) * a.sign, _channels_at(a, b, head, B)
    offset = tl.sum(q * tl.load(channels), 1, keep_dims=True)
    q *= tl.load(channels + B.k.size)
    scale = _scale(tl.max(_size_bits(q), 1, keep_dims=True), 127)

    line = token.to(tl.int64) * (B.heads * B.group) + q_head
    q_out = pointer(a.q_out, tl.int8, 16) + line * B.k.size + tl.arange(0, B.k.size)[None, :]
    tl.store(q_out, _to_int8(q * (1 / scale)))
    tl.store(pointer(a.q_scales, tl.float32, 16) + 2 * line, scale)
    tl.store(pointer(a.q_scales, tl.float32, 16) + 2 * line + 1, offset)


@jit
def _request_at(a: _Args, b: tl.tensor) -> _Request:
    request = pointer(a.requests, tl.int32, 16) + b * REQUEST.WORDS
    start = tl.load(request - REQUEST.WORDS + REQUEST.DISTANT_STOP, b > 0, 0)
    base = tl.load((request + REQUEST.BASE).to(tl.pointer_type(tl.int64)))
    q_start, q_len = tl.load(request + REQUEST.Q_START), tl.load(request + REQUEST.Q_LEN)
    return _Request(q_start, q_len, base, start, tl.load(request + REQUEST.DISTANT_STOP) - start)


@jit
def _channels_at(a: _Args, b: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tl.tensor:
    start = (b.to(tl.int64) * B.heads + head) * 2 * B.k.size
    return pointer(a.channels, tl.float32, 16) + start + tl.arange(0, B.k.size)[None, :]


@jit
def _load_keys(
    a: _Args,
    pool: Pool,
    request: _Request,
    key: tl.tensor,
    head: tl.tensor,
    SIDE: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """`[keys, channels]`. A bad entry gives zeros, and the plan makes its request's rows NaN."""
    slot = key_slot(a.table, request.base, a.first_key + key, key >= 0, a.keys_per_entry, a.limit)
    bits = tl.load(addresses(pool, slot, head, tl.arange(0, SIDE.size)[None, :], SIDE), slot >= 0, 0)
    return bits.to(B.dtype, bitcast=True)


@jit
def _load_queries(a: _Args, token: tl.tensor, q_head: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return tl.load(row_at(a.q, token, q_head, B.dtype, B.q_alignment) + tl.arange(0, B.k.size)[None, :])


@jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """These are in the order of `abs(x)`, with NaN the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@jit
def _scale(size_bits: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """It takes that size to `LARGEST`, and is never so small that it has no reciprocal."""
    return tl.maximum(size_bits, 27 << 23).to(tl.float32, bitcast=True) / LARGEST


@jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    """The sum has the nearest integer in its low bits."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
