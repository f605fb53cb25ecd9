"""What each plugin does when its engine starts: it says what will run, and builds what its layers can need.

A plugin's `ahead.py` lists its layers' calls on meta tensors, and imports nothing of its engine. Its
`calls_for(deployment)` lists the same for `pagefill warm --engine`.
"""

import functools
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill import backends, env
from pagefill.errors import PagefillError
from pagefill.jit import recording
from pagefill.runtime.prebuild import Calls, jobs_of, may_gather, prebuild, reserve_gather_room
from pagefill.spec.warm_flags import Layer

TESTED = {"vLLM": "0.35.0", "SGLang": "1.0.1"}
"""The releases that tests/engines runs. The plugins rest on interfaces that change between releases."""

_builders = ThreadPoolExecutor(os.cpu_count(), "pagefill-build")
_started: list[Future[object]] = []


class Deployment(NamedTuple):
    """What `pagefill warm --engine` knows of a server."""

    config: dict[str, Any]
    """The model's whole config.json."""
    kinds: list[dict[str, Any]]
    """For each kind of layer on one rank, those fields of `Layer` that the config or a flag settles."""
    kv_cache_dtype: str
    """As the engine's flag spells it. It has not been checked."""
    chip: str

    def layers(self, **defaults: Any) -> list[Layer]:
        """`defaults` are the engine's own, such as its `page_size`."""
        return [Layer(**defaults | kind) for kind in self.kinds]

    @property
    def e4m3(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.chip.startswith("gfx94") else torch.float8_e4m3fn


@functools.cache
def announce(engine: str, release: str, device: torch.device) -> None:
    """Log what will run, once a process. `engine` is a key of `TESTED`, and `release` its `__version__`."""
    log = logging.getLogger(f"{engine.lower()}.pagefill")  # under the engine's own, whose level shows it
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    backend = backends.preferred(device)
    log.info("pagefill %s attends with its %s backend on %s", pagefill.__version__, backend, chip)
    if release.partition("+")[0] != TESTED[engine]:
        log.warning("pagefill was tested with %s %s, and this is %s", engine, TESTED[engine], release)


def require_one_rounding(invariant: object, switch: str) -> None:
    """`switch` is the engine's own for batch invariance."""
    if invariant and env.mixed_precision():
        raise PagefillError(
            f"PAGEFILL_MIXED_PRECISION cannot go with {switch}: its rounding follows the batch. Unset one"
        )


def start_builds(calls: Calls, device: torch.device) -> None:
    """Build in the background, and set the gather's room aside if these calls have a use for it.

    Call it before the engine measures its free memory, and as early as the calls can be guessed. A wrong
    guess only wastes a build.
    """
    if device.type != "cuda":
        return
    calls = list(calls)
    recording.warn_of_builds(False)
    _started.extend(_builders.submit(job.make) for job in jobs_of(calls, recording.gpu_of(device)))
    if may_gather(calls, device):
        reserve_gather_room(device)


def finish_builds(calls: Calls, device: torch.device) -> None:
    """Before the first step, with the exact calls. A failed build raises, and later ones are logged."""
    calls = list(calls)
    start_builds(calls, device)
    wait(_started)
    _started.clear()
    prebuild(calls, device)
