"""Keeps a process to one AMD chip's FP8 conversions.

Triton 3.6 picks its converters for the first chip that needs any, and uses them for every later chip. Then a
build either aborts the process or converts in software, and is cached as if it were sound.
"""

import pickle
import subprocess
import sys
from typing import Any

from pagefill.errors import PagefillError

_CHILD = """
import pickle, pkgutil, sys
sys.path[:] = sys.argv[1:]
from pagefill.jit.triton_kernel import Variant
chip, function, given, options = pickle.load(sys.stdin.buffer)
Variant(pkgutil.resolve_name(function), *given, **options).build(chip)
"""
_owner: dict[str, str] = {}


class ConvertersTakenError(PagefillError):
    """Seen by a caller only if Triton's cache does not give back what another process has built."""


def claim(chip: str, module: object) -> None:
    """Before a module of Triton's IR is compiled for `chip`."""
    if chip.startswith("gfx") and "tt.fp_to_fp" in str(module) and _owner.setdefault("chip", chip) != chip:
        raise ConvertersTakenError(
            f"this process has built FP8 kernels for {_owner['chip']}, and Triton's cache did not keep one "
            f"that another built for {chip}; check TRITON_CACHE_DIR, or give each kind of GPU its own process"
        )


def build_in_new_process(variant: Any, chip: str) -> None:
    """Into Triton's cache."""
    name = f"{variant.function.fn.__module__}:{variant.function.fn.__name__}"
    job = pickle.dumps((chip, name, (variant.constants, variant.arguments), variant.options))
    done = subprocess.run([sys.executable, "-c", _CHILD, *sys.path], input=job, stderr=subprocess.PIPE)
    if done.returncode:
        raise PagefillError(f"building {name} for {chip} failed:\n{done.stderr.decode(errors='replace')}")
