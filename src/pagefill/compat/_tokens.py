"""Where a peer's new tokens belong: their requests and their slots."""

import functools

import torch

from pagefill import env
from pagefill.errors import error_about, refusal, require_tensor, shown
from pagefill.jit.streams import stream_of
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


def mark_bad(
    lens: torch.Tensor, sound: torch.Tensor, name: str, values: torch.Tensor, accepted: str
) -> torch.Tensor:
    """`lens`, with -1 where an entry of `values` is not `sound`. On a GPU that makes its request NaN."""
    if is_checked(lens) and (bad := ~sound & (lens >= 0)).any():
        request = int(bad.nonzero()[0])
        raise refusal(f"{name}[{request}]", int(values[request]), accepted)
    return torch.where(sound, lens, -1)


def multiples(count: int, step: int, like: torch.Tensor) -> torch.Tensor:
    """The first `count` multiples of `step`, from 0, on `like`'s device. Callers share it, and only read."""
    if not torch.compiler.is_compiling() and type(like) is torch.Tensor:
        stream = stream_of(like.get_device())
        if stream is not None and stream[2] is None:  # a graph must hold all that it reads
            return _kept_multiples(count, step, like.device, stream)
    return _multiples(count, step, like.device)


def _multiples(count: int, step: int, device: torch.device, stream: object = None) -> torch.Tensor:
    dtype = torch.int32 if count * step < 2**31 else torch.int64
    if step == 0:
        return torch.zeros(count, dtype=dtype, device=device)
    return torch.arange(0, count * step, step, dtype=dtype, device=device)


_kept_multiples = functools.lru_cache(64)(_multiples)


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
) -> torch.Tensor:
    """The slots of the `wanted` tokens, each at its position in the pages `entries[start:stop]`; else -1."""
    entry = starts + positions // cache.page_size
    listed = (positions >= 0) & (starts >= 0) & (entry >= 0) & (entry < stops.clamp(max=len(entries)))
    pages = entries[entry * listed].long() if len(entries) else entry
    listed &= (pages >= 0) & (pages < cache.pages)
    return torch.where(wanted & listed, pages * cache.page_size + positions % cache.page_size, -1)


def require_slots(table_name: str, slots: torch.Tensor, first: int, cache_slots: int) -> None:
    """Refuse the table unless each of `slots`, of the new tokens from number `first` on, is in the cache."""
    if (lost := (slots < 0) | (slots >= cache_slots)).any():
        token = first + int(lost.nonzero()[0])
        raise error_about(
            table_name, f"has no room for new token {token}; expected a page of the cache there"
        )
