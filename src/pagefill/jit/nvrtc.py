"""Compiles CUDA C++ to a cubin with NVRTC. Needs neither a GPU nor nvcc, and caches nothing."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pagefill.errors import PagefillError

_INSTALL = (
    "Use a CUDA build of torch, which brings both cuda-bindings and NVRTC, "
    "or run: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
)


@dataclass(frozen=True)
class Program:
    """Everything that a build is made from."""

    name: str
    """A readable build key, for messages and file names."""
    source: str
    headers: Mapping[str, str] = field(hash=False)
    """The text of each header, by the name under which it is included."""
    flags: tuple[str, ...]
    """NVRTC's options, apart from the architecture."""
    arch: str
    """The chip, such as `sm_90a`."""


class Binary(NamedTuple):
    """A built program and what the compiler said about it."""

    cubin: bytes
    log: str


def compile_program(program: Program) -> Binary:
    """Build `program`, or raise a PagefillError that holds the compiler's log."""
    with _compiled(program) as handle:
        cubin = _output(handle, "CUBIN")
        if not cubin:
            raise PagefillError(f"arch is {program.arch!r}; a cubin needs a real chip, such as 'sm_90a'")
        return Binary(cubin, _log(handle))


@functools.cache
def version() -> str:
    """NVRTC's release, such as `13.0.88`."""
    # Patch releases mend code generation, yet nvrtcVersion leaves them out. The banner of any PTX has them.
    with _compiled(Program("an empty program", "", {}, (), "compute_90")) as handle:
        found = re.search(rb", V(\d+\.\d+\.\d+)", _output(handle, "PTX"))
    return found[1].decode() if found else ".".join(map(str, _call("nvrtcVersion")))


@contextlib.contextmanager
def _compiled(program: Program) -> Iterator[Any]:
    """NVRTC's handle to the compiled program, destroyed on exit."""
    flags = [f"--gpu-architecture={program.arch}", *program.flags]
    if _call("nvrtcVersion") >= (12, 9):
        # Where there is a driver, NVRTC has a cache of its own: it starts CUDA, and a hit has no ptxas log.
        flags.append("--no-cache")
    names = [name.encode() for name in program.headers]
    texts = [text.encode() for text in program.headers.values()]
    (handle,) = _call("nvrtcCreateProgram", program.source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (status,) = _bindings().nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])
        if int(status):
            raise PagefillError(f"NVRTC could not build {program.name} ({status.name}):\n{_log(handle)}")
        yield handle
    finally:
        _call("nvrtcDestroyProgram", handle)


def _log(handle: Any) -> str:
    return _output(handle, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def _output(handle: Any, kind: str) -> bytes:
    """One of a program's results: `CUBIN`, `PTX` or `ProgramLog`."""
    (size,) = _call(f"nvrtcGet{kind}Size", handle)
    if size == 0:
        return b""
    # The bindings fill a `bytes` in place, so it must be a new one: Python shares those of length 1.
    buffer = bytes(size + 1)
    _call(f"nvrtcGet{kind}", handle, buffer)
    return buffer[:size]


def _call(function: str, *arguments: Any) -> tuple[Any, ...]:
    """Call NVRTC and return the results that follow its status."""
    status, *results = getattr(_bindings(), function)(*arguments)
    if int(status):
        raise PagefillError(f"{function} failed with {status.name}")
    return tuple(results)


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise PagefillError(f"Building CUDA kernels needs cuda-bindings ({error}). {_INSTALL}") from error
    try:
        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (RuntimeError, OSError) as error:
        raise PagefillError(f"Building CUDA kernels needs NVRTC ({error}). {_INSTALL}") from error
    return nvrtc
