"""Where a cache keeps each element, for Triton kernels. Every layout goes through `addresses_in`."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.tensors import Pool
from pagefill.jit.triton_language import BITS, jit, pointer, stride
from pagefill.spec.cache import VECTOR_BYTES, Cache


class Side(NamedTuple):
    """K or V of a cache, as far as it shapes a kernel's code."""

    order: str
    """"linear"; or what runs along a 16-byte vector of the vectorized layout, "channels" or "tokens"."""
    page_size: int
    size: int
    padded: int
    """`size`, rounded up to a power of two."""
    bits: tl.dtype
    """The integers that its elements are moved as."""
    alignment: int


def side_of(cache: Cache, tensor: torch.Tensor, *, is_v: bool) -> tuple[Side, Pool]:
    size, strides = (cache.value_size, cache.v_strides) if is_v else (cache.head_size, cache.k_strides)
    order = "linear" if cache.layout != "vectorized" else "tokens" if is_v else "channels"
    steps = [step * tensor.itemsize for step in strides]
    unit = math.gcd(VECTOR_BYTES, tensor.data_ptr(), *steps)
    side = Side(order, cache.page_size, size, power_of_two(size), BITS[tensor.itemsize], unit)
    return side, Pool(tensor.data_ptr(), *(step // unit for step in steps))


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@jit
def addresses(
    pool: Pool, slot: tl.tensor, head: tl.tensor, channel: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """`slot`, `head` and `channel` broadcast together."""
    return addresses_in(pool, slot // SIDE.page_size, slot % SIDE.page_size, head, channel, SIDE)


@jit
def addresses_in(
    pool: Pool, page: tl.tensor, row: tl.tensor, head: tl.tensor, channel: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Of a linear side, this reads no `page_size`."""
    X: tl.constexpr = 128 // SIDE.bits.primitive_bitwidth
    start = stride(page.to(tl.int64) * pool.page + head.to(tl.int64) * pool.head, SIDE.bits, SIDE.alignment)
    if SIDE.order == "linear":
        inside = stride(row.to(tl.int64) * pool.row, SIDE.bits, SIDE.alignment) + channel
    elif SIDE.order == "channels":
        inside = (channel // X * SIDE.page_size + row) * X + channel % X
    else:
        inside = (row // X * SIDE.size + channel) * X + row % X
    return pointer(pool.data, SIDE.bits, SIDE.alignment) + (start + inside)
