"""FlashAttention's differentiable calls, which inference code often makes with gradients switched on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch

from pagefill.compat._shared import P, T
from pagefill.errors import PagefillError

_DIFFERENTIABLE = ("q", "k", "v", "kv", "qkv", "qv")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        result = call()  # PyTorch forbids a view that was made here to be changed in place
        return result.detach() if isinstance(result, torch.Tensor) else tuple(x.detach() for x in result)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise PagefillError("A gradient was asked for through attention, and pagefill has no backward pass")


def forward_only(function: Callable[P, T]) -> Callable[P, T]:
    """Take inputs that require gradients, and refuse only when one is asked for."""
    places = {
        name: at for at, name in enumerate(inspect.signature(function).parameters) if name in _DIFFERENTIABLE
    }

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not torch.is_grad_enabled():
            return function(*arguments, **keywords)
        given = [arguments[at] if at < len(arguments) else keywords.get(name) for name, at in places.items()]
        if inputs := [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]:
            run = functools.partial(function, *arguments, **keywords)
            return cast(T, _NoBackward.apply(run, *inputs))  # type: ignore[no-untyped-call]
        return function(*arguments, **keywords)

    return call
