"""Fair timing. A GPU is limited by power: it is faster after a pause, and its clock swings.

So contenders are raced together: each round times all of them in a new order, each straight after a warm-up
of its own, and the rounds are averaged. Calls are replayed from CUDA graphs, which leaves the host out.
"""

import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
K = TypeVar("K")

_MAX_CALLS = 64


class Effort(NamedTuple):
    rounds: int = 8
    milliseconds: float = 12.0
    """The least that one sample lasts."""


class Timer(NamedTuple):
    """One contender, ready to be sampled."""

    replay: Callable[[], object]
    calls: int
    """How many calls a replay makes."""
    replays: int
    """How many replays a sample makes."""
    rough_ms: float = 0.0
    """One call's time, before any race."""
    warm_up: Callable[[], object] | None = None
    """What runs before each sample, if not a sample's replays."""


class Timing(NamedTuple):
    ms: float
    """The mean over the rounds, for one call."""
    spread: float
    """The rounds' standard deviation, as a share of the mean."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_lost(device: torch.device) -> bool:
    """Whether a fault has ended the device's context, after which nothing more runs in this process."""
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False


def elapsed_ms(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The device's time for one of `repeats` runs of `action`, after whatever is already queued."""
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(repeats):
            action()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / repeats
    return _host_ms(action, repeats)


def host_race(
    actions: Mapping[K, Callable[[], object]], device: torch.device, repeats: int, rounds: int
) -> dict[K, float]:
    """The host's median ms to issue each action. Few enough `repeats` never fill the device's queue."""
    samples: dict[K, list[float]] = {name: [] for name in actions}
    for name in _shuffled(actions, rounds):
        synchronize(device)
        actions[name]()  # the host is slow just after a wait
        samples[name].append(_host_ms(actions[name], repeats))
    return {name: statistics.median(found) for name, found in samples.items()}


def _shuffled(names: Collection[K], rounds: int) -> list[K]:
    order = random.Random(0)
    return [name for _ in range(rounds) for name in order.sample(list(names), len(names))]


def _host_ms(action: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) * 1e3 / repeats


def captured(action: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """`action` as a replay of its CUDA graph. On the CPU, itself."""
    if device.type != "cuda":
        return action
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream, which `torch.cuda.graph` leaves switched if the capture fails.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        result = action()

    def replay(_inputs: object = action) -> T:  # a graph does not keep the tensors that it reads alive
        graph.replay()
        return result

    return replay


def repeated(action: Callable[[], T]) -> Callable[[int], T]:
    """A function that makes so many calls of `action`, and returns the last result."""

    def run(calls: int) -> T:
        for _ in range(calls - 1):
            action()
        return action()

    return run


def graph_timer(run: Callable[[int], object], device: torch.device, effort: Effort) -> Timer:
    """A timer for `run(calls)`, which may compile when it is first called."""
    run(1)
    calls = min(enough(elapsed_ms(lambda: run(1), device), effort), _MAX_CALLS)
    replay = captured(lambda: run(calls), device)
    return Timer(replay, calls, enough(elapsed_ms(replay, device), effort))


def enough(ms: float, effort: Effort) -> int:
    """How many of something that takes `ms` fill a sample."""
    return 1 + int(effort.milliseconds / max(ms, 1e-3))


def race(timers: Mapping[str, Timer], device: torch.device, effort: Effort) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for name in _shuffled(timers, effort.rounds):
        timer = timers[name]
        repeated(timer.warm_up or timer.replay)(timer.replays)
        samples[name].append(elapsed_ms(timer.replay, device, timer.replays) / timer.calls)
    return {
        name: Timing(statistics.fmean(found), statistics.pstdev(found) / statistics.fmean(found))
        for name, found in samples.items()
    }
