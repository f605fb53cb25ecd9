"""Runs a checked `attention` call, with what its batch has already derived."""

from collections.abc import Hashable
from threading import get_ident
from typing import Any, NamedTuple

import torch

from pagefill import env
from pagefill.backends.base import Kernel
from pagefill.errors import MissingBuild
from pagefill.jit.streams import HOST, Place, is_capturing, made_current, place_of
from pagefill.planner.validation import check_table
from pagefill.runtime.batch_state import device_table, kept
from pagefill.runtime.gather_indices import Indices, check_kept, kept_indices
from pagefill.runtime.gather_path import Gatherer, gathered_table
from pagefill.runtime.memo import checked, require_own_memory
from pagefill.runtime.path_choice import Choice, Setting, choose
from pagefill.spec.batch import Batch
from pagefill.spec.checks import check_batch
from pagefill.spec.problem import Operands, Packing
from pagefill.spec.scales import Scale
from pagefill.spec.table import Table
from pagefill.spec.warm_flags import Layer


class Launch(NamedTuple):
    """All that like layers of one batch need in one place, so that a warm call looks up one thing."""

    kernel: Kernel
    table: Table
    plan: torch.Tensor
    scratch: torch.Tensor | None
    gatherer: Gatherer | None


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    keywords: tuple[Any, ...],
    lse: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`out`, and lse if it is wanted. This runs for every layer, and is written for speed."""
    table = batch._table
    call = checked(q, k, v, table, keywords)
    place = place_of(q.get_device())
    if place is None:
        with made_current(q.device):
            return attend(q, k, v, batch, keywords, lse)

    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    setting, (scale, softcap, q_scale, k_scale, v_scale), _ = call
    sink_logits, slopes, q_tensor, k_tensor, v_tensor, out, return_lse = keywords[5:12]
    problem = setting.problem
    tokens, heads, cache = q.shape[0], problem.q_heads, problem.cache
    key = setting, tokens, place, get_ident()
    launch = batch._derived.get(key)
    if launch is None:
        check_batch(table, tokens, problem)
    if out is None:
        out = q.new_empty(tokens, heads, cache.value_size, dtype=problem.out_dtype)
    else:
        require_own_memory(call, out, q, k, v, keywords)
    if return_lse and lse is None:
        lse = q.new_empty(tokens, heads, dtype=torch.float32)

    # The CPU's planner checks the table, but with no tokens nothing is planned.
    if (env.checks_tables() and not is_capturing(place)) or (tokens == 0 and place is HOST):
        check_table(table, tokens, cache, problem.masking)
    if tokens == 0:
        choose(setting, table, tokens)  # what is refused with tokens is refused without
        return out, lse
    if launch is None:
        launch = batch._derived[key] = _prepare(batch, setting, tokens, place)
    kernel, table, plan, scratch, gatherer = launch

    if sink_logits is not None:
        sink_logits = sink_logits.float().contiguous()
    if slopes is not None:
        slopes = slopes.float().expand(table.requests, heads)
    if q_scale is None:
        q_scale = _spread(q_tensor, tokens, heads)
    if k_scale is None:
        k_scale = _spread(k_tensor, cache.pages, cache.page_size, cache.heads)
    if v_scale is None:
        v_scale = _spread(v_tensor, cache.pages, cache.page_size, cache.heads)
    if gatherer is not None:
        if env.checks_gather() and not is_capturing(place):
            check_kept(batch, cache, gatherer.route, gatherer.indices, problem.device, place)
        k, v, k_scale, v_scale = gatherer(k, v, k_scale, v_scale)
    operands = Operands(q, k, v, out, lse, scale, softcap, sink_logits, slopes, q_scale, k_scale, v_scale)
    try:
        kernel.run(operands, table, plan, scratch)
    except MissingBuild:
        raise MissingBuild(
            f"PAGEFILL_NO_JIT is set, and the kernel cache lacks [{kernel.build}]. To build it, run: "
            f"pagefill warm --backend {setting.backend} {Layer.of(problem).flags()}"
        ) from None
    return out, lse


def plan_key(choice: Choice, tokens: int, place: Place) -> Hashable:
    """A plan holds its route's starts, and the layers of one batch may take different routes."""
    return choice.kernel.planner, tokens, choice.route, place


def kept_plan(
    batch: Batch, setting: Setting, choice: Choice, tokens: int, place: Place
) -> tuple[torch.Tensor, Indices | None]:
    """The plan, and on the gather path the indices. Either path is planned from the caller's own table."""
    device, planner = setting.problem.device, choice.kernel.planner
    table, indices, packing = device_table(batch, device, place), None, None
    if choice.route is not None:
        indices = kept_indices(batch, setting.problem.cache, choice.route, device, place)
        packing = Packing(indices.starts, choice.route.capacity)
    return kept(batch, plan_key(choice, tokens, place), lambda: planner.plan(table, tokens, packing)), indices


def _prepare(batch: Batch, setting: Setting, tokens: int, place: Place) -> Launch:
    choice = choose(setting, batch._table, tokens)
    plan, indices = kept_plan(batch, setting, choice, tokens, place)
    kernel, table = choice.kernel, device_table(batch, setting.problem.device, place)
    # A call may be several launches, and another thread's can come between them on the same stream.
    scratch = kept(batch, ("scratch", kernel.scratch_key, place, get_ident()), kernel.scratch)
    if choice.route is None or indices is None:
        return Launch(kernel, table, plan, scratch, None)
    gatherer = Gatherer(setting.problem, setting.v_transposed, choice.route, indices)
    return Launch(kernel, gathered_table(table, indices), plan, scratch, gatherer)


def _spread(scale: torch.Tensor, *shape: int) -> torch.Tensor:
    """A checked scale as backends take it: fp32 of `shape`, with stride 0 where shared."""
    if scale.dtype is not torch.float32:
        scale = scale.float()
    return (scale if scale.dim() <= len(shape) else scale.reshape(1)).expand(*shape)
