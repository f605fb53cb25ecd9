"""What a backend offers to the public calls."""

from collections.abc import Hashable
from typing import Any, Protocol

import torch

from pagefill.spec.problem import Operands, Packing, Problem
from pagefill.spec.table import Table


class Planner(Protocol):
    """Derives what the layers of a batch share. Equal planners make equal plans, so layers share theirs."""

    def __hash__(self) -> int: ...

    def size(self, table: Table, tokens: int) -> int:
        """The length of the plan, from shapes alone. They may be symbolic, so it never branches on them."""

    def plan(self, table: Table, tokens: int, packing: Packing | None) -> torch.Tensor:
        """Validate the table and return the plan: flat int32, a pure function of the arguments.

        `table` is the caller's own, on the problem's device, on the gather path too. `tokens` is `len(q)`.
        """


class Kernel(Protocol):
    """A backend's answer to one problem. Making one builds nothing and touches no device."""

    @property
    def build(self) -> str:
        """The build key, readable."""

    @property
    def planner(self) -> Planner: ...

    @property
    def scratch_key(self) -> Hashable:
        """Kernels with equal keys can use one scratch, one after another on one stream."""

    def scratch(self) -> torch.Tensor | None:
        """Working memory that is ready for `run`, which leaves it ready for the next."""

    def run(self, operands: Operands, table: Table, plan: torch.Tensor, scratch: torch.Tensor | None) -> None:
        """Fill `out` and `lse` on the current stream. The problem's device is the current one."""


class Backend(Protocol):
    """A backend's package."""

    def unavailable(self, device: torch.device) -> str | None:
        """Why it cannot start on `device`, or None if it can."""

    def kernel_for(self, problem: Problem, source: Problem) -> Kernel:
        """Raise a PagefillError that names the argument if the backend cannot run `problem`.

        `source` is the call as it came, whose table the planner validates. It is `problem` itself on the
        direct path. On the gather path `problem` is the call over the gathered keys: a `varlen` table and
        a `[capacity, H, D]` cache.
        """

    def transposes_v(self, problem: Problem) -> bool:
        """Whether its kernel would rather have this call's V as kv/transpose_v.py lays it out.

        The gather path then does so, and sets `Problem.v_transposed`. It must be False for a latent cache.
        """


def option_words(build: Any, positive: bool) -> list[str]:
    """The options in use, as a readable build key names them. GPU builds have these fields in common."""
    flags = ("causal", "windowed", "capped", "alibi", "sink_logits", "invariant")
    scales = {name: getattr(build, name) for name in ("q_scale", "k_scale", "v_scale")}
    return [
        *([] if build.rule == "none" else [build.rule]),
        *(flag for flag in flags if getattr(build, flag)),
        *(f"{name}={kind}" for name, kind in scales.items() if kind != "number"),
        *([] if positive else ["any_sign"]),
    ]
