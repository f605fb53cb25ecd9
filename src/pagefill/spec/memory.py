"""Checks on where tensors lie in memory."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch

from pagefill.errors import error_about, refusal
from pagefill.spec.cache import VECTOR_BYTES


def _is_wrapper(kind: type) -> bool:
    """Whether such tensors may lack memory of their own, as fake and distributed ones do."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class Types:
    """What follows from the types of a call's arguments. Equal types give one object, quick to hash."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self.tensors = [n for n, kind in enumerate(kinds) if issubclass(kind, torch.Tensor)]
        self.sequences = [n for n, kind in enumerate(kinds) if issubclass(kind, (tuple, list))]
        self.plain = min([*self.tensors, *self.sequences, len(kinds)])
        """How many come before the first of either."""


@functools.lru_cache(maxsize=1024)
def _types(*kinds: type) -> Types | None:
    return None if any(map(_is_wrapper, kinds)) else Types(kinds)


@functools.cache
def type_reader(count: int) -> Callable[..., Types | None]:
    """`eager_types` of so many values, outside the compiler. Spelled out, it is twice as quick as `map`."""
    names = [f"x{n}" for n in range(count)]
    source = f"lambda {', '.join(names)}: types({', '.join(f'type({name})' for name in names)})"
    return eval(source, {"types": _types})  # type: ignore[no-any-return]


def eager_types(*values: object) -> Types | None:
    """None if a call on `values` must go through PyTorch's dispatcher, which traces or unwraps them."""
    return None if torch.compiler.is_compiling() else type_reader(len(values))(*values)


def needs_operators(*values: object) -> bool:
    return eager_types(*values) is None


def alignment(*tensors: torch.Tensor) -> int:
    """A power of two, up to 16, that divides the address of every row (last axis) of each tensor."""
    bits = VECTOR_BYTES
    for tensor in tensors:
        bits |= tensor.data_ptr()
        for stride in tensor.stride()[:-1]:
            bits |= stride * tensor.element_size()
    return bits & -bits


def start_together(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they have one first element. All meta tensors count their addresses from 0."""
    return a.data_ptr() == b.data_ptr() and (not a.is_meta or a.untyped_storage() is b.untyped_storage())


def extent(tensor: torch.Tensor, first_axis: int = 0) -> int:
    """The bytes from a tensor's first element to the end of its last, over the axes from `first_axis` on."""
    return _reach(zip(tensor.stride()[first_axis:], tensor.shape[first_axis:], strict=True)) * tensor.itemsize


def token_extents(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes: from token to token, and one token."""
    return tensor.stride(0) * tensor.itemsize, extent(tensor, 1)


def require_writable(name: str, tensor: torch.Tensor, others: Mapping[str, object]) -> None:
    """Refuse a destination whose elements share memory with each other, or with a tensor among `others`."""
    reach = 1
    for stride, size in [] if tensor.is_contiguous() else _axes(tensor):
        if stride < reach:
            raise refusal(name, f"strided {list(tensor.stride())}", "elements that do not overlap")
        reach += (size - 1) * stride
    for other_name, other in others.items():
        if isinstance(other, torch.Tensor) and may_overlap(tensor, other):
            raise error_about(name, f"shares memory with {other_name}; expected memory of its own")


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """False if two tensors surely share no byte. Slices of one buffer that interleave evenly share none."""
    a_storage, b_storage = a.untyped_storage(), b.untyped_storage()
    if not -b_storage.nbytes() < b_storage.data_ptr() - a_storage.data_ptr() < a_storage.nbytes():
        return False
    if a.device != b.device or a.is_meta or a.numel() == 0 or b.numel() == 0:
        return False
    a_axes, b_axes = ([(stride * t.itemsize, size) for stride, size in _axes(t) if stride] for t in (a, b))
    gap = b.data_ptr() - a.data_ptr()
    a_bytes, b_bytes = _reach(a_axes) - 1 + a.itemsize, _reach(b_axes) - 1 + b.itemsize
    if gap >= a_bytes or -gap >= b_bytes:
        return False
    for period in {stride for stride, _ in a_axes + b_axes}:
        # Modulo the period, the axes that step by whole periods vanish and each tensor is one interval.
        a_bytes = _reach(axis for axis in a_axes if axis[0] % period) - 1 + a.itemsize
        b_bytes = _reach(axis for axis in b_axes if axis[0] % period) - 1 + b.itemsize
        if a_bytes <= gap % period <= period - b_bytes:
            return False
    return True


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride, size) of the axes that have several elements, innermost first."""
    return sorted(
        (stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    )


def _reach(axes: Iterable[tuple[int, int]]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for stride, size in axes)
