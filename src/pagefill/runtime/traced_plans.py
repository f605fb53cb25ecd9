"""Planning as a pure function whose results have sizes known from shapes, for compiled models.

The path is still chosen at run time, since choosing it from symbolic lengths would recompile the model as
they change. So there is a result for each path that may be taken, and only the chosen one's is filled.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from pagefill.errors import PagefillError
from pagefill.jit.streams import current_place, made_current
from pagefill.runtime.dispatch import kept_plan, plan_key
from pagefill.runtime.gather_indices import Indices, indices_key, key_bound
from pagefill.runtime.path_choice import Setting, choose, setting_for
from pagefill.spec.batch import Batch
from pagefill.spec.cache import VECTOR_BYTES, Strides
from pagefill.spec.checks import check_batch
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table

Plans = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""The direct path's plan, the gather path's, and the helper's slots and starts."""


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
    # A guess from shapes alone, so that a plan's maker and its users agree on what it was made for.
    latent = cache.may_be_latent and cache.head_size > max(cache.value_size, 256)
    problem = problem._replace(alignment=VECTOR_BYTES, out_alignment=VECTOR_BYTES, latent=latent)
    return setting_for(problem, backend, path, VECTOR_BYTES)


def _example(size: Any) -> int:
    """A value that a size may have, without tying the trace to it. No plan's length depends on it."""
    return (size.node.hint or VECTOR_BYTES) if isinstance(size, torch.SymInt) else int(size)


def empty_plans(setting: Setting, table: Table, tokens: int) -> Plans:
    sizes, problem = [0, 0, 0, 0], setting.problem
    bound = key_bound(table, problem.cache)
    with contextlib.suppress(PagefillError):  # a path that is refused needs no room
        if setting.path != "gather":
            sizes[0] = setting.direct.planner.size(table, tokens)
    with contextlib.suppress(PagefillError):
        if setting.path == "gather" or (setting.path == "auto" and problem.device.type != "cpu"):
            sizes[1] = setting.gathered(_example(0 if bound is None else bound)).planner.size(table, tokens)
            sizes[2:] = (0, 0) if bound is None else (bound, table.requests + 1)
    direct, gathered, slots, starts = (
        torch.empty(n, dtype=torch.int32, device=problem.device) for n in sizes
    )
    return direct, gathered, slots, starts


def make_plans(setting: Setting, table: Table, tokens: int) -> Plans:
    check_batch(table, tokens, setting.problem)
    choice = choose(setting, table, tokens)
    direct, gathered, slots, starts = empty_plans(setting, table, tokens)
    if tokens == 0:
        return direct, gathered, slots, starts
    with made_current(setting.problem.device):
        plan, indices = kept_plan(
            Batch(table), setting, choice, tokens, current_place(setting.problem.device)
        )
    if choice.route is None:
        return plan, gathered, slots, starts
    if indices is not None and choice.route.name == "helper" and starts.numel():
        slots, starts = indices
    return direct, plan, slots, starts


def planned_batch(setting: Setting, table: Table, tokens: int, plans: Sequence[torch.Tensor]) -> Batch:
    """A batch that has already derived `plans`. A layer whose addresses need another plan makes its own."""
    batch, choice = Batch(table), choose(setting, table, tokens)
    direct, gathered, slots, starts = plans
    with made_current(setting.problem.device):
        place = current_place(setting.problem.device)
    batch._derived[plan_key(choice, tokens, place)] = direct if choice.route is None else gathered
    if choice.route is not None and choice.route.name == "helper" and starts.numel():
        batch._derived[indices_key(setting.problem.cache, choice.route, place)] = Indices(slots, starts)
    return batch
