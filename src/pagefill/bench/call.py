"""pagefill as a contender."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import pagefill
from pagefill.api.explain import Explanation
from pagefill.bench.inputs import Inputs
from pagefill.bench.timing import brief_ms, repeated
from pagefill.jit.streams import current_place
from pagefill.runtime import dispatch
from pagefill.runtime.memo import checked
from pagefill.runtime.path_choice import Setting
from pagefill.spec.checks import Keywords


@dataclass(frozen=True, eq=False)
class Call:
    """One layer's call of `attention`."""

    inputs: Inputs
    backend: str
    path: str
    invariant: bool = False
    spares: Sequence[Inputs] = ()
    """Copies of `inputs` that later layers read by turns."""

    @functools.cached_property
    def _keywords(self) -> dict[str, Any]:
        choices = {"backend": self.backend, "path": self.path, "invariant": self.invariant}
        return {**self.inputs.options, **choices}

    @functools.cached_property
    def _layers(self) -> list[functools.partial[Any]]:
        """A call over each copy, which lacks only its batch."""
        return [
            functools.partial(pagefill.attention, x.q, *x.caches, out=x.blank_output(), **self._keywords)
            for x in (self.inputs, *self.spares)
        ]

    def explain(self) -> Explanation:
        return pagefill.explain(
            self.inputs.q, *self.inputs.caches, self.inputs.batch(), **self._layers[0].keywords
        )

    def layers(self, count: int) -> torch.Tensor:
        """A forward pass: a new batch, planned once, and `count` layers over it."""
        batch = self.inputs.batch()
        out: torch.Tensor = repeated(*(functools.partial(layer, batch) for layer in self._layers))(count)
        return out

    def plan(self) -> None:
        """A forward pass without its layers: a new batch, and all that its first layer would derive.

        Taken as the difference between two passes, this would be lost in the noise of the layers.
        """
        q = self.inputs.q
        dispatch._prepare(self.inputs.batch(), self._setting, len(q), current_place(q.device))

    @functools.cached_property
    def _setting(self) -> Setting:
        defaults = inspect.signature(pagefill.attention).parameters
        given = self._layers[0].keywords
        keywords = tuple(given.get(name, defaults[name].default) for name in Keywords._fields)
        return checked(self.inputs.q, *self.inputs.caches, self.inputs.batch()._table, keywords).setting

    def planning_ms(self) -> float:
        """The device's time for `plan`."""
        return brief_ms(self.plan, self.inputs.q.device)

    def scratch_bytes(self) -> int:
        """The most GPU memory that a forward pass takes beyond its operands and output."""
        self.layers(1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.layers(1)
        return torch.cuda.max_memory_allocated() - before
