"""Launches Triton kernels for a fraction of the host time that `kernel[grid](...)` takes.

The first launch of each build is an ordinary one. Later ones find the build by a key and call its launcher.
The key holds the device, the constants, and Triton's own specialisation of every other argument except
integers of a fixed type, which cannot affect the build. Every launch is an ordinary one on another version of
Triton, in its interpreter, and while a profiler has hooked it.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel, make_backend

_KNOWN = triton.__version__.startswith("3.6.")
if _KNOWN:
    from triton._C.libtriton import native_specialize_impl as _specialise
    from triton.knobs import runtime as _knobs

_Build = tuple[Callable[..., None], tuple[object, ...]]
"""A compiled kernel's launcher, and what it takes between the stream and the kernel's arguments."""


class Launcher:
    """A `triton.jit` function with its options. It runs on the current device and stream."""

    def __init__(self, kernel: Any, **options: int) -> None:
        self._kernel, self._options = kernel, options
        self._builds: dict[tuple[object, ...], _Build] = {}
        self._run: object = None  # the `JITFunction.run` that made the builds
        self._backend: object = None
        self._constants: list[int] = []
        self._specialised: list[tuple[int, bool, bool, bool]] = []

    def __call__(self, blocks: int, *arguments: object, depth: int = 1) -> _Build | None:
        """Launch a grid of `(blocks, depth)`. Every argument goes by position, constants too."""
        if self.is_direct():
            device = torch._C._cuda_getDevice()
            if build := self._builds.get(self._key(device, arguments)):
                launch, handles = build
                launch(blocks, depth, 1, torch._C._cuda_getCurrentRawStream(device), *handles, *arguments)
                return build
        compiled = self._kernel[blocks, depth](*arguments, **self._options)
        return self._keep(compiled, arguments) if _KNOWN and isinstance(compiled, CompiledKernel) else None

    def is_direct(self) -> bool:
        if type(self._kernel).run is not self._run:
            return False
        enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
        return not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave))

    def _key(self, device: int, arguments: tuple[object, ...]) -> tuple[object, ...]:
        key, backend = [device, *map(arguments.__getitem__, self._constants)], self._backend
        for place, const, by_value, by_alignment in self._specialised:
            key.append(_specialise(backend, arguments[place], const, by_value, by_alignment))
        return tuple(key)

    def _keep(self, compiled: Any, arguments: tuple[object, ...]) -> _Build:
        parameters = self._kernel.params
        self._backend = make_backend(compiled.metadata.target)
        self._constants = [p.num for p in parameters if p.is_constexpr]
        self._specialised = [
            (p.num, p.is_const, not p.do_not_specialize, not p.do_not_specialize_on_alignment)
            for p in parameters
            if not p.is_constexpr and not (p.do_not_specialize and p.annotation_type in ("i32", "i64"))
        ]
        build = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks
        self._builds[self._key(torch._C._cuda_getDevice(), arguments)] = build
        self._run = type(self._kernel).run
        return build


class Series:
    """Launches that differ only in their leading arguments, which are tensors or None.

    The kernel receives `view(tensor)`: the same memory, in a dtype that depends on the tensor's dtype alone.
    """

    def __init__(
        self, launcher: Launcher, blocks: int, view: Callable[[torch.Tensor], torch.Tensor], *rest: object
    ) -> None:
        self._launcher, self._blocks, self._view, self._rest = launcher, blocks, view, rest
        self._builds: dict[tuple[object, ...], _Build | None] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        launcher = self._launcher
        if not launcher.is_direct():
            self._launch_views(tensors)
            return
        device, backend = torch._C._cuda_getDevice(), launcher._backend
        key, addresses = [device], []
        for tensor in tensors:
            key.append(_specialise(backend, tensor, False, True, True))
            addresses.append(None if tensor is None else tensor.data_ptr())
        if build := self._builds.get(tuple(key)):
            launch, handles = build
            stream = torch._C._cuda_getCurrentRawStream(device)
            launch(self._blocks, 1, 1, stream, *handles, *addresses, *self._rest)
        else:
            self._builds[tuple(key)] = self._launch_views(tensors)

    def _launch_views(self, tensors: tuple[torch.Tensor | None, ...]) -> _Build | None:
        views = (None if tensor is None else self._view(tensor) for tensor in tensors)
        return self._launcher(self._blocks, *views, *self._rest)
