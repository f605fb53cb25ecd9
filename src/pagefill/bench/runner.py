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

import pagefill
from pagefill.bench import builds, by_hand, call, layers
from pagefill.bench.contender import Planned, Prepare, Run
from pagefill.bench.inputs import Inputs, make_inputs
from pagefill.bench.results import Result, Role, Row, noting
from pagefill.bench.settings import Settings
from pagefill.bench.setups import Setup, Workload
from pagefill.bench.steps import BRIEF_MS, Steps
from pagefill.bench.timing import Timer, host_race, is_lost, race

_MIB = 2**20


@dataclass
class _Contender:
    inputs: Inputs
    steps: Steps
    timer: Timer
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of its row that are known before the race."""


def measure(workload: Workload, settings: Settings, fatal: Sequence[str] = ()) -> Result:
    """Run `workload` without the contenders in `fatal`. Whatever goes wrong is in the result, not raised."""
    result = Result(workload.name, workload.group, str(workload.setup), fatal=list(fatal))
    if settings.device.type == "cuda":
        gc.collect()  # or an earlier workload's graphs may be destroyed in the middle of a capture
    run = layers.measure if workload.layers else builds.measure if workload.builds else _measure_steps
    with noting(result.failures, workload.name), torch.no_grad():
        run(workload, settings, result)
    for row in result.rows:
        if row.role == "pagefill" and not row.right:
            error = "not finite" if row.error is None else f"{row.error:.1e}"
            result.failures.setdefault(row.name, f"wrong result: its error is {error}")
    return result


def _measure_steps(workload: Workload, settings: Settings, result: Result) -> None:
    device, variants = settings.device, list(_variants(workload, settings))
    result.entrant = variants[0][0] if workload.peers else None
    result.layers = settings.layers
    made = cache(lambda setup: make_inputs(setup, device).copies(settings.layers))

    def inputs_for(setup: Setup) -> list[Inputs]:
        plain = replace(
            setup, path=None, invariant=False, mixed_precision=False, share_prefixes=True, by_hand=False
        )
        return made(replace(plain, layout=setup.layout or "linear"))

    entries: dict[str, tuple[Role, Setup, Callable[[list[Inputs]], _Contender]]] = {
        name: ("pagefill", setup, partial(_ours, setup, workload.memory, settings))
        for name, setup, _ in variants
    }
    for name, prepare in {**settings.peers, **settings.guests}.items() if workload.peers else ():
        role: Role = "guest" if name in settings.guests else "peer"
        if isinstance(prepare, by_hand.ByHand):
            role = "peer by hand"
            if not workload.setup.prefixes:
                continue
        entries[name] = role, workload.setup, partial(_entered, prepare, settings)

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
        (role, setup, _), error = entries[name], math.nan
        with noting(result.failures if role == "pagefill" else result.absent, name):
            error = contender.inputs.error(_timed_output(contender.timer))
        row = Row.of(name, timings[name], settings.layers, setup, error, settings.ceilings)
        row = replace(row, role=role, copies=len(contender.steps.copies), **contender.facts)
        result.rows.append(replace(row, ms=row.ms - (row.planning_ms or 0) / settings.layers))
    _compare(result, {name: baseline for name, _, baseline in variants})
    if device.type == "cuda":
        with noting(result.failures, "host times"):
            _time_host(contenders, settings, result)


def _entered(prepare: Prepare, settings: Settings, copies: list[Inputs]) -> _Contender:
    runs = [prepare(copy) for copy in copies]
    steps = Steps(list(map(_as_planned, runs)), settings.layers, settings.device)
    timer = steps.timer(settings.effort)
    planning = steps.planning_ms(timer, settings.effort) if isinstance(runs[0], Planned) else None
    return _Contender(copies[0], steps, timer, {"planning_ms": planning})


def _as_planned(run: Run | Planned) -> Planned:
    return run if isinstance(run, Planned) else Planned(lambda _: run(), lambda: None)


def _ours(setup: Setup, memory: bool, settings: Settings, copies: list[Inputs]) -> _Contender:
    inputs = copies[0]
    choices: dict[str, Any] = {"backend": settings.backend, "path": setup.path, "invariant": setup.invariant}
    choices |= {"mixed_precision": True} if setup.mixed_precision else {}
    prepare = by_hand.ours if setup.by_hand else partial(call.prepare, share_prefixes=setup.share_prefixes)
    contender = _entered(partial(prepare, **choices), settings, copies)
    k, v = inputs.caches
    explained = pagefill.explain(
        inputs.queries, k, v, inputs.batch(setup.share_prefixes), **inputs.options, **choices
    )
    contender.facts |= {"path": explained.path, "build": explained.build}
    if memory and settings.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = contender.steps.run(1, 1)
        scratch = torch.cuda.max_memory_allocated() - before
        peak = inputs.nbytes + out.nbytes + scratch
        contender.facts |= {"scratch_mib": scratch / _MIB, "peak_mib": peak / _MIB}
    return contender


def _time_host(contenders: dict[str, _Contender], settings: Settings, result: Result) -> None:
    """Last, since a write changes the cache, and planning again may replace buffers that a graph reads."""
    rows = {row.name: row for row in result.rows if row.right}
    actions: dict[tuple[str, str], Callable[[], object]] = {}
    for name, row in rows.items():
        calls = contenders[name].steps.host_calls()
        if row.role == "pagefill":
            calls["write_host_ms"] = call.writer(contenders[name].inputs)
        actions |= {(name, column): action for column, action in calls.items()}
    repeats = 10 if any(row.ms < BRIEF_MS for row in rows.values()) else 1
    for (name, column), ms in host_race(actions, settings.device, repeats, settings.effort.rounds).items():
        setattr(rows[name], column, ms)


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
        replace(setup, requests=((64, 256),) * 4, path=path, activations=None, prefixes=()): path
        for workload in workloads
        for _, setup, _ in _variants(workload, settings)
        for path in ("direct", "gather")
        if setup.path in (path, "auto") and not workload.builds and not setup.by_hand
    }

    def build(setup: Setup) -> None:
        with contextlib.suppress(Exception):  # the workload meets it again, and reports it
            inputs = make_inputs(setup, settings.device)
            # All rows are padding. A kernel that faults on real work would take every workload with it.
            inputs.cu_seqlens_q.zero_()
            run, plan, _ = call.prepare(
                inputs, settings.backend, kinds[setup], setup.share_prefixes, invariant=setup.invariant
            )
            run(plan())

    for setup in list(kinds)[:1]:  # alone, since the compilers set themselves up on first use
        build(setup)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, list(kinds)[1:]))
