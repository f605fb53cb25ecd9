"""Builds and launches Triton kernels. Each is a function of `a`, a Struct of scalars, and of constants `B`.

So every kernel has a fixed signature: no length or address calls for another build, a build needs no GPU, and
a launch on NVIDIA's chips goes straight to the driver, at a fraction of the host time of `kernel[grid](...)`.
A kernel that also takes `PDL` is told whether it may overlap its neighbours; see `overlap`. One that takes
`AMD` is told whether the chip is theirs.
"""

import collections
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pagefill import env
from pagefill.errors import MissingBuild
from pagefill.jit import amd_converters, driver, recording
from pagefill.jit.structs import Struct, scalar_offsets

_TYPES = {ctypes.c_int32: "i32", ctypes.c_uint32: "u32", ctypes.c_int64: "i64", ctypes.c_float: "fp32"}


class _Source(ASTSource):  # type: ignore[misc]
    key = chip = ""
    _parsing = threading.Lock()  # Python 3.11's `ast.parse`, which both methods call, is not thread-safe

    def hash(self) -> object:
        with self._parsing:
            return super().hash()

    def make_ir(self, *arguments: object) -> object:
        """Triton asks for this only when its cache lacks the build."""
        if self.key and env.forbids_jit():
            raise MissingBuild
        recording.note_build(self.key or self.name)
        with self._parsing:
            module = super().make_ir(*arguments)
        amd_converters.claim(self.chip, module)
        return module


class Variant:
    """A `triton.jit` function with its constants, a NamedTuple, and its options for the compiler."""

    key = ""
    """An attention kernel's readable build key. PAGEFILL_NO_JIT forbids only those to be built."""

    def __init__(self, function: Any, constants: Any, arguments: Any = None, **options: Any) -> None:
        self.function, self.constants, self.options = function, constants, options
        self.arguments = arguments or function.fn.__annotations__["a"]
        self._lock = threading.Lock()
        self._binaries: dict[str, Any] = {}
        self._loaded: dict[int, Callable[[int, Struct], None]] = {}

    def __call__(self, device: int, blocks: int, arguments: Struct) -> None:
        """Launch on the current stream. `device` is the tensors' `get_device()`, and the current one."""
        if launch := self._loaded.get(device):
            launch(blocks, arguments)
        elif device < 0:
            record = recording.required()
            make = functools.partial(self.compile, record.gpu.chip)
            record.jobs[self] = recording.Job(self.key or self.function.__name__, make, bool(self.key))
        else:
            launch = self._loaded[device] = self._load(device)
            launch(blocks, arguments)

    def compile(self, chip: str) -> Any:
        """From Triton's cache, or else compiled into it. Threads that ask together share one build."""
        with self._lock:
            if chip not in self._binaries:
                self._binaries[chip] = self.build(chip)
            return self._binaries[chip]

    def parameters(self, chip: str) -> dict[str, Any]:
        """The values of those after `a`."""
        known = {"PDL": chip.startswith("sm_") and int(chip[3:]) >= 90, "AMD": chip.startswith("gfx")}
        return {"B": self.constants} | {
            name: known[name] for name in self.function.arg_names if name in known
        }

    def build(self, chip: str) -> Any:
        constants = self.parameters(chip) | {"B": _wrapped(self.constants)}
        signature = {"a": as_tuple(self.arguments(), lambda _, kind: _TYPES[kind])}
        source = _Source(self.function, signature | dict.fromkeys(constants, "constexpr"), constants)
        source.key, source.chip = self.key, chip
        make = functools.partial(triton.compile, source, target=target_of(chip), options=self.options)
        try:
            return make()
        except amd_converters.ConvertersTakenError:
            amd_converters.build_in_new_process(self, chip)
        return make()

    def _load(self, device: int) -> Callable[[int, Struct], None]:
        chip = recording.gpu_of(torch.device("cuda", device)).chip
        parameters = self.parameters(chip)
        if torch.version.hip:
            binary = self.build(chip)  # Triton ties each to the device that first launches it
            return lambda blocks, arguments: binary[blocks, 1, 1](as_tuple(arguments), *parameters.values())
        binary = self.compile(chip)
        return driver.Function(
            binary.asm["cubin"],
            binary.metadata.name,
            device,
            arguments=self.arguments,
            offsets=scalar_offsets(self.arguments),
            threads=32 * binary.metadata.num_warps,
            shared_bytes=binary.metadata.shared,
            pdl=parameters.get("PDL", False),
        )


variant: Callable[..., Variant] = functools.cache(Variant)
"""Equal variants are one object, which is built and loaded once."""


def _wrapped(constant: Any) -> Any:
    """Triton does not wrap the fields that it reads."""
    if not isinstance(constant, tuple):
        return constant
    return type(constant)(*(tl.constexpr(_wrapped(field)) for field in constant))


def target_of(chip: str) -> GPUTarget:
    if chip.startswith("gfx"):
        return GPUTarget("hip", chip, 64 if chip.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(chip.removeprefix("sm_")), 32)


def as_tuple(struct: Any, convert: Callable[[Any, Any], Any] = lambda value, kind: value) -> Any:
    """A Struct as the nested NamedTuple that Triton takes, with `convert(value, C type)` for each scalar."""
    values = ((getattr(struct, name), kind) for name, kind in struct._fields_)
    return _tuple_type(struct.__class__)._make(
        as_tuple(value, convert) if isinstance(value, Struct) else convert(value, kind)
        for value, kind in values
    )


@functools.cache
def _tuple_type(struct: Any) -> Any:
    return collections.namedtuple(struct.__name__, [name for name, _ in struct._fields_])
