"""The operators in `torch.ops.pagefill`. The public calls go through them while they are being traced.

`attention` and `gather` are composite: each becomes a pure operator for what layers share, recorded once a
trace, and one that does a layer's work. No argument is named `out`, which the compiler treats specially.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefill import env
from pagefill.jit.streams import current_stream, is_capturing, made_current
from pagefill.jit.torch_library import once_a_trace, operator
from pagefill.planner.validation import check_table
from pagefill.runtime import batch_state, dispatch, positions
from pagefill.runtime.gather_indices import checked_route, fresh_indices, key_bound, no_bound
from pagefill.runtime.gather_path import copy_rows, dtype_of_copy, empty_rows
from pagefill.runtime.memo import checked
from pagefill.runtime.merge import join
from pagefill.runtime.operator_options import Flat, flatten, on_device, unflatten
from pagefill.runtime.traced_plans import Plans, empty_plans, make_plans, planned_batch, traced_setting
from pagefill.runtime.write import store
from pagefill.spec.batch_state import Indices, Route
from pagefill.spec.cache import Cache
from pagefill.spec.call import check_batch, describe_call, describe_pool
from pagefill.spec.options import KINDS, Options
from pagefill.spec.problem import Problem
from pagefill.spec.scales import Scale
from pagefill.spec.table import Table, as_integers
from pagefill.spec.write import describe_write

_SCALE = KINDS["k_scale"]


def traced_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Table,
    given: Options,
    out: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """The part of `attention` that the compiler reads as Python."""
    given = Options(*[on_device(getattr(given, name), kind, q) for name, kind in KINDS.items()])
    problem, options = describe_call(q, k_cache, v_cache, table, given, out)
    check_batch(table, q.shape[0], problem)
    if out is None:
        out = q.new_empty(q.shape[0], q.shape[1], problem.cache.value_size, dtype=problem.out_dtype)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    torch.ops.pagefill.attention(q, k_cache, v_cache, *table, *flatten(options), out, lse)
    return out, lse


def traced_write(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | Sequence[int],
    k_scale: Scale | None,
    v_scale: Scale | None,
    compute: bool,
    cache_format: str,
) -> None:
    """The same for `write_kv`."""
    slots = as_integers("slots", slots, ["tokens"])
    k_scale, v_scale = on_device(k_scale, _SCALE, k_cache), on_device(v_scale, _SCALE, k_cache)
    _, k_side, v_side = describe_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute, cache_format)
    scales = k_side.scale, None if v_side is None else v_side.scale
    given, computed = ((None, None), scales) if compute else (scales, (None, None))
    flat = *_SCALE.to_operator(given[0]), *_SCALE.to_operator(given[1])
    torch.ops.pagefill.write_kv(k, v, k_cache, v_cache, slots, *flat, *computed, cache_format)


def traced_locate(table: Table, tokens: int, page_size: int, as_slots: bool) -> Tensor:
    """The same for `Batch.positions` and `Batch.slots`."""
    return torch.ops.pagefill.locate(*table, tokens, page_size, as_slots)  # type: ignore[no-any-return]


@operator("output", "lse", composite=True)
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Table,
    options: Flat,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    table = _on(q.device, table)
    problem = _problem(q, k_cache, v_cache, table, options, output.dtype)
    facts = (table.max_kv_tokens, table.share_prefixes, options.backend, options.path, problem, q.shape[0])
    plans = once_a_trace(
        _tensors(table), facts, lambda: plan(q, k_cache, v_cache, table, options, output.dtype)
    )
    attend(q, k_cache, v_cache, table, options, list(plans), output, lse)


@operator()
def plan(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Table, options: Flat, out_dtype: torch.dtype
) -> Plans:
    """Of `q` and the caches, only shapes and types are used."""
    problem = _problem(q, k_cache, v_cache, table, options, out_dtype)
    return make_plans(traced_setting(problem, options.backend, options.path), table, q.shape[0])


@plan.fake
def _(q: Tensor, table: Table, options: Flat, **rest: Any) -> Plans:
    problem = _problem(q=q, table=table, options=options, **rest)
    return empty_plans(traced_setting(problem, options.backend, options.path), table, q.shape[0])


@operator("output", "lse")
def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Table,
    options: Flat,
    plans: list[Tensor],
    output: Tensor,
    lse: Tensor | None,
) -> None:
    given = unflatten(options)
    problem = checked(q, k_cache, v_cache, table, given, output).setting.problem
    batch = planned_batch(traced_setting(problem, options.backend, options.path), table, q.shape[0], plans)
    dispatch.attend(q, k_cache, v_cache, batch, given, output, lse is not None, lse)


@operator(composite=True)
def gather(
    k_cache: Tensor, v_cache: Tensor | None, cache_format: str, table: Table
) -> tuple[Tensor, Tensor, Tensor]:
    table, cache = _on(k_cache.device, table), describe_pool(k_cache, v_cache, table, cache_format)
    facts = (table.max_kv_tokens, table.form, table.run, cache.pages, cache.page_size)
    slots, starts = once_a_trace(
        _tensors(table), facts, lambda: gather_indices(k_cache, v_cache, cache_format, table)
    )
    return *gather_rows(k_cache, v_cache, cache_format, slots, starts), starts


@operator()
def gather_indices(
    k_cache: Tensor, v_cache: Tensor | None, cache_format: str, table: Table
) -> tuple[Tensor, Tensor]:
    """Of the caches, only shapes are used."""
    cache, device = describe_pool(k_cache, v_cache, table, cache_format), k_cache.device
    with made_current(device):
        if device.type == "cpu" or (env.checks_tables() and not is_capturing(current_stream(device))):
            check_table(table, None, cache, None)
        slots, starts = fresh_indices(
            table, cache, checked_route(Route("helper", _bound(table, cache), True), table)
        )
    return slots, starts


@gather_indices.fake
def _(k_cache: Tensor, v_cache: Tensor | None, cache_format: str, table: Table) -> tuple[Tensor, Tensor]:
    rows = _bound(table, describe_pool(k_cache, v_cache, table, cache_format)) + table.requests
    return k_cache.new_empty(rows, dtype=torch.int32), k_cache.new_empty(
        table.requests + 1, dtype=torch.int32
    )


@operator()
def gather_rows(
    k_cache: Tensor, v_cache: Tensor | None, cache_format: str, slots: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Without `v_cache`, V is empty."""
    cache = describe_pool(k_cache, v_cache, None, cache_format)
    with made_current(k_cache.device):
        k, v = copy_rows(cache, k_cache, v_cache, Indices(slots, starts), dtype_of_copy(cache))
    return k, k.new_empty(0) if v is None else v


