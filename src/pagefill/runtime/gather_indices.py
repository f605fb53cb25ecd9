"""The gather's indices: which slot each gathered row comes from, and where each request's rows start."""

import functools
import importlib
import itertools
from types import ModuleType
from typing import Literal, NamedTuple

import torch

from pagefill.errors import PagefillError, refusal
from pagefill.jit.streams import Place
from pagefill.kv import on_cpu
from pagefill.runtime.batch_state import device_table, kept, moved
from pagefill.spec.batch import Batch
from pagefill.spec.cache import Cache
from pagefill.spec.limits import MAX_SLOTS
from pagefill.spec.table import Table

# Reusing a page list costs scratch for all of its entries, so it may exceed max_kv_tokens by only so much.
SPARE_FACTOR = 2
SPARE_ENTRIES = 1024


class Route(NamedTuple):
    name: Literal["reuse", "helper"]
    capacity: int
    """The keys that there is room for."""
    mark_bad: bool = False
    """Whether a request that cannot be gathered gets one row of NaN, for kernels that have no planner."""


class Indices(NamedTuple):
    slots: torch.Tensor
    starts: torch.Tensor


def kernels_for(device: torch.device) -> ModuleType:
    """`kernels.on_cpu` or `kernels.on_gpu`."""
    if device.type not in ("cpu", "cuda"):
        raise refusal("the tensors' device", device, "the CPU or a GPU")
    return on_cpu if device.type == "cpu" else _on_gpu()


@functools.cache
def _on_gpu() -> ModuleType:
    try:
        return importlib.import_module("pagefill.kv.on_gpu")
    except ImportError as error:
        raise PagefillError(f"The tensors are on a GPU, which needs Triton ({error})") from error


def key_bound(table: Table, cache: Cache) -> int | None:
    """A bound on the sum of the lengths that needs no look at the table's contents."""
    if table.max_kv_tokens is None and table.form == "page_list":
        assert table.entries is not None
        return table.entries.shape[0] * cache.page_size
    return table.max_kv_tokens


def no_bound(reader: str) -> PagefillError:
    return PagefillError(
        f"max_kv_tokens is None, but {reader} must size its copy without reading the lengths; "
        "expected a batch made with max_kv_tokens, an upper bound on their sum"
    )


def route_for(
    table: Table, cache: Cache, device: torch.device, mark_bad: bool = False, may_reuse: bool = True
) -> Route:
    """How to come by the indices. Only contents that are on the host are looked at."""
    capacity = key_bound(table, cache)
    if capacity is None:
        if device.type != "cpu":
            raise no_bound("a gather on a GPU")
        capacity = int(on_cpu.key_spans(table, cache)[1].sum())
    elif may_reuse and _is_reusable(table, cache, capacity):
        assert table.entries is not None
        return checked_route(Route("reuse", table.entries.shape[0]), table)
    return checked_route(Route("helper", capacity, mark_bad), table)


def checked_route(route: Route, table: Table) -> Route:
    if route.capacity + table.requests >= MAX_SLOTS:
        raise refusal(
            "max_kv_tokens", f"{route.capacity}, given or implied", "fewer than 2^31 keys to gather"
        )
    return route


def _is_reusable(table: Table, cache: Cache, bound: int) -> bool:
    """Whether `page_indices` and `kv_indptr` already are the slots and the starts."""
    if table.form != "page_list" or cache.page_size != 1 or table.rule in ("mask", "tree_mask"):
        return False
    assert table.entries is not None and table.starts is not None
    if table.entries.shape[0] > SPARE_FACTOR * bound + SPARE_ENTRIES:
        return False
    if table.kv_lens is None:
        return True
    return table.kv_lens.is_cpu and table.starts.is_cpu and table.kv_lens.equal(table.starts.diff())


def indices_key(cache: Cache, route: Route, place: Place) -> tuple[object, ...]:
    return "indices", cache.pages, cache.page_size, route, place


def kept_indices(batch: Batch, cache: Cache, route: Route, device: torch.device, place: Place) -> Indices:
    table = device_table(batch, device, place)
    if route.name == "reuse":
        assert table.entries is not None and table.starts is not None
        return Indices(table.entries, table.starts)
    return kept(batch, indices_key(cache, route, place), lambda: fresh_indices(table, cache, route))


def fresh_indices(table: Table, cache: Cache, route: Route) -> Indices:
    """From the general helper, whatever the route."""
    kernels = kernels_for(table.cu_seqlens_q.device)
    return Indices(*kernels.gather_indices(table, cache, route.capacity, route.mark_bad))


def check_kept(
    batch: Batch, cache: Cache, route: Route, indices: Indices, device: torch.device, place: Place
) -> None:
    """Raise unless the indices, as they were when first checked, match fresh ones. This waits for the GPU."""
    # Reused indices are the caller's tensors, and change with them. Only a copy can show that they did.
    old = kept(batch, ("snapshot", *indices_key(cache, route, place)), lambda: _by_request(indices, cache))
    new = _by_request(fresh_indices(moved(batch._table, device, place), cache, route), cache)
    for request, (was, now) in enumerate(zip(old, new, strict=True)):
        if was.equal(now):
            continue
        common = min(len(was), len(now))
        differing = (was[:common] != now[:common]).nonzero()
        position = int(differing[0]) if len(differing) else common
        before, after = (
            f"slot {int(keys[position])}" if position < len(keys) else "no key" for keys in (was, now)
        )
        raise PagefillError(
            f"batch has stale gather indices: request {request}, position {position} was {before}, and its "
            f"table now gives {after}; expected a new Batch after any change to a table"
        )


def _by_request(indices: Indices, cache: Cache) -> list[torch.Tensor]:
    """A copy on the host of each request's slots, with -1 for any outside the pool."""
    slots, starts = indices.slots.cpu().long(), indices.starts.clamp(min=0).tolist()
    slots = slots.where((slots >= 0) & (slots < cache.slots), -1)
    return [slots[start:stop] for start, stop in itertools.pairwise(starts)]
