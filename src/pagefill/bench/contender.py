"""What a contender is: `prepare(inputs)` does its untimed work, and returns `run() -> out`.

One that cannot do a workload raises, from either call. The first `run` may compile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pagefill.bench.inputs import Inputs
from pagefill.bench.setups import is_fp8

Run = Callable[[], torch.Tensor]


class Planned(NamedTuple):
    """In place of a `Run`, from a contender that plans once for all the layers of a step."""

    run: Callable[[Any], torch.Tensor]
    """A layer, given what `plan` returned, perhaps over another copy of the inputs."""
    plan: Callable[[], object]
    on_device: bool = True
    """Whether `plan` only launches kernels, and so is captured with the step. Else `prepare` plans."""


Prepare = Callable[[Inputs], Run | Planned]

MODELS_OPTIONS = ("chunks", "an encoder", "a softcap", "ALiBi", "sinks")
"""The traits that only a model's config gives a workload."""


class NotApplicableError(Exception):
    """The contender has no kernel for this workload."""


def decline(inputs: Inputs, *traits: str) -> None:
    """Raise if the workload has one of `traits`."""
    setup = inputs.setup
    present = {
        "FP8 queries": is_fp8(setup.q_dtype),
        "an FP8 cache": is_fp8(setup.kv_dtype),
        "16-bit queries over FP8": is_fp8(setup.kv_dtype) and not is_fp8(setup.q_dtype),
        "a window": setup.window is not None,
        "chunks": setup.chunk is not None,
        "an encoder": not setup.causal,
        "a softcap": setup.softcap is not None,
        "ALiBi": setup.alibi,
        "sinks": setup.sink_logits,
        "a latent cache": setup.latent,
        "key indices": setup.top_k is not None,
        "a packed cache": setup.packed,
        "unequal head sizes": setup.head_size != setup.value_size,
    }
    for trait in traits:
        if present[trait]:
            raise NotApplicableError(f"it is not raced with {trait}")
