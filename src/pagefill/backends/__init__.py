"""The backends, and the choice between them. None is imported until it is asked about."""

import functools
import importlib
import logging
from typing import cast

import torch

from pagefill.backends.base import Backend
from pagefill.errors import PagefillError, require_choice
from pagefill.spec.checks import BACKENDS

NAMES = BACKENDS
_DEVICE_TYPE = {"hopper": "cuda", "triton": "cuda", "cpu": "cpu"}


def status() -> dict[str, str | None]:
    """For each backend, None if it can run on this machine (on the current GPU), or else why it cannot."""
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    devices = {"cpu": torch.device("cpu"), "cuda": gpu}
    return {name: _unavailable(name, devices[_DEVICE_TYPE[name]]) for name in NAMES}


def choose(name: str, device: torch.device) -> tuple[str, str]:
    """The backend that runs for `backend=name` on `device`, and why. A forced one is never replaced."""
    if require_choice("backend", name, ("auto", *NAMES)) != "auto":
        if (why := _unavailable(name, device)) is not None:
            raise PagefillError(f"backend is {name!r}, which cannot run on {device}: {why}")
        return name, f"backend={name!r} was asked for"
    refusals: list[str] = []
    for candidate in NAMES:
        if (why := _unavailable(candidate, device)) is None:
            if candidate == "triton" and _is_hopper(device):
                _warn_once(refusals[0])
            passed_over = f" ({refusals[0]})" if candidate == "triton" else ""
            return candidate, f"{candidate} is the preferred backend for {device}{passed_over}"
        refusals.append(f"{candidate}: {why}")
    raise PagefillError(f"q is on {device}, where no backend runs ({'; '.join(refusals)})")


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def _is_hopper(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _warn_once(why: str) -> None:
    logging.getLogger("pagefill").warning("pagefill is using its slower Triton backend on this GPU (%s)", why)


def _unavailable(name: str, device: torch.device | None) -> str | None:
    if device is None:
        return "PyTorch sees no GPU"
    if device.type != _DEVICE_TYPE[name]:
        return f"it takes {_DEVICE_TYPE[name]} tensors"
    if name == "hopper" and torch.version.hip:  # so that ROCm imports nothing of NVIDIA's
        return "it needs an H100 or H200, and a CUDA build of torch"
    try:
        backend = load(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"
    return backend.unavailable(device)
