"""The backends, and the choice between them. None is imported until it is asked about."""

import functools
import importlib
import logging
from typing import cast

import torch

from pagefill.backends.base import Backend
from pagefill.errors import PagefillError
from pagefill.jit import recording
from pagefill.spec.options import BACKENDS
from pagefill.spec.problem import Problem

NAMES = BACKENDS
_DEVICE_TYPE = {"hopper": "cuda", "triton": "cuda", "cpu": "cpu"}


def status() -> dict[str, str | None]:
    """For each backend, None if it can run on this machine (on the current GPU), or else why it cannot."""
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    devices = {"cpu": torch.device("cpu"), "cuda": gpu}
    return {name: _unavailable(name, devices[_DEVICE_TYPE[name]]) for name in NAMES}


def preferred(device: torch.device) -> str | None:
    """The first backend that runs on `device`."""
    return next((name for name in NAMES if _unavailable(name, device) is None), None)


def choose(name: str, problem: Problem) -> tuple[str, str]:
    """The backend that runs `problem` for `backend=name`, and why. A forced one is never replaced."""
    device = problem.device
    if name != "auto":
        if (why := _unavailable(name, device)) is not None:
            raise PagefillError(f"backend is {name!r}, which cannot run on {device}: {why}")
        load(name).require_supported(problem)
        return name, f"backend={name!r} was asked for"
    passed_over: list[str] = []
    refused = None
    for candidate in NAMES:
        try:
            if (why := _unavailable(candidate, device)) is None:
                load(candidate).require_supported(problem)
                break
        except PagefillError as error:
            why, refused = str(error), error
        passed_over.append(f"{candidate}: {why}")
    else:
        raise refused or PagefillError(f"q is on {device}, where no backend runs ({'; '.join(passed_over)})")
    if candidate != "triton":
        return candidate, f"{candidate} is the preferred backend for {device}"
    if device.type == "cuda" and recording.gpu_of(device).chip == "sm_90":
        _warn_once(passed_over[0])
    return candidate, f"triton is the first backend that can run this on {device} ({passed_over[0]})"


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def _warn_once(why: str) -> None:
    logging.getLogger("pagefill").warning("pagefill is using its slower Triton backend on this GPU (%s)", why)


def _unavailable(name: str, device: torch.device | None) -> str | None:
    if device is None:
        return "PyTorch sees no GPU"
    if _DEVICE_TYPE[name] != ("cuda" if device.type == "meta" and recording.current() else device.type):
        return f"it takes {_DEVICE_TYPE[name]} tensors"
    if name == "hopper" and torch.version.hip:  # so that ROCm imports nothing of NVIDIA's
        return "it needs an H100 or H200, and a CUDA build of torch"
    try:
        backend = load(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"
    return backend.unavailable(device)
