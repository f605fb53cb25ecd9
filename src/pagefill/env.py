"""The switches that environment variables set. Each is read when it is asked for, never at import."""

import contextlib
import os
from collections.abc import Iterator

_STORED = getattr(os.environ, "_data", None) if os.name == "posix" else None
"""`os.environ.get` raises twice inside itself for an unset name, which every warm call would pay for."""


def _is_on(name: str, default: str = "") -> bool:
    return (os.environ.get(name, "").strip().lower() or default) not in ("", "0", "false", "no", "off")


def checks_tables() -> bool:
    """Whether to wait for the GPU and raise on a bad table, rather than give NaN for its request."""
    return (_STORED is None or b"PAGEFILL_CHECK" in _STORED) and _is_on("PAGEFILL_CHECK")


def checks_gather() -> bool:
    """Whether to compare kept gather indices with fresh ones at every use."""
    return _is_on("PAGEFILL_CHECK_GATHER") or _is_on("SGLANG_GFX_ASM_CTX_GATHER_CHECK")


def forbids_jit() -> bool:
    """Whether an attention kernel that is not in the disk cache is an error, rather than built."""
    return _is_on("PAGEFILL_NO_JIT")


def fp8_queries() -> bool:
    """Whether an engine's plugin rounds queries to FP8 over an e4m3 cache, for FP8 products."""
    return _is_on("PAGEFILL_FP8_QUERIES")


def mixed_precision() -> bool:
    """Whether an engine's plugin permits 8-bit products for distant keys."""
    return _is_on("PAGEFILL_MIXED_PRECISION")


def shares_prefixes() -> bool:
    """Whether an engine's plugin lets its batches read a shared prefix once."""
    return _is_on("PAGEFILL_SHARE_PREFIXES", default="1")


@contextlib.contextmanager
def jit_allowed() -> Iterator[None]:
    """For `pagefill warm`, which must work in the environment of the server that asked for it."""
    value = os.environ.pop("PAGEFILL_NO_JIT", None)
    try:
        yield
    finally:
        if value is not None:
            os.environ["PAGEFILL_NO_JIT"] = value
