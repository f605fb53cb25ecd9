"""Builds ahead every kernel that some calls can need. The calls are real ones, made on meta tensors."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from pagefill.errors import MissingBuild
from pagefill.jit import recording
from pagefill.jit.recording import Gpu, Job
from pagefill.runtime.gather_room import reserve_gather_room

__all__ = ["jobs_of", "make_all", "may_gather", "prebuild", "reserve_gather_room"]

Calls = Iterable[Callable[[], object]]
"""Each calls `attention`, `write_kv`, `gather` or `merge`, on meta tensors that are strided like the real
ones. Lengths do not matter. A batch that has `max_kv_tokens` stands for those that path="auto" may gather."""


def prebuild(calls: Calls, device: torch.device) -> None:
    """For an engine's start-up. Any later build is logged, since a request will have waited for it."""
    if device.type == "cuda":
        for _ in make_all(jobs_of(calls, recording.gpu_of(device))):
            pass
        recording.warn_of_builds()


def may_gather(calls: Calls, device: torch.device) -> bool:
    """Whether such layers have a use for `reserve_gather_room`."""
    jobs = jobs_of(calls, recording.gpu_of(device)) if device.type == "cuda" else []
    return any(job.name in ("copy_lines", "quantise_blocks") for job in jobs)


def jobs_of(calls: Calls, gpu: Gpu | str) -> list[Job]:
    """`gpu` may be the name of a chip that is not here."""
    if isinstance(gpu, str):  # the count shapes only the planner, and only past 256
        gpu = Gpu(gpu, 304 if gpu == "gfx942" else 132)
    jobs: dict[object, Job] = {}
    for call in calls:
        for gathers, quantises in (False, False), (True, False), (False, True):
            with recording.into(recording.Recording(gpu, gathers, jobs, quantises)), torch.no_grad():
                call()
    return list(jobs.values())


def make_all(jobs: list[Job], threads: int | None = None) -> Iterator[None]:
    """Yields as each is done. One that PAGEFILL_NO_JIT forbids is left to the call that needs it."""
    with ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        for done in as_completed([pool.submit(job.make) for job in jobs]):
            if not isinstance(done.exception(), MissingBuild):
                done.result()
            yield
