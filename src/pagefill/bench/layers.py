"""Whole forward passes over one-token pages: what it is worth to derive a batch's metadata only once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

import pagefill
from pagefill.bench import call
from pagefill.bench.inputs import Inputs, make_inputs
from pagefill.bench.results import Result, Row, noting
from pagefill.bench.settings import Settings
from pagefill.bench.setups import Setup, Workload
from pagefill.bench.steps import Steps
from pagefill.bench.timing import Timer, graph_timer, host_race, race, repeated

REBUILT = "gather, rebuilt each layer"

Caches = Sequence[tuple[torch.Tensor, torch.Tensor]]


def measure(workload: Workload, settings: Settings, result: Result) -> None:
    result.layers = workload.layers
    inputs = make_inputs(workload.setup, settings.device)
    with noting(result.failures, "passes"):
        _race_passes(inputs, workload.layers, settings, result)
    with noting(result.failures, "metadata"):
        _time_metadata(inputs, workload.layers, settings, result)
    with noting(result.failures, "eager call"):
        _time_eager_call(workload.setup, settings, result)
    for layout, page_size in (("linear", 1), ("linear", 16), ("vectorized", 16)):
        with noting(result.failures, f"gather, {layout} pages of {page_size}"):
            # More heads, so that K and V are many times the size of the GPU's cache.
            setup = replace(workload.setup, kv_heads=8, layout=layout, page_size=page_size)
            _race_gather(setup, settings, result)


def rebuilt_indices(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """Each key's slot, and `cu_seqlens_k`, from PyTorch operators with four syncs, as SGLang found them."""
    starts, slots = inputs.kv_indptr.long(), inputs.page_indices
    lengths = torch.minimum(inputs.kv_lens.long(), starts.diff())
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    keys = torch.arange(int(bounds[-1]), device=slots.device)  # a sync
    positions = keys + torch.repeat_interleave(starts[:-1] - bounds[:-1], lengths)  # another
    if int(positions.max()) >= len(slots):  # another
        raise IndexError("a request's span ends past the table")
    chosen = slots[positions].long()
    if int(chosen.max()) >= len(inputs.k):  # and another
        raise IndexError("a slot lies past the pool")
    return chosen, bounds


def _rebuilding_pass(inputs: Inputs, caches: Caches, backend: str, out: torch.Tensor) -> torch.Tensor:
    batch = None
    for k, v in caches:
        slots, bounds = rebuilt_indices(inputs)
        # Planned once here too: only the indices and the copy differ from the other passes.
        batch = batch or pagefill.Batch.from_varlen(inputs.cu_seqlens_q, bounds)
        dense = k.index_select(0, slots), v.index_select(0, slots)
        pagefill.attention(inputs.q, *dense, batch, out=out, backend=backend, path="direct")
    return out


def _reusing_pass(inputs: Inputs, caches: Caches, backend: str, out: torch.Tensor, path: str) -> torch.Tensor:
    batch = inputs.batch()
    for k, v in caches:
        pagefill.attention(inputs.q, k, v, batch, out=out, backend=backend, path=path)
    return out


def _race_passes(inputs: Inputs, layers: int, settings: Settings, result: Result) -> None:
    """Eager, since syncs cannot be captured, and with all planning inside the time."""
    k, v = inputs.caches
    caches = [(k.clone(), v.clone()) for _ in range(layers)]
    passes: dict[str, Callable[..., torch.Tensor]] = {
        REBUILT: _rebuilding_pass,
        "gather, reused": partial(_reusing_pass, path="gather"),
        "direct": partial(_reusing_pass, path="direct"),
    }
    timers, errors = {}, {}
    for name, forward in passes.items():
        with noting(result.failures, name):
            run = partial(forward, inputs, caches, settings.backend, inputs.blank_output())
            errors[name] = inputs.error(run())
            timers[name] = Timer(run, calls=1, replays=1)
    effort = settings.effort._replace(rounds=-(-settings.effort.rounds // 2))  # a pass is many samples long
    timings = race(timers, settings.device, effort)
    rows = {
        name: Row.of(name, timing, layers, inputs.setup, errors[name], settings.ceilings)
        for name, timing in timings.items()
    }
    for name, row in rows.items():
        if name != REBUILT and REBUILT in rows:
            row.compare(rows[REBUILT])
    result.rows += rows.values()


def _time_metadata(inputs: Inputs, layers: int, settings: Settings, result: Result) -> None:
    device, effort = settings.device, settings.effort
    rebuilding = host_race({"": partial(rebuilt_indices, inputs)}, device, layers, effort.rounds)[""]
    result.figures["metadata a batch, rebuilt each layer, ms"] = rebuilding * layers
    # The same keys under one query each, since the metadata would be lost in the noise of a long layer.
    inputs = make_inputs(
        replace(inputs.setup, requests=tuple((1, n) for _, n in inputs.setup.requests)), device
    )
    for path in ("gather", "direct"):
        steps = Steps([call.prepare(inputs, settings.backend, path)], layers, device)
        if (planning := steps.planning_ms(steps.timer(effort), effort)) is not None:
            result.figures[f"metadata a batch, {path}, device ms"] = planning
        warm, first = host_race(steps.host_calls(), device, 10, effort.rounds).values()
        result.figures[f"metadata a batch, {path}, host ms"] = first - warm


def _time_eager_call(setup: Setup, settings: Settings, result: Result) -> None:
    """On a batch so small that the device keeps up with the host."""
    inputs = make_inputs(replace(setup, requests=((1, 16),) * 4), settings.device)
    attend = partial(pagefill.attention, inputs.q, *inputs.caches, inputs.batch(), backend=settings.backend)
    calls = {
        f"warm eager call, {path}{label}, host us": partial(attend, out=out, path=path)
        for path in ("direct", "gather")
        for label, out in (("", None), (", out given", inputs.blank_output()))
    }
    for name, ms in host_race(calls, settings.device, 100, settings.effort.rounds).items():
        result.figures[name] = ms * 1e3


def _race_gather(setup: Setup, settings: Settings, result: Result) -> None:
    """`pagefill.gather` against one plain copy of as many bytes."""
    device, effort = settings.device, settings.effort
    inputs = make_inputs(setup, device)
    k, v = inputs.caches
    source = torch.cat([cache.flatten(0, 1)[: setup.kv_tokens].flatten() for cache in (inputs.k, inputs.v)])
    target = torch.empty_like(source)

    def gather(calls: int) -> None:
        batch = inputs.batch()
        for _ in range(calls):
            pagefill.gather(k, v, batch)

    copy = repeated(lambda: target.copy_(source))
    timers = {"gather": graph_timer(gather, device, effort), "copy": graph_timer(copy, device, effort)}
    timings = race(timers, device, effort._replace(rounds=-(-effort.rounds // 2)))
    name = f"gather, {setup.layout} pages of {setup.page_size}"
    result.figures[f"{name}, GB/s"] = 2 * source.nbytes / timings["gather"].ms / 1e6
    result.figures[f"{name}, share of a copy's rate"] = timings["copy"].ms / timings["gather"].ms
