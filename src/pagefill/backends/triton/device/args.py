"""A launch's arguments. Tensors come as addresses, so every build has one signature."""

from typing import Any, NamedTuple

import triton.language as tl

from pagefill.backends.triton.build import Build
from pagefill.jit.triton_language import inline


class Rows(NamedTuple):
    """q or out. Its steps, and a pool's, are in units of the build's alignment, so accesses can be wide."""

    at: Any
    token: Any
    head: Any


class Pool(NamedTuple):
    at: Any
    page: Any
    row: Any
    head: Any


class Entries(NamedTuple):
    at: Any
    size: Any
    """In bytes, like `step`. Only an entry's low 32 bits are read."""
    step: Any


class Numbers(NamedTuple):
    """An fp32 view of rank 3 at most, with its strides."""

    at: Any
    outer: Any
    middle: Any
    inner: Any


class Args(NamedTuple):
    q: Rows
    out: Rows
    k: Pool
    v: Pool
    entries: Entries
    plan: Any
    partial_lse: Any
    partial_out: Any
    lse: Any
    """0 if it is not wanted."""
    sink_logits: Any
    slopes: Numbers
    q_scale: Numbers
    k_scale: Numbers
    v_scale: Numbers
    heads: Any
    pages: Any
    left: Any
    right: Any
    sink_tokens: Any
    score_factor: Any
    """From Q K^T to scores in base 2 or, with a cap, to the argument of tanh."""
    cap_factor: Any
    value_factor: Any


SIGNATURE = Args._make(
    [
        *[Rows("i64", "i64", "i64")] * 2,
        *[Pool("i64", "i64", "i64", "i64")] * 2,
        Entries("i64", "i64", "u32"),
        *["i64"] * 5,
        *[Numbers("i64", "i64", "i64", "i64")] * 4,
        *["i32"] * 5,
        *["fp32"] * 3,
    ]
)


class MergeBuild(NamedTuple):
    """The part of a build that the merge depends on. Many builds share it."""

    out_type: tl.dtype
    out_alignment: int
    value_size: int
    value_width: int
    group: int
    tile_rows: int

    @classmethod
    def of(cls, build: Build) -> "MergeBuild":
        width = build.value_width * build.slices
        padded = 1 << (width - 1).bit_length()
        return cls(
            build.out_type, build.out_alignment, build.value_size, padded, build.group, build.tile_rows
        )


@inline
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(TYPE)), ALIGNMENT)


@inline
def stride(step: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """A step, in elements."""
    return step * max(ALIGNMENT * 8 // TYPE.primitive_bitwidth, 1)


@inline
def number_at(numbers: Numbers, middle: tl.tensor, inner: tl.tensor) -> tl.tensor:
    offset = tl.cast(middle, tl.int64) * numbers.middle + inner.to(tl.int64) * numbers.inner
    return pointer(numbers.at, tl.float32, 4) + offset
