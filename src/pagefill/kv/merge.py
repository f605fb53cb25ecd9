"""Joins the results of attention over disjoint sets of keys."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pagefill.jit.structs import I32, Floats, Struct, make_struct
from pagefill.jit.tensors import Numbers, Rows, numbers, rows
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import TYPES, jit, number_at, pointer, row_at
from pagefill.kv.addressing import power_of_two
from pagefill.spec.memory import alignment

_TILE_ELEMENTS = 2048


class _Build(NamedTuple):
    part_type: tl.dtype
    out_type: tl.dtype
    alignment: int
    out_alignment: int
    heads: int
    size: int
    padded: int
    tile: int


@functools.cache
def _args(count: int) -> Any:
    parts = make_struct("Parts", {f"part{number}": Rows for number in range(count)})
    return make_struct("Args", {"parts": parts, "lses": Numbers, "out": Rows, "lse": Floats, "tokens": I32})


def merge(outs: Sequence[torch.Tensor], lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """As `on_cpu.merge`."""
    tokens, heads, size = out.shape
    padded, unit, out_unit = power_of_two(size), alignment(*outs), alignment(out)
    tile = min(max(_TILE_ELEMENTS // padded, 1), 128)
    build = _Build(TYPES[outs[0].dtype], TYPES[out.dtype], unit, out_unit, heads, size, padded, tile)
    parts = tuple(rows(part, unit) for part in outs)
    a = _args(len(outs))(parts, numbers(lses), rows(out, out_unit), lse.data_ptr(), tokens)
    variant(merge_lines, build, type(a))(out.get_device(), -(-tokens * heads // tile), a)


@jit
def merge_lines(a: Struct, B: tl.constexpr) -> None:
    """A program joins `B.tile` lines, where a line is one head of one token."""
    line = tl.program_id(0).to(tl.int64) * B.tile + tl.arange(0, B.tile)[:, None]
    token, head, channel = line // B.heads, line % B.heads, tl.arange(0, B.padded)[None, :]
    real = token < a.tokens

    max_lse = tl.full([B.tile, 1], -math.inf, tl.float32)
    for part in tl.static_range(len(a.parts)):
        max_lse = tl.maximum(max_lse, tl.load(number_at(a.lses, part, token, head), real, 0.0))
    max_lse = tl.where(max_lse == -math.inf, 0.0, max_lse)

    total = tl.zeros([B.tile, 1], tl.float32)
    joined = tl.zeros([B.tile, B.padded], tl.float32)
    for part in tl.static_range(len(a.parts)):
        lse = tl.load(number_at(a.lses, part, token, head), real, -math.inf)
        source = row_at(a.parts[part], token, head, B.part_type, B.alignment) + channel
        weight = tl.exp(lse - max_lse)
        joined += weight * tl.load(source, (lse != -math.inf) & (channel < B.size), 0.0).to(tl.float32)
        total += weight

    target = row_at(a.out, token, head, B.out_type, B.out_alignment) + channel
    tl.store(target, joined / tl.where(total == 0, 1.0, total), real & (channel < B.size))
    tl.store(pointer(a.lse, tl.float32, 4) + line, max_lse + tl.log(total), real)
