"""The switches that environment variables set. Each is read when it is asked for, never at import."""

import os


def _is_on(name: str) -> bool:
    value = os.environ.get(name)
    return value is not None and value.strip().lower() not in ("", "0", "false", "no", "off")


def checks_tables() -> bool:
    """Whether to wait for the GPU and raise on a bad table, rather than give NaN for its request."""
    return _is_on("PAGEFILL_CHECK")


def checks_gather() -> bool:
    """Whether to compare kept gather indices with fresh ones at every use."""
    return _is_on("PAGEFILL_CHECK_GATHER") or _is_on("SGLANG_GFX_ASM_CTX_GATHER_CHECK")
