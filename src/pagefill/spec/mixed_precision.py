"""When `mixed_precision` applies, as far as the host can tell. planner/stages/distant.py decides the rest."""

from typing import NamedTuple

import torch

from pagefill.spec.options import switches_on
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table

FIRST_KEYS = 128
NEAREST_KEYS = 1024
"""A query takes at least these in 16 bits. The keys between are *distant*."""
BLOCK_KEYS = 128
"""Distant keys that have one scale for K and one for V. It is a key tile of the 8-bit loop."""


class Costs(NamedTuple):
    """A request is *long* if `key / packed rows + row / keys before its middle query < 1`."""

    key: int
    """Quantising a key costs what so many rows save on it."""
    row: int
    """Quantising a row, and attending twice, cost what it saves on so many keys."""


COSTS = Costs(2560, 6144)
"""From `pagefill bench break-even`."""

MAX_COPY_BYTES = 3 * 2**28
"""Of quantised keys and values. Those that do not fit are taken in 16 bits."""

_SWITCHES = {"mixed_precision", "softcap", "sink_logits", "any_sign"}


def why_exact(problem: Problem) -> str | None:
    """None if some batch of these layers could take distant keys in 8 bits."""
    cache, others = problem.cache, sorted(switches_on(problem.features).keys() - _SWITCHES)
    reasons = {
        "it is for 16-bit caches": cache.dtype not in (torch.bfloat16, torch.float16),
        "it is for head sizes 64, 128 and 256": cache.head_size not in (64, 128, 256),
        "K and V have different head sizes": cache.value_size != cache.head_size,
        f"it does not go with {problem.rule}": problem.rule != "none",
        f"it does not go with {' or '.join(others)}": others,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def max_distant_keys(problem: Problem, table: Table, tokens: int) -> int:
    """A bound on the batch's, from its shapes; 0 if no request of it seems long enough."""
    cache, entries = problem.cache, table.entries
    longest = cache.slots if entries is None else entries.shape[-1] * table.keys_per_entry(cache.page_size)
    rows = (tokens - table.requests + 1) * problem.group  # the others have one
    total = longest * min(table.requests, rows // COSTS.key)
    if table.max_kv_tokens is not None:
        total = min(total, table.max_kv_tokens)
    keys = min(longest, total)
    if keys <= 0 or COSTS.key * keys + COSTS.row * rows >= rows * keys:
        return 0
    return min(total, MAX_COPY_BYTES // (2 * cache.heads * cache.head_size))
