"""What a contender is: `prepare(inputs)` does its untimed work, and returns `run() -> out`.

One that cannot do a workload raises, from either call. The first `run` may compile.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pagefill.bench.inputs import Inputs
from pagefill.bench.setups import FP8

Run = Callable[[], torch.Tensor]
Prepare = Callable[[Inputs], Run]


@dataclass(frozen=True)
class Planned:
    """A `Run` that has been planned, with the means to plan again so that planning can be timed."""

    run: Run
    plan: Callable[[], object]
    on_device: bool
    """Whether `plan` only launches kernels, and so can be captured."""

    def __call__(self) -> torch.Tensor:
        return self.run()


class NotApplicableError(Exception):
    """The contender has no kernel for this workload."""


def decline(inputs: Inputs, *traits: str) -> None:
    """Raise if the workload has one of `traits`."""
    setup = inputs.setup
    present = {
        "FP8 queries": setup.q_dtype == FP8,
        "an FP8 cache": setup.kv_dtype == FP8,
        "16-bit queries over FP8": setup.kv_dtype == FP8 != setup.q_dtype,
        "a window": setup.window is not None,
        "a latent cache": setup.latent,
        "unequal head sizes": setup.head_size != setup.value_size,
    }
    for trait in traits:
        if present[trait]:
            raise NotApplicableError(f"it is not raced with {trait}")
