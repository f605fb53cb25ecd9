"""Runs an `attention` call, with what its batch has already derived."""

from collections.abc import Callable

import torch

from pagefill import env
from pagefill.errors import MissingBuild
from pagefill.jit.streams import is_capturing, made_current, stream_of
from pagefill.planner.validation import check_table
from pagefill.runtime.batch_state import require_unchanged, state_of
from pagefill.runtime.gather_indices import check_kept, kept_indices
from pagefill.runtime.gather_path import Gatherer, gathered_table
from pagefill.runtime.memo import Call, checked, require_own_memory
from pagefill.runtime.path_choice import Choice, Setting, choose
from pagefill.spec.batch import Batch
from pagefill.spec.batch_state import BatchState, Indices, PlanKey
from pagefill.spec.call import check_batch
from pagefill.spec.memory import Types
from pagefill.spec.options import Options
from pagefill.spec.problem import Operands, Packing
from pagefill.spec.warm_flags import Layer


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    given: Options,
    out: torch.Tensor | None,
    return_lse: bool,
    lse: torch.Tensor | None = None,
    types: Types | None = None,
    call: Call | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`out`, and lse if it is wanted. This runs for every layer, and is written for speed.

    A caller whose own memo settles what `checked` would give may pass that as `call`.
    """
    table = batch._table
    call = call or checked(q, k, v, table, given, out, types)
    stream = stream_of(q.get_device())
    if stream is None:
        with made_current(q.device):
            return attend(q, k, v, batch, given, out, return_lse, lse)

    setting, tokens = call.setting, q.shape[0]
    problem = setting.problem
    state = batch._states.get(stream)
    launch = state and state.launches.get((setting, tokens))
    if not launch:
        check_batch(table, tokens, problem)
    if out is None:
        out = call.new_out(q)
    else:
        require_own_memory(call, out, q, k, v, given)
    if return_lse and lse is None:
        lse = q.new_empty(tokens, problem.q_heads, dtype=torch.float32)

    checks = env.checks_tables() and not is_capturing(stream) and not q.is_meta
    if checks or (
        tokens == 0 and q.is_cpu
    ):  # the CPU's planner checks, but with no tokens nothing is planned
        check_table(table, tokens, problem.cache, problem.masking)
    if tokens == 0:
        choose(setting, table, tokens)  # what is refused with tokens is refused without
        return out, lse
    if checks:
        require_unchanged(batch, problem.device, stream)
    if checks or not launch:
        launch = _launch(batch, state_of(batch, problem.device, stream), setting, tokens)

    tensors = {}
    for name, for_kernels in call.tensors.items():
        tensors[name] = for_kernels(getattr(given, name))
    try:
        launch(Operands(q, k, v, out, lse, call.options, tensors, call))
    except MissingBuild:
        build = choose(setting, table, tokens).kernel.build
        raise MissingBuild(
            f"PAGEFILL_NO_JIT is set, and the kernel cache lacks [{build}]. To build it, run: "
            f"pagefill warm --backend {setting.backend} {Layer.of(problem).flags()}"
        ) from None
    return out, lse


def kept_plan(
    state: BatchState, setting: Setting, choice: Choice, tokens: int
) -> tuple[torch.Tensor, Indices | None]:
    """The plan, and on the gather path the indices. Either path is planned from the caller's own table."""
    planner, indices, packing = choice.kernel.planner, None, None
    if choice.route is not None:
        indices = kept_indices(state, setting.problem.cache, choice.route)
        packing = Packing(indices.starts, choice.route.capacity)
    key = PlanKey(planner, tokens, choice.route)
    if (plan := state.plans.get(key)) is None:
        plan = state.plans[key] = planner.plan(state.table, tokens, packing)
    return plan, indices


def _launch(batch: Batch, state: BatchState, setting: Setting, tokens: int) -> Callable[[Operands], None]:
    """What runs each of a batch's like layers."""
    choice, problem, table = choose(setting, batch._table, tokens), setting.problem, batch._table
    plan, indices = kept_plan(state, setting, choice, tokens)
    if choice.route is None or indices is None:
        launch = choice.kernel.bind(state.table, tokens, plan)
    else:
        run = choice.kernel.bind(gathered_table(state.table, indices), tokens, plan)
        gatherer = Gatherer(problem, setting.v_transposed, indices)
        route, snapshots = choice.route, state.indices_snapshots

        def launch(operands: Operands) -> None:
            check_kept(table, snapshots, problem.cache, route, indices)
            with gatherer(operands) as gathered:
                run(gathered)

    state.launches[setting, tokens] = launch
    return launch
