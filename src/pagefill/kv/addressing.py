"""Where a cache keeps each element, for Triton kernels. Every layout goes through `offsets`."""

# Triton reads the annotations of its functions, so they have only those that it needs.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from pagefill.spec.cache import VECTOR_BYTES, Cache, Strides


class Side(NamedTuple):
    """K or V of a cache, as far as it shapes a kernel's code."""

    order: str
    """"linear"; or what runs along a 16-byte vector of the vectorized layout, "channels" or "tokens"."""
    page_size: int
    size: int
    padded: int
    """`size`, rounded up to a power of two."""
    unit: int
    """The elements, up to 16 bytes, that divide all strides. Counting in these lets accesses be wide."""


Steps = tuple[int, int, int]
"""From page to page, row to row and head to head, in a side's units."""


@functools.lru_cache(maxsize=256)
def sides(cache: Cache) -> tuple[Side, Steps, Side, Steps]:
    """K's side and steps, then V's."""
    vectorized = cache.layout == "vectorized"
    return (
        *_side(cache, "channels" if vectorized else "linear", cache.head_size, cache.k_strides),
        *_side(cache, "tokens" if vectorized else "linear", cache.value_size, cache.v_strides),
    )


def _side(cache: Cache, order: str, size: int, strides: Strides) -> tuple[Side, Steps]:
    unit = math.gcd(VECTOR_BYTES // cache.dtype.itemsize, *strides)
    side = Side(order, cache.page_size, size, 1 << (size - 1).bit_length(), unit)
    return side, (strides.page // unit, strides.row // unit, strides.head // unit)


@triton.jit
def offsets(cache, steps, slot, head, channel, SIDE: tl.constexpr):
    """In elements from `cache`, as int64. `slot`, `head` and `channel` broadcast together."""
    X: tl.constexpr = 128 // cache.dtype.element_ty.primitive_bitwidth
    page, row = (slot // SIDE.page_size).to(tl.int64), slot % SIDE.page_size
    start = (page * steps[0] + head.to(tl.int64) * steps[2]) * SIDE.unit
    if SIDE.order == "linear":
        inside = row.to(tl.int64) * steps[1] * SIDE.unit + channel
    elif SIDE.order == "channels":
        inside = (channel // X * SIDE.page_size + row) * X + channel % X
    else:
        inside = (row // X * SIDE.size + channel) * X + row % X
    return start + inside
