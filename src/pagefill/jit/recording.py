"""Finds the builds that a call needs: on meta tensors, each launch is recorded in place of being made."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    chip: str
    """Such as "sm_90" or "gfx942"."""
    multiprocessors: int


class Job(NamedTuple):
    name: str
    make: Callable[[], object]
    is_attention: bool


class Recording(NamedTuple):
    gpu: Gpu
    gathers: bool
    """Whether path="auto" is to gather, where some batch could make it."""
    jobs: dict[Hashable, Job]
    quantises: bool = False
    """Likewise, whether `mixed_precision` is to apply."""


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_warns = False


def current() -> Recording | None:
    return _recording.get()


def required() -> Recording:
    recording = current()
    assert recording is not None
    return recording


@contextlib.contextmanager
def into(recording: Recording) -> Iterator[None]:
    token = _recording.set(recording)
    try:
        yield
    finally:
        _recording.reset(token)


def gpu_of(device: torch.device) -> Gpu:
    """A meta device stands for the GPU that is being recorded for."""
    return required().gpu if device.type == "meta" else _real_gpu(device)


@functools.cache
def _real_gpu(device: torch.device) -> Gpu:
    gpu = torch.cuda.get_device_properties(device)
    chip = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Gpu(chip, gpu.multi_processor_count)


def warn_of_builds(on: bool = True) -> None:
    """From now on, log each kernel that a call has to wait for, since it was not built ahead."""
    global _warns
    _warns = on


def note_build(name: str) -> None:
    if _warns and current() is None:
        logging.getLogger("pagefill").warning("pagefill is building a kernel while serving: %s", name)
