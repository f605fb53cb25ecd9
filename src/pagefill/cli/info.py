"""Show the devices, the backends that can run on them, and the kernel cache."""

import argparse
import importlib.metadata
import platform
from pathlib import Path

import torch

import pagefill
from pagefill import backends
from pagefill.cli import common
from pagefill.errors import PagefillError
from pagefill.jit import nvrtc, store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    facts = common.table("", "")
    facts.add_row("pagefill", f"{_version('pagefill')}; running from {Path(pagefill.__file__).parent}")
    facts.add_row("python", platform.python_version())
    facts.add_row("torch", torch.__version__)
    facts.add_row("triton", _version("triton"))
    try:
        facts.add_row("nvrtc", nvrtc.version())
    except PagefillError:
        facts.add_row("nvrtc", "not installed")

    facts.add_row("device cpu", common.device_name(torch.device("cpu")))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        facts.add_row(
            f"device cuda:{index}", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}"
        )
    for name, reason in backends.status().items():
        facts.add_row(f"backend {name}", "ready" if reason is None else f"unavailable: {reason}")
    builds, size_bytes = store.usage()
    facts.add_row("kernel cache", f"{store.directory()}: {builds} builds, {size_bytes / 2**20:.1f} MiB")
    common.console().print(facts)
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
