"""Time pagefill on serving workloads, beside the peers that are installed."""

import argparse
import contextlib
import importlib.metadata
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pagefill.bench import activations, ceilings, chart, runner, saved, workloads
from pagefill.bench.contender import Prepare
from pagefill.bench.peers import PEERS, choose_peers
from pagefill.bench.results import Report
from pagefill.bench.settings import Settings
from pagefill.bench.setups import Setup, Workload
from pagefill.bench.timing import Effort, is_lost
from pagefill.cli import bench_shape, check_model, common, model_layers
from pagefill.cli.bench_tables import Printer
from pagefill.errors import PagefillError, refusal

DEVICE_LOST = 3
"""The exit status after a fault that ended the GPU's context."""

_PACKAGES = (
    *("pagefill", "triton", "triton-rocm", "pytorch-triton-rocm"),
    *("vllm", "flashinfer-python", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "amd-aiter"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    groups = ", ".join(workloads.GROUPS)
    add("workloads", nargs="*", help=f"names, patterns or groups ({groups}); default: core, or cpu on a CPU")
    add("--list", action="store_true", help="describe the workloads and run nothing")
    common.add_backend(parser)
    for flag, choices, meaning in (
        ("--path", ["auto", "direct", "gather"], "how pagefill reads the pages"),
        ("--layout", ["linear", "vectorized"], "of pagefill's cache"),
    ):
        add(flag, nargs="+", choices=choices, default=choices[:1], help=f"{meaning}; several race")
    rivals = "what pagefill races; default: those installed that need no compiling"
    add("--peers", nargs="+", choices=[*PEERS, "all", "none"], help=rivals)
    add("--rounds", type=common.positive, default=Effort().rounds, help="of the race; default: %(default)s")
    add("--layers", type=common.positive, metavar="N", help="of a step; default: 32, or 2 on a CPU")
    add("--shrink", type=common.positive, default=1, metavar="N", help="divide lengths by N, for a dry run")
    add("--activations", type=Path, metavar="FILE", help="the values for the group real")
    add(
        "--capture",
        nargs=2,
        metavar=("MODEL", "TEXT"),
        help="write --activations from a model and a text file",
    )

    add("--check", action="store_true", help="first run pagefill check on --config, and save that too")
    model_layers.add_arguments(parser, "Each kind runs typical steps, or --requests, as the group `model`.")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each workload")
    add("--resume", action="store_true", help="run only the workloads that the --json file lacks")
    add("--load", nargs="+", type=Path, metavar="FILE", help="show saved results and run nothing")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--chart", type=Path, metavar="FILE", help="draw the speedups, as .svg or .png")
    bench_shape.add_arguments(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pagefill bench", description=__doc__)
    add_arguments(parser)
    return parser


def main(argv: Sequence[str], contenders: Mapping[str, Prepare]) -> int:
    """The command with further contenders, each a `prepare(inputs) -> run`, as `bench.contender` has it."""
    return run(_parser().parse_args(argv), contenders)


def run(arguments: argparse.Namespace, contenders: Mapping[str, Prepare] | None = None) -> int:
    printer = Printer(arguments.markdown)
    if arguments.chart:
        chart.require_drawable(arguments.chart)
    if arguments.list:
        _require_only(arguments, "list", "workloads", "markdown")
        listed = workloads.select(arguments.workloads or ["*"])
        printer.table(("workload", "group", "shape"), [(w.name, w.group, str(w.setup)) for w in listed])
    elif arguments.capture:
        _require_only(arguments, "capture", "activations")
        _capture(arguments, printer)
    elif arguments.load:
        _require_only(arguments, "load", "workloads", "markdown", "chart")
        _show_saved(arguments, printer)
    else:
        return _measure(arguments, contenders or {}, printer)
    return 0


def _require_only(arguments: argparse.Namespace, mode: str, *allowed: str) -> None:
    for name, default in vars(_parser().parse_args([])).items():
        if name not in (mode, *allowed) and getattr(arguments, name) != default:
            given = "A workload" if name == "workloads" else bench_shape.flag(name)
            raise PagefillError(f"{given} has no meaning with --{mode}")


def _capture(arguments: argparse.Namespace, printer: Printer) -> None:
    model, source = arguments.capture
    if not arguments.activations:
        raise PagefillError("--capture needs --activations, the file to write")
    try:
        text = Path(source).read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise refusal("--capture's text", f"{source} ({error})", "a file of UTF-8 text") from error
    found = activations.capture(model, text)
    found.save(arguments.activations)
    printer.line(f"{arguments.activations} holds {len(found.k)} tokens of {found.k.shape[1]} layers")


def _show_saved(arguments: argparse.Namespace, printer: Printer) -> None:
    reports = [saved.load(path) for path in arguments.load]
    for pattern in arguments.workloads:
        if not any(workloads.matches(pattern, x.workload, x.group) for r in reports for x in r.results):
            raise refusal("workload", repr(pattern), "one that the files of --load hold")
    for report in reports:
        patterns = arguments.workloads or ["*"]
        report.results = [
            x for x in report.results if any(workloads.matches(p, x.workload, x.group) for p in patterns)
        ]
    if arguments.chart:
        chart.draw(reports, arguments.chart)
    for report in reports:
        printer.header(report)
        for result in report.results:
            printer.result(result)
        printer.line("")
    printer.summaries(reports)


def _measure(arguments: argparse.Namespace, guests: Mapping[str, Prepare], printer: Printer) -> int:
    started = time.perf_counter()
    backend, device = common.resolve(arguments.backend)
    model = model_layers.layers_of(arguments)
    if arguments.check and not model:
        raise PagefillError("--check needs --config, the model whose layers it checks")
    chosen, report = _chosen(arguments, model, device), _starting_report(arguments, backend, device)
    earlier = {result.workload: result for result in report.results}
    layers = arguments.layers or (Settings.layers if device.type == "cuda" else 2)
    for result in report.results:
        if result.entrant and result.layers:
            _require_same(arguments, "layers", result.layers, layers)
    for workload in chosen:
        if workload.group in ("model", "custom") and workload.name in earlier:  # whose names say no shape
            _require_same(arguments, workload.name, earlier[workload.name].description, str(workload.setup))
    chosen = [w for w in chosen if w.name not in earlier or not earlier[w.name].finished]
    settings = Settings(
        device,
        backend,
        layers,
        layouts=list(dict.fromkeys(arguments.layout)),
        paths=list(dict.fromkeys(arguments.path)),
        peers=choose_peers(arguments.peers, device),
        guests=guests,
        effort=Effort(rounds=arguments.rounds),
    )

    def save() -> None:
        if arguments.json:
            saved.save(report, arguments.json)

    save()  # a file that cannot be written is refused before any time is spent
    if arguments.check and not report.checks:
        sizes = [*check_model.PAGE_SIZES, arguments.page_size or Setup.page_size]
        report.checks = check_model.run_checks(model, sizes, backend, device)
        save()
    if device.type == "cuda":
        runner.build_ahead(chosen, settings)
        printer.line(f"Kernels ready in {time.perf_counter() - started:.0f} s")
    if chosen and not is_lost(device):
        dtypes = dict.fromkeys(setup.q_dtype for workload in chosen for setup in workload.variants.values())
        found, kept = ceilings.measure(dtypes, device, settings.effort, arguments.shrink), report.ceilings
        # A resumed run's earlier rows are shares of the earlier ceilings.
        report.ceilings = replace(found, tflops=found.tflops | kept.tflops, gbps=kept.gbps or found.gbps)
    printer.header(report)
    for workload in chosen:
        if is_lost(device):
            break
        fatal = earlier[workload.name].fatal if workload.name in earlier else ()
        earlier[workload.name] = runner.measure(workload, replace(settings, ceilings=report.ceilings), fatal)
        report.results = list(earlier.values())
        save()
        printer.result(earlier[workload.name])

    printer.summaries([report])
    failed = ["the check"] * any(check.failure for check in report.checks)
    failed += [result.workload for result in report.results if result.failures]
    ending = f"; failed: {', '.join(failed)}" if failed else ""
    printer.line(f"\nDone in {time.perf_counter() - started:.0f} s{ending}")
    if is_lost(device):
        printer.line(
            "A fault ended the GPU's context. With --json, --resume goes on without its cause.", "red"
        )
        return DEVICE_LOST
    if arguments.chart:
        chart.draw([report], arguments.chart)
    return int(bool(failed))


def _chosen(
    arguments: argparse.Namespace, model: Mapping[str, Setup], device: torch.device
) -> list[Workload]:
    custom = bench_shape.workloads_of(arguments, model, device)
    default = [] if custom else ["core" if device.type == "cuda" else "cpu"]
    values = activations.load(arguments.activations) if arguments.activations else None
    named = workloads.with_activations(workloads.select(arguments.workloads or default), values)
    return [workload.shrunk(arguments.shrink) for workload in (*named, *custom)]


def _starting_report(arguments: argparse.Namespace, backend: str, device: torch.device) -> Report:
    versions = {"torch": str(torch.__version__)}
    if torch.version.hip:
        versions["hip"] = torch.version.hip
    for package in _PACKAGES:
        with contextlib.suppress(Exception):  # not installed, or without its metadata
            versions[package] = importlib.metadata.version(package).strip()
    report = Report(common.device_name(device), backend, versions, arguments.rounds, arguments.shrink)
    report.chip = common.chip(device)
    if arguments.resume and not arguments.json:
        raise PagefillError("--resume needs --json, the file to go on with")
    if not (arguments.resume and arguments.json.exists()):
        return report
    earlier = saved.load(arguments.json)
    for name in ("device", "backend", "rounds", "shrink"):
        _require_same(arguments, name, getattr(earlier, name), getattr(report, name))
    return replace(earlier, versions=earlier.versions | versions)


def _require_same(arguments: argparse.Namespace, name: str, was: object, now: object) -> None:
    if was != now:
        raise PagefillError(f"--resume cannot add to {arguments.json}, whose {name} is {was}, not {now}")
