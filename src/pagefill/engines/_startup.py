"""What each plugin says when its engine starts."""

import functools
import importlib.metadata
import logging

import torch

from pagefill import backends

TESTED = {"vLLM": "0.35.0", "SGLang": "1.0.1"}
"""The releases that tests/engines runs. The plugins rest on interfaces that change between releases."""


@functools.cache
def announce(engine: str, release: str, device: torch.device) -> None:
    """Log what will run, once a process. `engine` is a key of `TESTED`, and `release` its `__version__`."""
    log = logging.getLogger(f"{engine.lower()}.pagefill")  # under the engine's own, whose level shows it
    version = next((found.version for found in importlib.metadata.distributions(name="pagefill")), "")
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    log.info("pagefill %s attends with its %s backend on %s", version, backends.preferred(device), chip)
    if release.partition("+")[0] != TESTED[engine]:
        log.warning("pagefill was tested with %s %s, and this is %s", engine, TESTED[engine], release)
