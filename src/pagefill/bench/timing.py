"""Fair timing. A GPU is limited by power: it is faster after a pause, and its clock swings.

So contenders are raced together: each round times all of them in a new order, each straight after a warm-up
of its own, and the rounds are averaged. Calls are replayed from CUDA graphs, which leaves the host out.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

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
    once_ms: float = 0.0
    """What a replay spends once, whatever its calls. It is taken off."""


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


def host_ms(action: Callable[[], object], device: torch.device, repeats: int, rounds: int) -> float:
    """The host's median time to issue `action`. Few enough `repeats` never fill the device's queue."""
    samples = []
    for _ in range(rounds):
        synchronize(device)
        samples.append(_host_ms(action, repeats))
    return statistics.median(samples)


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


def repeated(*actions: Callable[[], T]) -> Callable[[int], T]:
    """A function that makes so many calls, of `actions` by turns, and returns the last result."""

    def run(calls: int) -> T:
        for call in range(calls - 1):
            actions[call % len(actions)]()
        return actions[(calls - 1) % len(actions)]()

    return run


def graph_timer(run: Callable[[int], object], device: torch.device, effort: Effort, turns: int = 1) -> Timer:
    """A timer for `run(calls)`, which may compile when it is first called. Calls come in whole `turns`."""
    run(turns)
    calls = turns * min(_enough(elapsed_ms(lambda: run(turns), device), effort), -(-_MAX_CALLS // turns))
    replay = captured(lambda: run(calls), device)
    return Timer(replay, calls, _enough(elapsed_ms(replay, device), effort))


def brief_ms(action: Callable[[], object], device: torch.device) -> float:
    """The device's time for something short, such as planning."""
    effort = Effort(rounds=3, milliseconds=1.0)
    return race({"": graph_timer(repeated(action), device, effort)}, device, effort)[""].ms


def _enough(ms: float, effort: Effort) -> int:
    return 1 + int(effort.milliseconds / max(ms, 1e-3))


def race(timers: Mapping[str, Timer], device: torch.device, effort: Effort) -> dict[str, Timing]:
    order = random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(effort.rounds):
        for name in order.sample(list(timers), len(timers)):
            timer = timers[name]
            for _ in range(timer.replays):
                timer.replay()
            ms = elapsed_ms(timer.replay, device, timer.replays)
            samples[name].append((ms - timer.once_ms) / timer.calls)
    return {
        name: Timing(statistics.fmean(found), statistics.pstdev(found) / statistics.fmean(found))
        for name, found in samples.items()
    }
