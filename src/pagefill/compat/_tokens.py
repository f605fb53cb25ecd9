"""Where a peer's new tokens belong: their requests and their slots."""

import torch

from pagefill import env
from pagefill.errors import error_about, refusal, require_tensor, shown
from pagefill.spec.cache import Cache
from pagefill.spec.table import as_integers


def vector(
    name: str, value: torch.Tensor, size: int | str, device: torch.device | None = None
) -> torch.Tensor:
    return as_integers(name, require_tensor(name, value, device), [size])


def bounds_of(name: str, value: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    if len(vector(name, value, "requests + 1", device)) == 0:
        raise refusal(name, shown(value), "[requests + 1] values")
    return value


def is_checked(table: torch.Tensor) -> bool:
    """Whether bad contents raise, as in `pagefill.attention`, rather than spoil their own request."""
    return table.is_cpu or (env.checks_tables() and not torch.cuda.is_current_stream_capturing())


def locate(bounds: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each of `count` rows cut at `bounds`: its request, its place in that, and whether it has one."""
    rows = torch.arange(count, device=bounds.device)
    requests = torch.searchsorted(bounds[1:-1].long().contiguous(), rows, right=True)
    return requests, rows - bounds[requests], (rows >= bounds[0]) & (rows < bounds[-1])


def slots_at(
    entries: torch.Tensor,
    starts: torch.Tensor,
    stops: torch.Tensor,
    positions: torch.Tensor,
    wanted: torch.Tensor,
    cache: Cache,
    table_name: str,
) -> torch.Tensor:
    """The slots of the `wanted` tokens, each at its position in the pages `entries[start:stop]`; else -1."""
    entry = starts + positions // cache.page_size
    listed = (positions >= 0) & (starts >= 0) & (entry >= 0) & (entry < stops.clamp(max=len(entries)))
    pages = entries[entry * listed].long() if len(entries) else entry
    listed &= (pages >= 0) & (pages < cache.pages)
    if is_checked(entries) and (lost := wanted & ~listed).any():
        token = int(lost.nonzero()[0])
        raise error_about(
            table_name,
            f"has no room for new token {token}, at position {int(positions[token])}; "
            f"expected one of the cache's {cache.pages} pages there",
        )
    return torch.where(wanted & listed, pages * cache.page_size + positions % cache.page_size, -1)
