"""What a backend offers to the public calls."""

from collections.abc import Callable
from typing import Protocol

import torch

from pagefill.spec.batch_state import Stream
from pagefill.spec.problem import Operands, Packing, Problem
from pagefill.spec.table import Table


class Planner(Protocol):
    """Derives what the layers of a batch share. Equal planners make equal plans, so layers share theirs."""

    def __hash__(self) -> int: ...

    def size(self, table: Table, tokens: int) -> int:
        """The length of the plan, from shapes alone. They may be symbolic, so it never branches on them."""

    def prepare(self, table: Table, tokens: int) -> Callable[[Table, Packing | None], torch.Tensor]:
        """What validates any table of this signature and gives its plan: flat int32, and deterministic.

        A table is the caller's own, on the problem's device, on the gather path too. `tokens` is `len(q)`.
        """


class Kernel(Protocol):
    """A backend's answer to one problem. Making one builds nothing and touches no device."""

    @property
    def build(self) -> str:
        """The build key, readable."""

    @property
    def planner(self) -> Planner: ...

    def bind(self, table: Table, plan: torch.Tensor, stream: Stream) -> Callable[[Operands], None]:
        """What fills `out` and `lse` for each layer of a batch, on the current stream and device."""


class Backend(Protocol):
    """A backend's package."""

    def unavailable(self, device: torch.device) -> str | None:
        """Why it cannot start on `device`, or None if it can."""

    def require_supported(self, problem: Problem) -> None:
        """Raise a PagefillError that names the argument if the backend cannot run `problem`."""

    def kernel_for(self, problem: Problem, source: Problem) -> Kernel:
        """`source` is the call as it came, whose table the planner validates.

        It is `problem` itself on the direct path. On the gather path `problem` is the call over the gathered
        keys: a `varlen` table and a `[capacity, H, D]` cache.
        """

    def transposes_v(self, problem: Problem) -> bool:
        """Whether its kernel would rather have this call's V as kv/transpose_v.py lays it out.

        The gather path then does so, and sets `Problem.v_transposed`. It must be False for a latent cache.
        """
