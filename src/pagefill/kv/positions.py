"""The position or the slot of each new token, from any table form, in one kernel."""

from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, I64, Struct
from pagefill.jit.tensors import Column, column
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import anywhere, jit, overlap, pointer, read, read_flags
from pagefill.kv.spans import TableArgs, key_slot, key_span, table_args
from pagefill.spec.limits import MAX_SLOTS
from pagefill.spec.table import Table


class _Args(Struct):
    table: TableArgs
    out: I64
    tree: Column
    tree_size: I64
    """-1 without a tree mask."""
    tokens: I32
    as_slots: I32
    keys_per_entry: I32
    limit: I32
    """A good entry is below this."""


class _Build(NamedTuple):
    tokens: int = 32
    width: int = 128
    """The requests, or the flags of a tree mask's row, that are read at once."""


def locate_tokens(table: Table, page_size: int, as_slots: bool, out: torch.Tensor) -> None:
    """As `on_cpu.locate_tokens`."""
    build, keys_per_entry = _Build(), table.keys_per_entry(page_size)
    pages = MAX_SLOTS // page_size
    tree = table.rule_data if table.rule == "tree_mask" else None
    a = _Args(
        table_args(table, pages, page_size), out.data_ptr(), column(tree), -1 if tree is None else len(tree),
        len(out), as_slots, keys_per_entry, pages * page_size // keys_per_entry,
    )  # fmt: skip
    variant(find_places, build)(out.get_device(), -(-a.tokens // build.tokens), a)


@jit
def find_places(a: _Args, B: tl.constexpr, PDL: tl.constexpr) -> None:
    overlap(PDL)
    token = tl.program_id(0) * B.tokens + tl.arange(0, B.tokens)
    request, tree_start, in_order = _requests_of(a, token, B)
    real = in_order & (request < a.table.requests)
    q_start = read(a.table.cu_seqlens_q, request, real)
    q_len = read(a.table.cu_seqlens_q, request + 1, real) - q_start
    span = key_span(a.table, request, real)
    good = span.sound & ((a.tree_size < 0) | (tree_start + q_len * q_len <= a.tree_size))

    prefix, index = span.length - q_len, token - q_start
    place = prefix + index
    if a.as_slots != 0:
        place = key_slot(a.table, span.base, place, good & (place >= 0), a.keys_per_entry, a.limit)
        place = place.to(tl.int64)
    elif a.tree_size >= 0:
        place = prefix + _count_flags(a, tree_start + index * q_len, tl.where(good, q_len, 0), B) - 1
    tl.store(pointer(a.out, tl.int64, 8) + token, tl.where(good & (place >= 0), place, -1), token < a.tokens)


@jit
def _requests_of(a: _Args, token: tl.tensor, B: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's request, where that request's block of a tree mask starts, and if the bounds are good."""
    request, tree_start = tl.zeros([B.tokens], tl.int32), tl.zeros([B.tokens], tl.int64)
    disordered = tl.zeros([B.width], tl.int1)
    for first in range(0, a.table.requests, B.width):
        b = first + tl.arange(0, B.width)
        real = b < a.table.requests
        start, stop = read(a.table.cu_seqlens_q, b, real), read(a.table.cu_seqlens_q, b + 1, real)
        disordered |= (start > stop) | (stop > a.tokens) | ((b == 0) & (start != 0))
        before = real[None, :] & (stop[None, :] <= token[:, None])
        request += tl.sum(before.to(tl.int32), 1)
        tree_start += tl.sum(tl.where(before, ((stop - start) * (stop - start))[None, :], 0), 1)
    return request, tree_start, ~anywhere(disordered)


@jit
def _count_flags(a: _Args, start: tl.tensor, length: tl.tensor, B: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(length)
    for first in range(0, tl.max(length, 0), B.width):
        index = first + tl.arange(0, B.width)[None, :]
        total += tl.sum(read_flags(a.tree, start[:, None] + index, index < length[:, None]).to(tl.int32), 1)
    return total
