"""Remembers passed checks by a call's signature: all that they depend on, at a small part of their cost.

Types go with values, because 1, 1.0 and True are equal and only some of them are accepted.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from pagefill.spec.memory import Types

MAX_CALLS = 4096
Signature = tuple[object, ...]
T = TypeVar("T")


def recall(
    memo: dict[Signature, T], sign: Callable[..., Signature], check: Callable[..., T], call: tuple[Any, ...]
) -> T:
    """`check(*call)`, or what it gave for an equal `sign(*call)`. The call's first argument is a tensor."""
    signature: Signature | None
    try:
        signature = sign(*call) if forward_ad._current_level < 0 else None  # no signature shows a tangent
        found = memo.get(signature or ())
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # the checks will say why
        signature = found = None
    if found is None:
        found = check(*call)
        if signature is not None and not call[0].is_meta:  # nor the GPU that meta tensors stand for
            if len(memo) >= MAX_CALLS:
                memo.clear()
            memo[signature] = found
    return found


def of_values(
    values: tuple[Any, ...],
    types: Types,
    like: torch.Tensor,
    counts: Callable[..., int] | None = None,
    context: object = None,
) -> Sequence[object]:
    """Of any options. They are the first of the arguments whose `types` these are.

    `counts(index, like, context)` is what the first axis of a tensor may have to match. If it does, its size
    is left out.
    """
    count = len(values)
    if types.plain >= count:
        return values
    parts = [*values]
    for index in types.sequences:  # only pairs pass the checks
        first, second = values[index]
        parts[index] = first, second, type(first), type(second)
    for index in types.tensors:
        if index >= count:
            break
        value = values[index]
        shape: tuple[object, ...] = value.shape
        if counts and len(shape) > 1:
            shape = (
                (True, *shape[1:])
                if shape[0] == (wanted := counts(index, like, context)) > 1
                else (shape, wanted)
            )
        parts[index] = (
            shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15,
            value.requires_grad and torch.is_grad_enabled(),
            value.item() if value.is_cpu and not like.is_cpu else None,  # it will be read as a number
        )  # fmt: skip
    return tuple(parts)
