"""Remembers passed checks by a call's signature: all that they depend on, at a small part of their cost.

Types go with values, because 1, 1.0 and True are equal and only some of them are accepted.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

MAX_CALLS = 4096
Signature = tuple[object, ...]
T = TypeVar("T")


def recall(
    memo: dict[Signature, T], sign: Callable[..., Signature], check: Callable[..., T], *call: Any
) -> T:
    """`check(*call)`, or what it gave for an equal `sign(*call)`. The call's first argument is a tensor."""
    signature: Signature | None
    try:
        # No signature shows a tangent, or the GPU that meta tensors stand for.
        signature = sign(*call) if forward_ad._current_level < 0 and not call[0].is_meta else None
        found = memo.get(signature or ())
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # the checks will say why
        signature = found = None
    if found is None:
        found = check(*call)
        if signature is not None:
            if len(memo) >= MAX_CALLS:
                memo.clear()
            memo[signature] = found
    return found


def of_values(values: tuple[Any, ...], like: torch.Tensor, sizes: object) -> Signature:
    """Of any options, from their types alone. A tensor of rank 2 may have to match the batch's `sizes`."""
    kinds = tuple(map(type, values))
    compound = _compound(kinds)
    if not compound:
        return kinds, values
    parts = list(values)
    for index in compound:
        value = values[index]
        if isinstance(value, torch.Tensor):
            number = value.item() if value.is_cpu and not like.is_cpu else None  # it will be read as a number
            gradient, shape = value.requires_grad and torch.is_grad_enabled(), value.shape
            described = shape, value.stride(), value.dtype, value.device, value.layout, gradient, number
            parts[index] = described, sizes if len(shape) == 2 else None
        else:
            parts[index] = (*value, *map(type, value))
    return kinds, *parts


@functools.lru_cache(maxsize=1024)
def _compound(kinds: tuple[type, ...]) -> list[int]:
    return [index for index, kind in enumerate(kinds) if issubclass(kind, (torch.Tensor, tuple, list))]
