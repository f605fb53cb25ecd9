"""Races one workload's variants and peers."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import cast

import torch

from pagefill.bench import layers
from pagefill.bench.call import Call
from pagefill.bench.inputs import Inputs, make_inputs
from pagefill.bench.results import Result, Row, Settings, noting
from pagefill.bench.timing import Timer, graph_timer, race, repeated
from pagefill.bench.workloads import Setup, Workload


@dataclass
class _Contender:
    inputs: Inputs
    timer: Timer
    call: Call | None = None
    baseline: str | None = None


def measure(workload: Workload, settings: Settings) -> Result:
    """Run `workload`. Whatever goes wrong is in the result, not raised."""
    result = Result(workload.name, str(workload.setup))
    if settings.device.type == "cuda":
        gc.collect()  # or an earlier workload's graphs may be destroyed in the middle of a capture
    with noting(result.failures, workload.name), torch.no_grad():
        (layers.measure if workload.layers else _measure_calls)(workload, settings, result)
    limit = max(setup.wrong_above for setup in workload.variants.values())
    for row in result.rows:
        if row.name not in {**settings.peers, **settings.guests} and not row.error <= limit:
            result.failures[row.name] = f"wrong result: its error is {row.error:.1e}"
    return result


def _measure_calls(workload: Workload, settings: Settings, result: Result) -> None:
    device, effort = settings.device, settings.effort
    contenders: dict[str, _Contender] = {}
    made: dict[Setup, Inputs] = {}

    def inputs_for(setup: Setup) -> Inputs:
        data = replace(setup, path=None, invariant=False, layout=setup.layout or "linear")
        if data not in made:
            made[data] = make_inputs(data, device)
        return made[data]

    for name, setup, baseline in _variants(workload, settings):
        with noting(result.failures, name):
            call = Call(inputs_for(setup), settings.backend, setup.path or "auto", setup.invariant)
            timer = graph_timer(call.layers, device, effort)
            contenders[name] = contender = _Contender(call.inputs, timer, call, baseline)
            contender.timer = timer._replace(once_ms=call.planning_ms())
    for name, prepare in {**settings.peers, **settings.guests}.items() if workload.peers else ():
        with noting(result.absent, name):
            inputs = inputs_for(workload.setup)
            contenders[name] = _Contender(inputs, graph_timer(repeated(prepare(inputs)), device, effort))

    timings = race({name: contender.timer for name, contender in contenders.items()}, device, effort)
    for name, contender in contenders.items():
        error = contender.inputs.error(_timed_output(contender.timer))
        row = Row.of(name, timings[name], contender.inputs.setup, error)
        if contender.call:
            explained = contender.call.explain()
            row.planning_ms, row.path, row.build = contender.timer.once_ms, explained.path, explained.build
        result.rows.append(row)
    _compare(result.rows, {name: contender.baseline for name, contender in contenders.items()}, settings)


def _variants(workload: Workload, settings: Settings) -> Iterator[tuple[str, Setup, str | None]]:
    """Each variant, in each layout and path that it leaves open: its name, setup and baseline's name."""

    def named(label: str, layout: str, path: str) -> str:
        setup = workload.variants[label]
        show_layout = setup.layout is None and tuple(settings.layouts) != ("linear",)
        show_path = setup.path is None and tuple(settings.paths) != ("auto",)
        return " ".join([label, *[layout] * show_layout, *[path] * show_path])

    for label, setup in workload.variants.items():
        layouts = [setup.layout] if setup.layout else settings.layouts
        for layout, path in itertools.product(layouts, [setup.path] if setup.path else settings.paths):
            beside = layout if layout in settings.layouts else settings.layouts[0]
            along = path if path in settings.paths else settings.paths[0]
            baseline = workload.baseline and named(workload.baseline, beside, along)
            yield named(label, layout, path), replace(setup, layout=layout, path=path), baseline


def _timed_output(timer: Timer) -> torch.Tensor:
    """What the very replay that was timed writes, with nothing left over from earlier calls."""
    cast(torch.Tensor, timer.replay()).fill_(torch.nan)
    return cast(torch.Tensor, timer.replay())


def _compare(rows: Sequence[Row], baselines: dict[str, str | None], settings: Settings) -> None:
    """Take each row's ratios to its baseline, or else to the fastest peer."""
    by_name = {row.name: row for row in rows}
    rivals = [row for row in rows if row.name in settings.peers]
    rivals = rivals or [row for row in rows if row.name in settings.guests]
    fastest = min(rivals, key=lambda row: row.ms, default=None)
    for row in rows:
        baseline = baselines[row.name]
        other = by_name.get(baseline) if baseline else fastest
        if other and other is not row:
            row.compare(other)


def build_ahead(workloads: Sequence[Workload], settings: Settings) -> None:
    """Build the kernels that `workloads` may need, side by side."""
    kinds = {
        replace(setup, requests=((64, 256),) * 4, path=path): path
        for workload in workloads
        for _, setup, _ in _variants(workload, settings)
        for path in ("direct", "gather")
        if setup.path in (path, "auto")
    }

    def build(setup: Setup) -> None:
        with contextlib.suppress(Exception):  # the workload meets it again, and reports it
            inputs = make_inputs(setup, settings.device)
            # All rows are padding. A kernel that faults on real work would take every workload with it.
            inputs.cu_seqlens_q.zero_()
            Call(inputs, settings.backend, kinds[setup], setup.invariant).layers(1)

    first, *rest = kinds
    build(first)  # alone, since the compilers set themselves up on first use
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, rest))
