"""A contender's whole steps: it plans once, and then runs each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from pagefill.bench.contender import Planned
from pagefill.bench.timing import Effort, Timer, captured, elapsed_ms, enough, race

BRIEF_MS = 0.5
"""Beside a longer layer, planning is lost in the swings of the clock."""


@dataclass(frozen=True)
class Steps:
    copies: Sequence[Planned]
    """The contender over each copy of the inputs. Layers read them by turns."""
    layers: int
    device: torch.device

    def run(self, calls: int, calls_per_plan: int) -> torch.Tensor:
        first, plan = self.copies[0], None
        for call in range(calls):
            if first.on_device and call % calls_per_plan == 0:
                plan = first.plan()
            out = self.copies[call % len(self.copies)].run(plan)
        return out

    def timer(self, effort: Effort, calls_per_plan: int | None = None) -> Timer:
        """Its graph holds as many steps as it takes to read every copy."""
        steps, calls_per_plan = -(-len(self.copies) // self.layers), calls_per_plan or self.layers
        self.run(len(self.copies), self.layers)  # which may compile
        replay = captured(partial(self.run, steps * self.layers, calls_per_plan), self.device)
        ms = elapsed_ms(replay, self.device)
        if ms < max(effort.milliseconds, BRIEF_MS * steps * self.layers):
            ms = elapsed_ms(replay, self.device)  # the first replay also uploaded the graph
            return Timer(replay, steps, enough(ms, effort), ms / steps)
        # One replay outlasts a sample, so its first layers are enough to warm up.
        calls = enough(ms / steps / self.layers, effort)
        return Timer(replay, steps, 1, ms / steps, partial(self.run, calls, calls_per_plan))

    def planning_ms(self, timer: Timer, effort: Effort) -> float | None:
        """What a first layer takes beyond a warm one: from steps, and steps that plan for every layer."""
        if timer.rough_ms > BRIEF_MS * self.layers or self.layers == 1 or not self.copies[0].on_device:
            return None
        effort = effort._replace(milliseconds=effort.milliseconds / 6)
        once = timer._replace(replays=enough(timer.rough_ms * timer.calls, effort))
        timers = {"once": once, "each": self.timer(effort, calls_per_plan=1)}
        found = race(timers, self.device, effort)
        ms = max((found["each"].ms - found["once"].ms) / (self.layers - 1), 0)
        return ms if ms < found["once"].ms else None

    def host_calls(self) -> dict[str, Callable[[], object]]:
        """A warm layer and a first one, by their fields of `Row`."""
        run, plan, _ = self.copies[0]
        return {"layer_host_ms": partial(run, plan()), "first_host_ms": lambda: run(plan())}
