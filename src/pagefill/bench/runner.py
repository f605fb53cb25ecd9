"""Races one workload's variants and peers."""

import contextlib
import gc
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, cast

import torch

from pagefill.bench import builds, layers
from pagefill.bench.call import Call
from pagefill.bench.contender import Planned, Prepare
from pagefill.bench.inputs import Inputs, make_inputs
from pagefill.bench.results import Result, Role, Row, noting
from pagefill.bench.settings import Settings
from pagefill.bench.setups import Setup, Workload
from pagefill.bench.timing import Timer, brief_ms, graph_timer, host_ms, is_lost, race, repeated

_MIB = 2**20


@dataclass
class _Contender:
    inputs: Inputs
    timer: Timer
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of its row that are known before the race."""


def measure(workload: Workload, settings: Settings, fatal: Sequence[str] = ()) -> Result:
    """Run `workload` without the contenders in `fatal`. Whatever goes wrong is in the result, not raised."""
    result = Result(workload.name, workload.group, str(workload.setup), fatal=list(fatal))
    if settings.device.type == "cuda":
        gc.collect()  # or an earlier workload's graphs may be destroyed in the middle of a capture
    run = layers.measure if workload.layers else builds.measure if workload.builds else _measure_calls
    with noting(result.failures, workload.name), torch.no_grad():
        run(workload, settings, result)
    for row in result.rows:
        if row.role == "pagefill" and not row.right:
            error = "not finite" if row.error is None else f"{row.error:.1e}"
            result.failures.setdefault(row.name, f"wrong result: its error is {error}")
    return result


def _measure_calls(workload: Workload, settings: Settings, result: Result) -> None:
    device, variants = settings.device, list(_variants(workload, settings))
    result.entrant = variants[0][0] if workload.peers else None
    made = cache(partial(make_inputs, device=device))

    def inputs_for(setup: Setup) -> Inputs:
        return made(replace(setup, path=None, invariant=False, layout=setup.layout or "linear"))

    entries: dict[str, tuple[Role, Setup, Callable[[Inputs], _Contender]]] = {
        name: ("pagefill", setup, partial(_ours, setup, workload.memory, settings))
        for name, setup, _ in variants
    }
    for name, prepare in {**settings.peers, **settings.guests}.items() if workload.peers else ():
        role: Role = "guest" if name in settings.guests else "peer"
        entries[name] = role, workload.setup, partial(_theirs, prepare, settings, result.absent, name)

    contenders: dict[str, _Contender] = {}
    for name, (role, setup, enter) in entries.items():
        problems = result.failures if role == "pagefill" else result.absent
        if name in result.fatal:
            problems[name] = "a fault in it ended the GPU's context"
            continue
        with noting(problems, name):
            contenders[name] = enter(inputs_for(setup))
        if is_lost(device):
            result.fatal.append(name)
            result.finished = False
            return

    timings = race({name: contender.timer for name, contender in contenders.items()}, device, settings.effort)
    for name, contender in contenders.items():
        inputs, role, error = contender.inputs, entries[name][0], math.nan
        with noting(result.failures if role == "pagefill" else result.absent, name):
            error = inputs.error(_timed_output(contender.timer))
        row = Row.of(name, timings[name], inputs.setup, error, settings.ceilings)
        result.rows.append(replace(row, role=role, copies=1 + len(inputs.spares), **contender.facts))
    _compare(result, {name: baseline for name, _, baseline in variants})


def _ours(setup: Setup, memory: bool, settings: Settings, inputs: Inputs) -> _Contender:
    device = settings.device
    call = Call(inputs, settings.backend, setup.path or "auto", setup.invariant, inputs.spares)
    timer = graph_timer(call.layers, device, settings.effort, 1 + len(inputs.spares))
    explained, planning = call.explain(), call.planning_ms()
    facts: dict[str, Any] = {"path": explained.path, "build": explained.build, "planning_ms": planning}
    if device.type == "cuda":
        facts["planning_host_ms"] = _host_planning_ms(call.plan, device)
        if memory:
            scratch = call.scratch_bytes()
            out = setup.new_tokens * setup.q_heads * setup.value_size * setup.out_dtype.itemsize
            facts |= {"scratch_mib": scratch / _MIB, "peak_mib": (inputs.nbytes + out + scratch) / _MIB}
    return _Contender(inputs, timer._replace(once_ms=planning), facts)


def _theirs(
    prepare: Prepare, settings: Settings, absent: dict[str, str], name: str, inputs: Inputs
) -> _Contender:
    device, facts = settings.device, {}
    runs = [prepare(copy) for copy in (inputs, *inputs.spares)]
    # Before the capture, since planning again may replace buffers that a graph would go on reading.
    if isinstance(first := runs[0], Planned):
        with noting(absent, f"{name}'s planning"):
            facts["planning_host_ms"] = _host_planning_ms(first.plan, device)
            if first.on_device:
                facts["planning_ms"] = brief_ms(first.plan, device)
    return _Contender(inputs, graph_timer(repeated(*runs), device, settings.effort, len(runs)), facts)


def _host_planning_ms(plan: Callable[[], object], device: torch.device) -> float:
    return host_ms(plan, device, repeats=1, rounds=9)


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


def _compare(result: Result, baselines: dict[str, str | None]) -> None:
    """Take each row's ratios to its baseline, or else to the fastest peer. Wrong rows have and give none."""
    right = {row.name: row for row in result.rows if row.right}
    fastest = result.fastest("peer") or result.fastest("guest")
    for row in right.values():
        baseline = baselines.get(row.name)
        other = right.get(baseline) if baseline else fastest
        if other and other is not row:
            row.compare(other)


def build_ahead(workloads: Sequence[Workload], settings: Settings) -> None:
    """Build the kernels that `workloads` may need, side by side."""
    kinds = {
        replace(setup, requests=((64, 256),) * 4, path=path, activations=None): path
        for workload in workloads
        for _, setup, _ in _variants(workload, settings)
        for path in ("direct", "gather")
        if setup.path in (path, "auto") and not workload.builds
    }

    def build(setup: Setup) -> None:
        with contextlib.suppress(Exception):  # the workload meets it again, and reports it
            inputs = make_inputs(setup, settings.device)
            # All rows are padding. A kernel that faults on real work would take every workload with it.
            inputs.cu_seqlens_q.zero_()
            Call(inputs, settings.backend, kinds[setup], setup.invariant).layers(1)

    for setup in list(kinds)[:1]:  # alone, since the compilers set themselves up on first use
        build(setup)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, list(kinds)[1:]))
