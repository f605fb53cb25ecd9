"""FlashAttention's three places for keys: pages, a row of the cache for each request, or end to end.

Each has `k`, `v` and `lens`, a request's count of keys, or None if it has all that there is room for. Its
`operands` are what `attention` takes, for a K and V with the same tokens. `pages` is a table to append by.
"""

from typing import Any

import torch

import pagefill
from pagefill.compat._flash.rows import RAGGED, RECTANGULAR, unit_stride
from pagefill.compat._tokens import mark_bad, multiples, vector
from pagefill.errors import refusal, require_integer, require_tensor, shown
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import FAR
from pagefill.spec.table import as_integers

Lengths = int | torch.Tensor | None
Operands = tuple[torch.Tensor, torch.Tensor, pagefill.Batch]


def _lens(lens: Lengths, requests: int, like: torch.Tensor) -> torch.Tensor:
    if isinstance(lens, torch.Tensor):
        return as_integers("kv_lens", lens, [requests])
    length = min(require_integer("kv_lens", lens, 0), FAR)
    return torch.full((requests,), length, dtype=torch.int32, device=like.device)


class Paged:
    """With `rows`, request b has row `rows[b]` of the table."""

    def __init__(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        requests: int,
        lens: Lengths,
        table: torch.Tensor,
        rows: torch.Tensor | None = None,
    ) -> None:
        if require_tensor("k_cache", k).dim() == 0:
            raise refusal("k_cache", shown(k), "[pages, tokens, heads, head size]")
        table = as_integers("block_table", table, [requests if rows is None else "rows", "max_pages"])
        if lens is None:
            lens = table.shape[1] * describe_cache(k, v).page_size
        self.k, self.v, self.lens = k, v, _lens(lens, requests, k)
        if rows is not None:
            rows, height = vector("cache_batch_idx", rows, requests, k.device), len(table)
            if height == 0 and requests:
                raise refusal("block_table", shown(table), "a row for each entry of cache_batch_idx")
            sound, accepted = (rows >= 0) & (rows < height), f"one of the table's {height} rows"
            lens = require_tensor("kv_lens", self.lens, k.device)
            self.lens = mark_bad(lens, sound, "cache_batch_idx", rows, accepted)
            table = require_tensor("block_table", table, k.device)[rows * sound]
        self._table = table

    def lengths(self) -> torch.Tensor:
        return self.lens

    def pages(self) -> torch.Tensor:
        return self._table

    def operands(self, k: torch.Tensor, v: torch.Tensor, cu_q: torch.Tensor, **rule: Any) -> Operands:
        return k, v, pagefill.Batch.from_block_table(cu_q, self._table, self.lens, **rule)


class Ragged:
    """Request b has the first `lens[b]` keys from `bounds[b]` on."""

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, requests: int, lens: Lengths, bounds: torch.Tensor
    ) -> None:
        self.k, self.v = unit_stride("k_cache", k, RAGGED), unit_stride("v_cache", v, RAGGED)
        self._bounds = as_integers("cu_seqlens_k", bounds, [requests + 1])
        self.lens = None if lens is None else _lens(lens, requests, k)

    def lengths(self) -> torch.Tensor:
        return self._bounds.diff() if self.lens is None else self.lens

    def operands(self, k: torch.Tensor, v: torch.Tensor, cu_q: torch.Tensor, **rule: Any) -> Operands:
        if self.lens is None:
            return k, v, pagefill.Batch.from_varlen(cu_q, self._bounds, **rule)
        slots = _slot_numbers(len(k), k)[: len(k)]
        return k, v, pagefill.Batch.from_page_list(cu_q, self._bounds, slots, kv_lens=self.lens, **rule)


class Rectangular:
    """`[rows, tokens, H, D]`, where request b has row b, or row `rows[b]`.

    As a page size, `tokens` would shape the kernel, so the cache is viewed as slots under a token table.
    """

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, requests: int, lens: Lengths, rows: torch.Tensor | None = None
    ) -> None:
        self.k, self.v = unit_stride("k_cache", k, RECTANGULAR), unit_stride("v_cache", v, RECTANGULAR)
        if v.shape[:3] != k.shape[:3]:
            raise refusal("v_cache", shown(v), f"the shape of K, {list(k.shape)}, up to the last axis")
        if rows is None and (len(k) < requests if lens is not None else len(k) != requests):
            raise refusal("k_cache", shown(k), f"a row for each of the {requests} requests")
        self._is_whole = lens is None and rows is None
        self._rows = multiples(requests, 1, k) if rows is None else vector("cache_batch_idx", rows, requests)
        self.lens = None if lens is None else _lens(lens, requests, k)

    def lengths(self) -> torch.Tensor:
        return _lens(self.k.shape[1], len(self._rows), self.k) if self.lens is None else self.lens

    def pages(self) -> torch.Tensor:
        return self._rows[:, None]

    def operands(self, k: torch.Tensor, v: torch.Tensor, cu_q: torch.Tensor, **rule: Any) -> Operands:
        (height, length), steps = k.shape[:2], _steps(k)
        whole = self._is_whole and self.lens is None
        if k.numel() == 0 or (whole and steps == _steps(v) == (length * (height > 1), 1)):
            k, v = k.flatten(0, 1), v.flatten(0, 1)
            if whole:
                return k, v, pagefill.Batch.from_varlen(cu_q, multiples(height + 1, length, k), **rule)
            steps = length, 1
        elif steps is None or steps != _steps(v):
            return k, v, pagefill.Batch.from_block_table(cu_q, self.pages(), self.lengths(), **rule)
        else:
            k, v = _as_slots(k, steps), _as_slots(v, steps)
        table = _slot_numbers(len(k), k).as_strided((height, length), steps)
        run = next(run for run in (128, 16, 1) if run == 1 or (steps[1] == 1 and steps[0] % run == 0))
        capacity = len(self._rows) * length
        batch = pagefill.Batch.from_token_table(
            cu_q, table, self._rows, self.lengths(), run, max_kv_tokens=capacity, **rule
        )
        return k, v, batch


Keys = Paged | Ragged | Rectangular


def _steps(cache: torch.Tensor) -> tuple[int, int] | None:
    """The slots from one row to the next and from one token to the next, if both are whole numbers."""
    row, token = cache.stride(0) * (len(cache) > 1), cache.stride(1)
    unit = min(row, token) or max(row, token, 1)
    return None if row % unit or token % unit else (row // unit, token // unit)


def _as_slots(cache: torch.Tensor, steps: tuple[int, int]) -> torch.Tensor:
    """All slots from the cache's first to its last. Those that it skips are in no row of the table."""
    height, length, *sizes = cache.shape
    unit = cache.stride(1) // steps[1] if steps[1] else cache.stride(0)
    slots = (height - 1) * steps[0] + (length - 1) * steps[1] + 1
    return cache.as_strided((slots, *sizes), (unit, *cache.stride()[2:]))


def _slot_numbers(count: int, like: torch.Tensor) -> torch.Tensor:
    """At least `count`. Rounding up lets a growing cache keep one tensor."""
    return multiples(1 << count.bit_length(), 1, like)
