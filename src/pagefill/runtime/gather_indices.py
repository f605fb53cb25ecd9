"""The gather's indices: which slot each gathered row comes from, and where each request's rows start."""

import functools
import importlib
import itertools
from types import ModuleType

import torch

from pagefill import env
from pagefill.errors import PagefillError, refusal
from pagefill.jit import recording
from pagefill.jit.streams import current_stream, is_capturing
from pagefill.kv import on_cpu
from pagefill.runtime.batch_state import moved
from pagefill.spec.batch_state import BatchState, Indices, IndicesKey, Route
from pagefill.spec.cache import Cache
from pagefill.spec.limits import MAX_SLOTS
from pagefill.spec.spans import key_spans
from pagefill.spec.table import Table

# Reusing a page list costs scratch for all of its entries, so it may exceed max_kv_tokens by only so much.
SPARE_FACTOR = 2
SPARE_ENTRIES = 1024


def kernels_for(device: torch.device) -> ModuleType:
    """`kv.on_cpu` or `kv.on_gpu`."""
    if device.type not in ("cpu", "cuda") and not recording.current():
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
        capacity = int(key_spans(table, cache.pages, cache.page_size).sound_lengths().sum())
    elif may_reuse and device.type != "meta" and _is_reusable(table, cache, capacity):
        assert table.entries is not None
        return checked_route(Route("reuse", table.entries.shape[0]), table)
    return checked_route(Route("helper", capacity, mark_bad), table)


def checked_route(route: Route, table: Table) -> Route:
    if route.capacity + table.requests >= MAX_SLOTS:
        accepted = f"at most {MAX_SLOTS - 1 - table.requests}, since a gather adds a row for each request"
        raise refusal("max_kv_tokens", f"{route.capacity}, given or implied", accepted)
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


def kept_indices(state: BatchState, cache: Cache, route: Route) -> Indices:
    table, key = state.table, IndicesKey(cache.pages, cache.page_size, route)
    if route.name == "reuse":
        assert table.entries is not None and table.starts is not None
        return Indices(table.entries, table.starts)
    if key not in state.indices:
        state.indices[key] = fresh_indices(table, cache, route)
    return state.indices[key]


def fresh_indices(table: Table, cache: Cache, route: Route) -> Indices:
    """From the general helper, whatever the route."""
    kernels = kernels_for(table.cu_seqlens_q.device)
    return Indices(*kernels.gather_indices(table, cache, route.capacity, route.mark_bad))


def check_kept(
    table: Table,
    snapshots: dict[IndicesKey, list[torch.Tensor]],
    cache: Cache,
    route: Route,
    indices: Indices,
) -> None:
    """If a switch asks, wait for the GPU, and raise unless the indices as first seen match fresh ones."""
    device = indices.slots.device
    if not (env.checks_gather() or env.checks_tables()) or device.type == "meta":
        return
    if is_capturing(stream := current_stream(device)):
        return
    # Reused indices are the caller's tensors, and change with them. Only a copy can show that they did.
    old = snapshots.setdefault(IndicesKey(cache.pages, cache.page_size, route), _by_request(indices, cache))
    new = _by_request(fresh_indices(moved(table, device, stream), cache, route), cache)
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
