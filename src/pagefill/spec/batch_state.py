"""What the layers of a batch share. Each thing is derived on first use, and kept on the batch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from pagefill.spec.problem import Operands
from pagefill.spec.table import Table

Stream = tuple[int, int, int | None]
"""Where work is queued: the device's index, its current stream, and the id of the graph being captured."""


class Route(NamedTuple):
    """How a gather comes by its indices: it reuses a page list, or a helper kernel works them out."""

    name: Literal["reuse", "helper"]
    capacity: int
    """The keys that there is room for."""
    mark_bad: bool = False
    """Whether a request that cannot be gathered gets one row of NaN, for kernels that have no planner."""


class Indices(NamedTuple):
    """Key j of request b is gathered from slot `slots[starts[b] + j]`."""

    slots: torch.Tensor
    starts: torch.Tensor


PlanKey = tuple[Hashable, int, Route | None]
"""The planner, the count of tokens, and the route, since a plan holds its route's starts."""


class IndicesKey(NamedTuple):
    pages: int
    page_size: int
    route: Route


@dataclass(slots=True)
class BatchState:
    """For one Stream: nothing orders work across streams, and a graph must hold all that it replays."""

    table: Table
    """With all of its tensors on the device."""
    plans: dict[PlanKey, torch.Tensor] = field(default_factory=dict)
    indices: dict[IndicesKey, Indices] = field(default_factory=dict)
    launches: dict[tuple[Hashable, int], Callable[[Operands], None]] = field(default_factory=dict)
    """By kind of layer and count of tokens: all that a warm call has to look up."""
    gathers: dict[tuple[int, int], tuple[Route, torch.Tensor]] = field(default_factory=dict)
    """By the pool's pages and page size: the public `gather`'s route and `cu_seqlens_k`."""
    table_snapshot: dict[str, torch.Tensor] | None = None
    """For PAGEFILL_CHECK: what all this was derived from, by argument."""
    indices_snapshots: dict[IndicesKey, list[torch.Tensor]] = field(default_factory=dict)
    """What PAGEFILL_CHECK_GATHER first saw, by request."""