@gather_rows.fake
def _(
    k_cache: Tensor, v_cache: Tensor | None, cache_format: str, slots: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    cache = describe_pool(k_cache, v_cache, None, cache_format)
    k, v = empty_rows(cache, k_cache, v_cache, slots.shape[0], dtype_of_copy(cache))
    return k, k.new_empty(0) if v is None else v


@operator("k_cache", "v_cache", "k_computed", "v_computed")
def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    k_number: float | None,
    v_scale: Tensor | None,
    v_number: float | None,
    k_computed: Tensor | None,
    v_computed: Tensor | None,
    cache_format: str,
) -> None:
    if k_computed is None:
        scales = _SCALE.from_operator(k_scale, k_number), _SCALE.from_operator(v_scale, v_number)
        store(k, v, k_cache, v_cache, slots, *scales, False, cache_format)
    else:
        store(k, v, k_cache, v_cache, slots, k_computed, v_computed, True, cache_format)


@operator()
def locate(table: Table, tokens: int, page_size: int, as_slots: bool) -> Tensor:
    return positions.locate(table, tokens, page_size, as_slots)


@locate.fake
def _(table: Table, tokens: int, page_size: int, as_slots: bool) -> Tensor:
    return torch.empty(tokens, dtype=torch.int64, device=positions.device_of(table))


@operator("output", "lse")
def merge(outs: list[Tensor], lses: Tensor, output: Tensor, lse: Tensor) -> None:
    join(outs, lses, output, lse)


@operator()
def upload(tensor: Tensor, device: torch.device) -> Tensor:
    with made_current(device):
        batch_state.refuse_capture("A table or scale", current_stream(device))
        return batch_state.upload(tensor, device)


@upload.fake
def _(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.new_empty(tensor.shape, device=device)


attend.fake(lambda **arguments: None)
write_kv.fake(lambda **arguments: None)
merge.fake(lambda **arguments: None)


def _problem(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Table, options: Flat, out_dtype: torch.dtype
) -> Problem:
    return describe_call(q, k_cache, v_cache, table, unflatten(options), None)[0]._replace(
        out_dtype=out_dtype
    )


def _on(device: torch.device, table: Table) -> Table:
    def moved(field: Any) -> Any:
        if not isinstance(field, Tensor) or field.device == device:
            return field
        return once_a_trace([field], device, lambda: upload(field, device))

    return Table._make(map(moved, table))


def _tensors(table: Table) -> list[Tensor | None]:
    return [field if isinstance(field, Tensor) else None for field in table]


def _bound(table: Table, cache: Cache) -> int:
    if (bound := key_bound(table, cache)) is None:
        raise no_bound("a compiled gather")
    return bound
