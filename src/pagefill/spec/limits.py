"""The largest sizes and numbers that are accepted. They are the same on every backend.

Together they keep all that the GPU kernels count in 32 bits below 2^31: a plan's words, the items of its
queue, a launch's programs, and offsets inside a vectorized page. Addresses are worked out in 64 bits.
"""

import torch

from pagefill.errors import refusal, shown
from pagefill.spec.cache import Cache
from pagefill.spec.masking import FAR
from pagefill.spec.table import ENTRIES_NAME, Table

MAX_TOKENS = 2**24
MAX_HEADS = 2**10
MAX_ROWS = 2**30
"""Tokens times heads."""
MAX_HEAD_SIZE = 2**12
MAX_REQUESTS = 2**18
MAX_SLOTS = 2**31 - 1
"""Of a pool; and so of a page, a promised run, a table's row and a gather's copy."""
MAX_VECTORIZED_PAGE = 2**16
MAX_MASK = 2**34
MAX_ENTRY_STRIDE = 2**28
MAX_PARTS = 128
"""Of a merge. Each is three of its kernel's arguments, which have 4 KiB in all."""


def check_rows(name: str, tokens: int, heads: int, size: int) -> None:
    """For a `[tokens, heads, size]` tensor, or as many of its tokens as are used."""
    _at_most(name, tokens, MAX_TOKENS, "tokens")
    _at_most(name, heads, MAX_HEADS, "heads")
    _at_most(name, size, MAX_HEAD_SIZE, "channels a head")
    _at_most(name, tokens * heads, MAX_ROWS, "tokens * heads")


def check_pool(cache: Cache) -> None:
    check_rows("k_cache", 0, cache.heads, cache.head_size)
    check_rows("v_cache", 0, cache.heads, cache.value_size)
    _at_most("k_cache", cache.slots, MAX_SLOTS, "slots")
    most = MAX_VECTORIZED_PAGE if cache.layout == "vectorized" else MAX_SLOTS
    _at_most("k_cache", cache.page_size, most, f"tokens a {cache.layout} page")


def check_table_sizes(table: Table) -> None:
    _at_most("cu_seqlens_q", table.requests, MAX_REQUESTS, "requests")
    _at_most("page_size", table.run, MAX_SLOTS, "slots a run")
    if table.rule_data is not None and table.rule != "key_ranges":
        _at_most(table.rule, table.rule_data.shape[0], MAX_MASK, "values")
    if table.entries is not None:
        _check_entries(ENTRIES_NAME[table.form], table.entries)


def check_positions(tokens: int, page_size: int) -> None:
    _at_most("tokens", tokens, MAX_TOKENS, "tokens")
    _at_most("page_size", page_size, MAX_SLOTS, "tokens a page")


def check_key_count(keys: int) -> None:
    _at_most("key_indices", keys, FAR - 1, "keys a token")


def check_parts(name: str, parts: int) -> None:
    _at_most(name, parts, MAX_PARTS, "parts")


def _check_entries(name: str, entries: torch.Tensor) -> None:
    _at_most(name, entries.shape[-1], MAX_SLOTS, "entries a row")
    _at_most(name, entries.stride(-1), MAX_ENTRY_STRIDE, "elements from one entry to the next")


def _at_most(name: str, found: int, most: int, unit: str) -> None:
    if found > most:
        raise refusal(name, f"too large, with {shown(found)} {unit}", f"at most {most}")
