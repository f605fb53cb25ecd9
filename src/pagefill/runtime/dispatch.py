"""Runs an `attention` call, with what its batch has already derived."""

from collections.abc import Callable

import torch

from pagefill import env
from pagefill.errors import MissingBuild
from pagefill.jit.streams import is_capturing, made_current, stream_of
from pagefill.planner.validation import check_key_indices, check_table
from pagefill.runtime.batch_state import require_unchanged, state_of
from pagefill.runtime.gather_indices import check_kept, kept_indices
from pagefill.runtime.gather_path import Gatherer, gathered_table
from pagefill.runtime.memo import Call, checked, recall_call, require_own_memory
from pagefill.runtime.path_choice import Choice, Prepared, Setting, choose
from pagefill.spec.batch import Batch
from pagefill.spec.batch_state import BatchState, Indices, Stream
from pagefill.spec.call import check_batch
from pagefill.spec.memory import Types
from pagefill.spec.options import Options
from pagefill.spec.problem import Operands, Packing
from pagefill.spec.table import Table
from pagefill.spec.warm_flags import Layer

_MAX_PREPARED = 1024
_new = tuple.__new__  # a NamedTuple's own is Python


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
    if call is None:
        call = (
            recall_call((q, k, v, table, given, out, types)) if types else checked(q, k, v, table, given, out)
        )
    stream = stream_of(q.get_device())
    if stream is None:
        with made_current(q.device):
            return attend(q, k, v, batch, given, out, return_lse, lse)

    setting, tokens = call.setting, q.shape[0]
    problem = setting.problem
    state = batch._states.get(stream)
    launch = state and state.launches.get((setting, tokens))
    prepared = None if launch else checked_batch(setting, table, tokens)
    if out is None:
        out = call.new_out(q)
    else:
        require_own_memory(call, tokens - 1, out, q, k, v, given)
    if return_lse and lse is None:
        lse = q.new_empty(tokens, problem.q_heads, dtype=torch.float32)

    checks = env.checks_tables() and not is_capturing(stream) and not q.is_meta
    if problem.key_count is not None:
        if checks or q.is_cpu:
            check_key_indices(table, given.key_indices, problem.cache)
    elif checks or (tokens == 0 and q.is_cpu):  # the CPU's planner checks, but not if there are no tokens
        check_table(table, tokens, problem.cache, problem.masking)
    if tokens == 0:
        choose(setting, table, tokens)  # what is refused with tokens is refused without
        return out, lse
    if checks:
        require_unchanged(batch, problem.device, stream)
    if checks or not launch:
        launch = _launch(batch, stream, setting, tokens, prepared)

    tensors = {}
    for name in call.tensors:
        tensors[name] = call.tensors[name](getattr(given, name))
    try:
        launch(_new(Operands, (q, k, v, out, lse, call.options, tensors, call)))
    except MissingBuild:
        build = choose(setting, table, tokens).kernel.build
        raise MissingBuild(
            f"PAGEFILL_NO_JIT is set, and the kernel cache lacks [{build}]. To build it, run: "
            f"pagefill warm --backend {setting.backend} {Layer.of(problem).flags()}"
        ) from None
    return out, lse


def attend_once(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: Table,
    call: Call,
    prepared: Prepared,
    stream: Stream,
) -> torch.Tensor:
    """For a table that only this layer uses, in a call on the direct path whose like `attend` has made.

    It has no options that are tensors, and gives no lse.
    """
    out, launch = call.new_out(q), prepared.choice.kernel.bind(table, prepared.make_plan(table, None), stream)
    launch(_new(Operands, (q, k, v, out, None, call.options, {}, call)))
    return out


def checked_batch(setting: Setting, table: Table, tokens: int) -> Prepared | None:
    """Check a batch's shapes, or recall that they have passed. Only a table on the GPU is prepared for."""
    key = table.signature(), tokens
    prepared = setting.prepared.get(key)
    if prepared is None:
        check_batch(table, tokens, setting.problem)
        if key[0] is not None and tokens:
            if len(setting.prepared) >= _MAX_PREPARED:
                setting.prepared.clear()
            choice = choose(setting, table, tokens)
            prepared = setting.prepared[key] = Prepared(choice, choice.kernel.planner.prepare(table, tokens))
    return prepared


def kept_plan(
    state: BatchState, setting: Setting, choice: Choice, tokens: int, prepared: Prepared | None = None
) -> tuple[torch.Tensor, Indices | None]:
    """The plan, and on the gather path the indices. Either path is planned from the caller's own table."""
    planner, indices, packing = choice.kernel.planner, None, None
    if choice.route is not None:
        indices = kept_indices(state, setting.problem.cache, choice.route)
        packing = Packing(indices.starts, choice.route.capacity)
    key = planner, tokens, choice.route
    if (plan := state.plans.get(key)) is None:
        make_plan = prepared.make_plan if prepared else planner.prepare(state.table, tokens)
        plan = state.plans[key] = make_plan(state.table, packing)
    return plan, indices


def _launch(
    batch: Batch, stream: Stream, setting: Setting, tokens: int, prepared: Prepared | None
) -> Callable[[Operands], None]:
    """What runs each of a batch's like layers."""
    problem, table = setting.problem, batch._table
    state = state_of(batch, problem.device, stream, prepared is not None)
    choice = prepared.choice if prepared else choose(setting, table, tokens)
    plan, indices = kept_plan(state, setting, choice, tokens, prepared)
    if choice.route is None or indices is None:
        launch = choice.kernel.bind(state.table, plan, stream)
    else:
        run = choice.kernel.bind(gathered_table(state.table, indices), plan, stream)
        gatherer = Gatherer(problem, setting.v_transposed, indices)
        route, snapshots = choice.route, state.indices_snapshots

        def launch(operands: Operands) -> None:
            check_kept(table, snapshots, problem.cache, route, indices)
            with gatherer(operands) as gathered:
                run(gathered)

    state.launches[setting, tokens] = launch
    return launch
