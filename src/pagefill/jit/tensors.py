"""How tensors reach kernels: as an address and strides.

A Triton kernel counts strides in units of its build's alignment, so that its accesses can be wide. The Hopper
kernel's unit is a byte. The functions give tuples, which a field takes faster than it does a struct.
"""

from typing import Any

import torch

from pagefill.jit.structs import I64, Bytes, Floats, Struct


class Rows(Struct):
    """`[tokens, heads, channels]`"""

    data: Bytes
    token: I64
    head: I64


class Pool(Struct):
    """K or V of a cache."""

    data: Bytes
    page: I64
    row: I64
    head: I64


class Numbers(Struct):
    """fp32, with up to three axes, the last of which is the head. Strides are in elements."""

    data: Floats
    outer: I64
    inner: I64
    head: I64


class Column(Struct):
    """The last axis of a caller's integers or flags. Their dtype is a run-time value, so one build serves."""

    data: I64
    """With 1 added for int64; 0 if there is no tensor."""
    stride: I64


def rows(tensor: torch.Tensor, unit: int) -> Any:
    token, head, _ = tensor.stride()
    size = tensor.itemsize
    return tensor.data_ptr(), token * size // unit, head * size // unit


def numbers(tensor: torch.Tensor) -> Any:
    """It broadcasts: an axis that it lacks, or has one of, gets stride 0."""
    strides = (stride * (size > 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (tensor.data_ptr(), *(0, 0, 0, *strides)[-3:])


def column(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return 0, 0
    return tensor.data_ptr() + (tensor.dtype is torch.int64), tensor.stride()[-1]
