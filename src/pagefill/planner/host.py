"""A CPU plan is the list of checked requests."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pagefill.errors import refusal
from pagefill.planner.validation import Request, check_table, query_bounds
from pagefill.spec.cache import Cache, Strides
from pagefill.spec.masking import Masking
from pagefill.spec.problem import Packing
from pagefill.spec.table import Table

_FIELDS = len(Request._fields)


@dataclass(frozen=True)
class CpuPlanner:
    pages: int
    page_size: int
    masking: Masking
    is_indexed: bool = False
    """With `key_indices`, the plan is only where the real tokens end."""

    def size(self, table: Table, tokens: int) -> int:
        return 1 if self.is_indexed else 2 * _FIELDS * table.requests  # each field is an int64

    def plan(self, table: Table, tokens: int, packing: Packing | None) -> torch.Tensor:
        if self.is_indexed:
            return torch.tensor(query_bounds(table, tokens)[-1:], dtype=torch.int32, device="cpu")
        requests = check_table(table, tokens, self._pool(), self.masking)
        if packing is not None:
            starts = packing.starts.tolist()
            requests = [request._replace(start=starts[request.number]) for request in requests]
            needed = max((request.start + request.kv_len for request in requests), default=0)
            if needed > packing.capacity:
                raise refusal("max_kv_tokens", packing.capacity, f"at least the {needed} keys to gather")
        words = [field for request in requests for field in request]
        return torch.tensor(words, dtype=torch.int64, device="cpu").view(torch.int32)

    def prepare(self, table: Table, tokens: int) -> Callable[[Table, Packing | None], torch.Tensor]:
        return lambda table, packing: self.plan(table, tokens, packing)

    def _pool(self) -> Cache:
        """A cache of this many pages of this size. No more of it bears on a table, so layers can share."""
        unused = Strides(0, 0, 0)
        return Cache("paged", torch.float32, self.pages, self.page_size, 1, 1, 1, unused, unused)


def read_plan(plan: torch.Tensor) -> list[Request]:
    if plan.numel() == 0:
        return []
    return [Request(*fields) for fields in plan.view(torch.int64).view(-1, _FIELDS).tolist()]
