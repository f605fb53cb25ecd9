"""pagefill as a contender."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch

import pagefill
from pagefill.api import launch
from pagefill.api.call import checked
from pagefill.api.checks import Keywords
from pagefill.api.choice import Setting
from pagefill.api.explain import Explanation
from pagefill.api.place import current_place
from pagefill.bench.inputs import Inputs
from pagefill.bench.timing import Effort, graph_timer, race, repeated


@dataclass(frozen=True, eq=False)
class Call:
    """One layer's call of `attention`."""

    inputs: Inputs
    backend: str
    path: str
    invariant: bool = False

    @functools.cached_property
    def _keywords(self) -> dict[str, Any]:
        choices = {"backend": self.backend, "path": self.path, "invariant": self.invariant}
        return {**self.inputs.options, **choices, "out": self.inputs.blank_output()}

    def explain(self) -> Explanation:
        return pagefill.explain(self.inputs.q, *self.inputs.caches, self.inputs.batch(), **self._keywords)

    def layers(self, count: int) -> torch.Tensor:
        """A forward pass: a new batch, planned once, and `count` layers over it."""
        operands = self.inputs.q, *self.inputs.caches, self.inputs.batch()
        out: torch.Tensor = repeated(lambda: pagefill.attention(*operands, **self._keywords))(count)
        return out

    def plan(self) -> None:
        """A forward pass without its layers: a new batch, and all that its first layer would derive.

        Taken as the difference between two passes, this would be lost in the noise of the layers.
        """
        q = self.inputs.q
        launch._prepare(self.inputs.batch(), self._setting, len(q), current_place(q.device))

    @functools.cached_property
    def _setting(self) -> Setting:
        defaults = inspect.signature(pagefill.attention).parameters
        keywords = tuple(self._keywords.get(name, defaults[name].default) for name in Keywords._fields)
        return checked(self.inputs.q, *self.inputs.caches, self.inputs.batch()._table, keywords).setting

    def planning_ms(self) -> float:
        """The device's time for `plan`."""
        device, effort = self.inputs.q.device, Effort(rounds=3, milliseconds=1.0)
        return race({"plan": graph_timer(repeated(self.plan), device, effort)}, device, effort)["plan"].ms
