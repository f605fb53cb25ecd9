"""What the commands share: the choice of backend and device, and the look of their output."""

import argparse

import torch
from rich.console import Console
from rich.table import Column, Table

from pagefill import backends
from pagefill.errors import PagefillError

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
