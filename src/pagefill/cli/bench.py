"""Time pagefill on serving workloads, beside the peers that are installed."""

import argparse
import dataclasses
import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from pagefill.bench import runner, workloads
from pagefill.bench.peers import PEERS, Prepare, choose_peers
from pagefill.bench.results import Result, Row, Settings
from pagefill.bench.timing import Effort
from pagefill.cli import common
from pagefill.errors import PagefillError

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    groups = ", ".join(workloads.GROUPS)
    add("workloads", nargs="*", help=f"names, patterns or groups ({groups}); default: core, or cpu on a CPU")
    add("--list", action="store_true", help="describe the workloads and run nothing")
    common.add_backend(parser)
    add("--path", nargs="+", choices=["auto", "direct", "gather"], default=["auto"], help="several race")
    add("--layout", nargs="+", choices=["linear", "vectorized"], default=["linear"], help="several race")
    add("--peers", nargs="+", choices=[*PEERS, "all", "none"], help="default: those that need no compiling")
    add("--rounds", type=common.positive, default=Effort().rounds, help="default: %(default)s")
    add(
        "--shrink",
        type=common.positive,
        default=1,
        metavar="N",
        help="divide all lengths by N, for a dry run",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each workload")


def main(argv: Sequence[str], contenders: Mapping[str, Prepare]) -> int:
    """The command with further contenders, each a `prepare(inputs) -> run`, as `bench.peers` has them."""
    parser = argparse.ArgumentParser(prog="pagefill bench", description=__doc__)
    add_arguments(parser)
    return run(parser.parse_args(argv), contenders)


def run(arguments: argparse.Namespace, contenders: Mapping[str, Prepare] | None = None) -> int:
    console = common.console()
    if arguments.list:
        listing = common.table("workload", "group", "shape")
        for workload in workloads.select(arguments.workloads or ["*"]):
            listing.add_row(workload.name, workload.group, str(workload.setup))
        console.print(listing)
        return 0

    backend, device = common.resolve(arguments.backend)
    names = arguments.workloads or ["core" if device.type == "cuda" else "cpu"]
    chosen = [workload.shrunk(arguments.shrink) for workload in workloads.select(names)]
    settings = Settings(
        device,
        backend,
        layouts=list(dict.fromkeys(arguments.layout)),
        paths=list(dict.fromkeys(arguments.path)),
        peers=choose_peers(arguments.peers, device),
        guests=contenders or {},
        effort=Effort(rounds=arguments.rounds),
    )
    report: dict[str, Any] = {
        "version": JSON_VERSION,
        "device": common.device_name(device),
        "torch": torch.__version__,
        "backend": backend,
        "rounds": arguments.rounds,
        "shrink": arguments.shrink,
        "results": [],
    }
    _save(report, arguments.json)
    shrunk = f", lengths divided by {arguments.shrink}" if arguments.shrink > 1 else ""
    console.print(f"Backend {backend} on {report['device']}, mean of {arguments.rounds} rounds{shrunk}")

    started = time.perf_counter()
    if device.type == "cuda":
        runner.build_ahead(chosen, settings)
        console.print(f"Kernels ready in {time.perf_counter() - started:.0f} s")
    failed = []
    for workload in chosen:
        result = runner.measure(workload, settings)
        _show(result, console)
        report["results"].append(dataclasses.asdict(result, dict_factory=_json_fields))
        _save(report, arguments.json)
        failed += [workload.name] * bool(result.failures)
    ending = f"; failed: {', '.join(failed)}" if failed else ""
    console.print(f"\nDone in {time.perf_counter() - started:.0f} s{ending}")
    return int(bool(failed))


def _json_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields
    }


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        try:
            path.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise PagefillError(f"--json is {path}, which cannot be written: {error.strerror}") from error


def _show(result: Result, console: Console) -> None:
    console.print(f"\n{result.workload}: {result.description}", style="bold")
    if result.rows:
        measured = ">ms", ">+-%", ">TFLOP/s", ">GB/s", ">error", ">plan us"
        rows = common.table("", *measured, "path", ">time", ">rate", "versus")
        for row in result.rows:
            rows.add_row(*_cells(row))
        console.print(rows)
    for name, value in result.figures.items():
        console.print(f"{name}: {common.digits(value)}")
    for name, reason in result.absent.items():
        console.print(f"{name} did not run: {reason[:120]}", style="dim")
    for name, reason in result.failures.items():
        console.print(f"{name} FAILED: {reason}", style="red")


def _cells(row: Row) -> list[str]:
    return [
        row.name,
        common.digits(row.ms, 4),
        f"{row.spread * 100:.1f}",
        common.digits(row.tflops),
        common.digits(row.gbps),
        f"{row.error:.1e}",
        common.digits(row.planning_ms * 1e3) if row.planning_ms else "",
        row.path or "",
        *(f"{ratio:.3f}x" if ratio else "" for ratio in (row.time_ratio, row.rate_ratio)),
        row.versus or "",
    ]
