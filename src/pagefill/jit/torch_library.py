"""Registers an operator's schema, implementation and fake from one Python function."""

import hashlib
import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("pagefill", "DEF")


class Operator(Generic[P, R]):
    """`torch.ops.pagefill.<function's name>`.

    Operators take only tensors and scalars, so a parameter that is a NamedTuple stands for its fields.
    """

    def __init__(self, function: Callable[P, R], mutates: Collection[str], key: str) -> None:
        self._signature = inspect.signature(function)
        self._records = {
            name: parameter.annotation
            for name, parameter in self._signature.parameters.items()
            if hasattr(parameter.annotation, "_fields")
        }
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(self._prototype(), mutates_args=mutates))
        _LIBRARY.impl(name, self._taking_fields(function), key)
        self.op = getattr(torch.ops.pagefill, name).default

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        flat: list[Any] = []
        for name, value in self._signature.bind(*arguments, **keywords).arguments.items():
            flat.extend(value if name in self._records else [value])
        return typing.cast(R, self.op(*flat))

    def fake(self, function: Callable[..., R]) -> None:
        """Register what the operator returns, from shapes. `function` gets the same arguments, by name."""
        torch.library.register_fake(self.op, self._taking_fields(function), lib=_LIBRARY)

    def _taking_fields(self, function: Callable[..., R]) -> Callable[..., R]:
        def call(*flat: Any) -> R:
            values, records = iter(flat), self._records
            return function(**{
                name: records[name](*(next(values) for _ in records[name]._fields))
                if name in records else next(values)
                for name in self._signature.parameters
            })  # fmt: skip

        return call

    def _prototype(self) -> Callable[..., None]:
        """A function whose signature is the flat one."""
        kinds: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            record = self._records.get(name)
            kinds.update({name: parameter.annotation} if record is None else typing.get_type_hints(record))
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=_plain(kind))
            for name, kind in kinds.items()
        ]

        def prototype() -> None: ...

        vars(prototype)["__signature__"] = self._signature.replace(parameters=parameters)
        return prototype


def _plain(kind: Any) -> Any:
    return str if typing.get_origin(kind) is typing.Literal else kind


def operator(*mutates: str, composite: bool = False) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """A composite operator needs no fake: tracing runs it, and records the operators that it calls."""
    key = "CompositeImplicitAutograd" if composite else "CompositeExplicitAutograd"
    return lambda function: Operator(function, mutates, key)


def source_digest() -> str:
    """Changes with any of the package's Python."""
    files = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def once_a_trace(tensors: Sequence[torch.Tensor | None], facts: object, derive: Callable[[], R]) -> R:
    """`derive()`, or what it gave earlier in this trace for equal `facts` and the same, unchanged `tensors`.

    The memory hangs on the tracer's own stand-in for the first tensor, so it ends with the trace.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(isinstance(tensor, FunctionalTensor) for tensor in present):
        return derive()
    # A stand-in holds another value after each write to it, or to any view of its memory.
    values = [
        tensor.from_functional() if isinstance(tensor, FunctionalTensor) else None for tensor in tensors
    ]
    memory: list[tuple[list[Any], object, R]] = vars(present[0]).setdefault("_pagefill_derived", [])
    for old_values, old_facts, result in memory:
        if list(map(id, old_values)) == list(map(id, values)) and old_facts == facts:
            return result
    memory.append((values, facts, derive()))
    return memory[-1][2]
