"""The kinds of option. Each says how a value is checked, and how it reaches operators and kernels."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from pagefill.errors import refusal, require_flag, require_number, require_tensor, shown
from pagefill.spec.cache import Cache
from pagefill.spec.scales import Scale, ScaleKind, check_scale, scale_kind

make_tuple: Any = collections.namedtuple
"""For fields that follow from the declarations, which a type checker cannot see."""


class Sizes(NamedTuple):
    """What an option is checked against."""

    device: torch.device
    tokens: int
    q_heads: int
    requests: int
    cache: Cache


@dataclass(frozen=True, kw_only=True)
class Kind:
    default: Any = None
    switch: str = ""
    """If the option shapes the code: the name of its constant in the kernels, and of its flag in `warm`."""
    help: str = ""
    example: Any = None
    """A value that turns the switch on."""
    is_on: Callable[[Any], bool] | None = None
    """Given all the checked options. By default the switch is on if this one is not None, 0 or False."""
    shape: Callable[[Sizes], tuple[int, ...]] = lambda sizes: ()
    """That a tensor broadcasts to."""
    leading: Literal["tokens", "requests", None] = None
    """What the first axis of that counts, if it changes from batch to batch."""

    off: ClassVar[Any] = False
    """The switch's value by default."""
    operator_types: ClassVar[tuple[Any, ...]]
    """Of the operators' arguments that carry it."""

    def check(self, name: str, value: Any, sizes: Sizes) -> Any:
        """The value in its plainest form. A tensor stays as it is."""
        raise NotImplementedError

    def feature(self, name: str, options: Any, sizes: Sizes) -> int | str:
        """The switch's value."""
        value = getattr(options, name)
        return self.is_on(options) if self.is_on else isinstance(value, torch.Tensor) or bool(value)

    def example_for(self, feature: Any, sizes: Sizes) -> Any:
        return self.example if feature else self.default

    def with_head_axis(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor, as kernels index it."""
        return tensor

    def to_operator(self, value: Any) -> tuple[Any, ...]:
        return (value,)

    def from_operator(self, *values: Any) -> Any:
        return values[0]


@dataclass(frozen=True, kw_only=True)
class Flag(Kind):
    """Kernels know it by its switch alone."""

    switch: str
    operator_types = (bool,)

    def check(self, name: str, value: Any, sizes: Sizes) -> bool:
        return require_flag(name, value)


@dataclass(frozen=True, kw_only=True)
class Number(Kind):
    """Kernels get it as the fp32 `a.options.<name>`."""

    if_none: Callable[[Sizes], float] = lambda sizes: 0.0
    accepts: Callable[[float], bool] = lambda number: True
    accepted: str = ""
    operator_types = (float,)

    def check(self, name: str, value: Any, sizes: Sizes) -> float:
        number = self.if_none(sizes) if value is None else require_number(name, value)
        if not self.accepts(number):
            raise refusal(name, value, self.accepted)
        return number


@dataclass(frozen=True, kw_only=True)
class Plain(Kind):
    """One that only the host reads, with a check of its own."""

    checker: Callable[[str, Any], Any]
    operator_types: tuple[Any, ...]  # type: ignore[misc]

    def check(self, name: str, value: Any, sizes: Sizes) -> Any:
        return self.checker(name, value)


@dataclass(frozen=True, kw_only=True)
class Tensor(Kind):
    """None, or floats `[Hq]` or of the whole `shape`. Kernels get it as `a.options.<name>`."""

    switch: str
    operator_types: ClassVar[tuple[Any, ...]] = (torch.Tensor | None,)

    def check(self, name: str, value: Any, sizes: Sizes) -> Any:
        if value is None:
            return None
        require_tensor(name, value, sizes.device)
        whole = self.shape(sizes)
        shapes = [whole[-1:], whole][: len(whole)]
        if not value.is_floating_point() or not any(_has_shape(value, shape) for shape in shapes):
            accepted = " or ".join(str(list(shape)) for shape in shapes)
            raise refusal(name, shown(value), f"a float tensor of shape {accepted}")
        return value

    def for_kernels(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype is torch.float32 else tensor.float()

    def example_for(self, feature: Any, sizes: Sizes) -> Any:
        shape = self.shape(sizes)
        shape = shape if feature == "token" else shape[-1:]
        return None if feature in (False, "number") else torch.ones(shape, device=sizes.device)


@dataclass(frozen=True, kw_only=True)
class Scaling(Tensor):
    """A number, or a tensor that broadcasts to `shape`. Its switch is a ScaleKind."""

    off = "number"
    operator_types = (torch.Tensor | None, float | None)

    def check(self, name: str, value: Any, sizes: Sizes) -> Scale:
        return check_scale(name, value, self.shape(sizes), sizes.device)

    def feature(self, name: str, options: Any, sizes: Sizes) -> ScaleKind:
        return scale_kind(getattr(options, name), len(self.shape(sizes)))

    def to_operator(self, value: Any) -> tuple[Any, ...]:
        return (value, None) if isinstance(value, torch.Tensor) else (None, value)

    def from_operator(self, *values: Any) -> Any:
        return values[1] if values[0] is None else values[0]


@dataclass(frozen=True, kw_only=True)
class KeyIndices(Tensor):
    """None, or integers `[T, K]` or `[T, H, K]`. Kernels get them as int32."""

    def check(self, name: str, value: Any, sizes: Sizes) -> Any:
        if value is None:
            return None
        require_tensor(name, value, sizes.device)
        tokens, heads = sizes.tokens, sizes.cache.heads
        fits = value.dim() in (2, 3) and value.shape[:-1] == (tokens, heads)[: value.dim() - 1]
        if not fits or value.dtype not in (torch.int32, torch.int64):
            accepted = f"int32 or int64 slots of shape [{tokens}, keys] or [{tokens}, {heads}, keys]"
            raise refusal(name, shown(value), accepted)
        return value

    def for_kernels(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype is torch.int32 else tensor.clamp(-1, 2**31 - 1).int()

    def with_head_axis(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dim() == 3 else tensor[:, None]

    def example_for(self, feature: Any, sizes: Sizes) -> Any:
        return torch.zeros(sizes.tokens, 2, dtype=torch.int32, device=sizes.device) if feature else None


@dataclass(frozen=True, kw_only=True)
class SecondPart(Tensor):
    """Of `q`, with which spec/call.py checks it. Its switch is the size of the first part, or 0."""

    def check(self, name: str, value: Any, sizes: Sizes) -> Any:
        return value

    def feature(self, name: str, options: Any, sizes: Sizes) -> int:
        value = getattr(options, name)
        return 0 if value is None else int(sizes.cache.head_size - value.shape[2])

    def for_kernels(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def example_for(self, feature: Any, sizes: Sizes) -> Any:
        return None


def _has_shape(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    return tensor.dim() == len(shape) and tensor.shape == shape
