"""Small verbs that the Triton kernels share. Tensors reach a kernel as addresses; see triton_kernel.py."""

import ctypes
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from pagefill.jit.structs import fields
from pagefill.jit.tensors import Column, Numbers, Rows

TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e4m3fnuz: tl.float8e4b8,
}
BITS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
"""By size in bytes: the integers that can move an element, whatever its number format."""


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit`, with a type. Functions that a kernel calls are inlined."""
    return triton.jit(function)


def jit_apart(function: Callable[..., Any]) -> Any:
    """For a large function of scalars. It is not inlined, which halves the time of the planner's build."""
    return triton.jit(function, noinline=True)


def constants(**values: int) -> Any:
    """Named integers as one global that kernels may read."""
    group = tl.constexpr(dataclasses.make_dataclass("Constants", values, frozen=True)(**values))
    vars(group).update(values)  # the compiler looks inside a constexpr for attributes, but its cache does not
    return group


def word_offsets(struct: Any) -> Any:
    """For a Struct in an int32 tensor: the word of each field, in capitals, and its size as `WORDS`."""
    words = {name.upper(): getattr(struct, name).offset // 4 for name in fields(struct)}
    return constants(**words, WORDS=ctypes.sizeof(struct) // 4)


def numbered(names: Iterable[str]) -> Any:
    return constants(**{name.upper(): number for number, name in enumerate(names)})


@jit
def read_at(values: Column, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The integers `offset` elements on, as int64; 0 where masked."""
    wide = values.data & 1
    low = pointer(values.data - wide, tl.int32, 4) + (offset.to(tl.int64) << wide)
    short, high = tl.load(low, mask, other=0).to(tl.int64), tl.load(low + 1, mask & (wide != 0), other=0)
    return tl.where(wide != 0, high.to(tl.int64) << 32 | short & 0xFFFFFFFF, short)


@jit
def low_word_at(values: Column, offset: tl.tensor) -> tl.tensor:
    """Points to the low 32 bits of those."""
    wide = values.data & 1
    return pointer(values.data - wide, tl.int32, 4) + (offset << wide)


@jit
def read(values: Column, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read_at(values, index.to(tl.int64) * values.stride, mask)


@jit
def read_flags(flags: Column, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer(flags.data, tl.int8, 1) + index * flags.stride, mask, other=0) != 0


@jit
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), ALIGNMENT)


@jit
def stride(step: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """In elements, from units of the alignment."""
    return step * max(ALIGNMENT * 8 // TYPE.primitive_bitwidth, 1)


@jit
def row_at(
    rows: Rows, token: tl.tensor, head: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    steps = token.to(tl.int64) * rows.token + head.to(tl.int64) * rows.head
    return pointer(rows.data, TYPE, ALIGNMENT) + stride(steps, TYPE, ALIGNMENT)


@jit
def number_at(numbers: Numbers, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = tl.cast(inner, tl.int64) * numbers.inner + head.to(tl.int64) * numbers.head
    return pointer(numbers.data, tl.float32, 4) + offset + tl.cast(outer, tl.int64) * numbers.outer


@jit
def overlap(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the one before. It comes before any access to memory."""
    if PDL:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1
        )


@jit
def clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@jit
def within(value: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return (start <= value) & (value < stop)


@jit
def anywhere(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0
