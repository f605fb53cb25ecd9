"""Planning as a pure function whose results have sizes known from shapes, for compiled models.

The path is still chosen at run time, since choosing it from symbolic lengths would recompile the model as
they change. So there is a result for each path that may be taken, and only the chosen one's is filled.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch

from pagefill.jit.streams import current_stream, made_current
from pagefill.runtime.batch_state import state_of
from pagefill.runtime.dispatch import kept_plan
from pagefill.runtime.gather_indices import key_bound
from pagefill.runtime.path_choice import MAX_KEYS_PER_TOKEN, Choice, Setting, choose, setting_for
from pagefill.spec.batch import Batch
from pagefill.spec.batch_state import BatchState, Indices, IndicesKey
from pagefill.spec.cache import VECTOR_BYTES, Strides
from pagefill.spec.call import check_batch
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table

Plans = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""The plans of the direct path, the gather path and `mixed_precision`; and the helper's slots and starts."""


def traced_setting(problem: Problem, backend: str, path: str) -> Setting:
    """The setting as far as a trace can know it: with no addresses, and sizes fixed if a build needs them."""
    cache = problem.cache
    cache = cache._replace(
        pages=_example(cache.pages),
        page_size=int(cache.page_size),
        heads=int(cache.heads),
        head_size=int(cache.head_size),
        value_size=int(cache.value_size),
        k_strides=Strides(*map(_example, cache.k_strides)),
        v_strides=Strides(*map(_example, cache.v_strides)),
    )
    problem = problem._replace(cache=cache, q_heads=int(problem.q_heads), run=int(problem.run))
    if problem.key_count is not None:
        problem = problem._replace(key_count=int(problem.key_count))
    # A guess from shapes alone, so that a plan's maker and its users agree on what it was made for.
    latent = cache.may_be_latent and cache.head_size > max(cache.value_size, 256)
    problem = problem._replace(alignment=VECTOR_BYTES, out_alignment=VECTOR_BYTES, latent=latent)
    return setting_for(problem, backend, path, VECTOR_BYTES)


def _example(size: Any) -> int:
    """A value that a size may have, without tying the trace to it. No plan's length depends on it."""
    return (size.node.hint or VECTOR_BYTES) if isinstance(size, torch.SymInt) else int(size)


def empty_plans(setting: Setting, table: Table, tokens: int) -> Plans:
    sizes, problem = [0, 0, 0, 0, 0], setting.problem
    bound = key_bound(table, problem.cache)
    if setting.path != "gather":
        sizes[0] = setting.direct.planner.size(table, tokens)
    if setting.path == "gather" or (
        setting.path == "auto" and problem.device.type != "cpu" and problem.key_count is None
    ):
        sizes[1] = setting.gathered(_example(0 if bound is None else bound)).planner.size(table, tokens)
        if bound is not None:  # with a larger one, "auto" does not gather
            most = bound if setting.path == "gather" else torch.sym_min(bound, MAX_KEYS_PER_TOKEN * tokens)
            sizes[3:] = most, table.requests + 1
    if setting.why_exact is None:
        sizes[2] = setting.mixed.planner.size(table, tokens)
    return cast(Plans, tuple(torch.empty(n, dtype=torch.int32, device=problem.device) for n in sizes))


def _place_of(choice: Choice) -> int:
    return 2 if choice.is_mixed else int(choice.route is not None)


def make_plans(setting: Setting, table: Table, tokens: int) -> Plans:
    check_batch(table, tokens, setting.problem)
    choice = choose(setting, table, tokens)
    *plans, slots, starts = empty_plans(setting, table, tokens)
    if tokens > 0:
        with made_current(setting.problem.device):
            plan, indices = kept_plan(BatchState(table), setting, choice, tokens)
            # Calls that share a plan take turns at its counters, which only their stream can see to.
            vars(plan)["_pagefill_stream"] = current_stream(setting.problem.device)
        plans[_place_of(choice)] = plan
        if indices is not None and choice.route is not None and choice.route.name == "helper" and len(starts):
            slots, starts = indices
    return cast(Plans, (*plans, slots, starts))


def planned_batch(setting: Setting, table: Table, tokens: int, plans: Sequence[torch.Tensor]) -> Batch:
    """A batch that has already derived `plans`. A layer that cannot use them makes its own."""
    batch, choice = Batch(table), choose(setting, table, tokens)
    plan, (slots, starts) = plans[_place_of(choice)], plans[3:]
    device, cache = setting.problem.device, setting.problem.cache
    with made_current(device):
        stream = current_stream(device)
    if vars(plan).get("_pagefill_stream") == stream:
        state = state_of(batch, device, stream)
        state.plans[choice.kernel.planner, tokens, choice.route] = plan
        if choice.route is not None and choice.route.name == "helper" and starts.numel():
            state.indices[IndicesKey(cache.pages, cache.page_size, choice.route)] = Indices(slots, starts)
    return batch
