"""What the commands share: the choice of backend and device, and the look of their output."""

import argparse
import os
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from pagefill import backends
from pagefill.errors import PagefillError

Case = TypeVar("Case")
Found = TypeVar("Found")

_UNWRAPPED = 200


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=["auto", *backends.NAMES],
        default="auto",
        help="auto takes a GPU's if one can run",
    )


def resolve(backend: str) -> tuple[str, torch.device]:
    """The backend that `--backend` stands for, and the device for its tensors."""
    status = backends.status()
    if backend == "auto":
        backend = next(name for name in backends.NAMES if status[name] is None)
    if status[backend] is not None:
        raise PagefillError(f"--backend {backend} cannot run here: {status[backend]}")
    return backend, torch.device("cpu" if backend == "cpu" else "cuda")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    threads = torch.get_num_threads()
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)})"


def chip(device: torch.device) -> str | None:
    """Such as sm_90 or gfx942. The CPU has none."""
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def run_all(run: Callable[[Case], Found], cases: Sequence[Case], device: torch.device) -> dict[Case, Found]:
    """In the order of `cases`. On a GPU the time goes on building kernels, which threads do side by side."""
    first, *others = dict.fromkeys(cases)
    random.Random(0).shuffle(others)  # neighbours share a build, and would all wait for it
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if device.type == "cuda" else 1)
    found = {first: run(first)}  # alone, since the compilers set themselves up on first use
    try:
        futures = {pool.submit(run, case): case for case in others}
        done = track(
            as_completed(futures), "Checking", len(futures), console=Console(stderr=True), transient=True
        )
        found |= {futures[future]: future.result() for future in done}
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt does not wait for all the rest
    return {case: found[case] for case in cases}


def positive(text: str) -> int:
    """The type of a flag that takes a count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def digits(value: float, count: int = 3) -> str:
    """At least `count` significant digits, with no exponent for large values."""
    return f"{value:.0f}" if value >= 10 ** (count - 1) else f"{value:#.{count}g}"


def console() -> Console:
    """Standard output. Into a file or pipe, lines are not wrapped."""
    width = None if Console().is_terminal else _UNWRAPPED
    return Console(width=width, markup=False, highlight=False, emoji=False)


def table(*headings: str) -> Table:
    """A plain table. Headings that start with `>` head columns of numbers."""
    columns = [
        Column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
        for heading in headings
    ]
    return Table(*columns, box=None, pad_edge=False, show_header=any(headings))
