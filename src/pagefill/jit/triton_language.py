"""What the stages are written in.

Each is compiled once or a few times, whatever the batch: sizes, forms and even the tables' dtypes are
run-time values. That is why the caller's tensors come as addresses, which `read` understands.
"""

import dataclasses
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

import torch
import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no build of its own for an integer that happens to be 1 or a multiple of 16."""
    integers = [name for name, kind in function.__annotations__.items() if isinstance(kind, tl.dtype)]
    return triton.jit(function, do_not_specialize=integers)


def inline(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def constants(members: Iterable[IntEnum] = (), /, **more: int) -> Any:
    """Named integers as one global that kernels may read. Each launch pays for every global it names."""
    values = {member.name: member.value for member in members} | more
    group = tl.constexpr(dataclasses.make_dataclass("Constants", values, frozen=True)(**values))
    vars(group).update(values)  # the compiler looks inside a constexpr for attributes, but its cache does not
    return group


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name.upper(): number for number, name in enumerate(names)}


def column(tensor: torch.Tensor | None) -> tuple[int, int]:
    """A tensor's address, with 1 added for int64, and its last stride. The address of `None` is 0."""
    if tensor is None:
        return 0, 0
    return tensor.data_ptr() + (tensor.dtype == torch.int64), tensor.stride(-1)


@inline
def read(address: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of a `column` as int64; 0 where masked. `offset` must be int64 too."""
    wide = address.to(tl.int64) & 1
    start = address.to(tl.int64) - wide
    short = tl.load(start.to(tl.pointer_type(tl.int32)) + offset, mask & (wide == 0), other=0)
    long = tl.load(start.to(tl.pointer_type(tl.int64)) + offset, mask & (wide == 1), other=0)
    return short.to(tl.int64) + long


@inline
def read_flags(address: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.int64).to(tl.pointer_type(tl.int8)) + offset, mask, other=0) != 0


@inline
def clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@inline
def within(value: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return (start <= value) & (value < stop)


@inline
def anywhere(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0
