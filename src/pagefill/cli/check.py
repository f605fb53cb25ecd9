"""Test a model's layers, or the cases of AITER's test_batch_prefill.py, against a float64 reference."""

import argparse
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

from pagefill.bench.setups import Setup
from pagefill.bench.timing import Effort, graph_timer, race, repeated
from pagefill.cli import check_model, common, model_layers
from pagefill.cli.bench_tables import Printer
from pagefill.cli.check_cases import Case, Outcome, prepare, run_case, sink_cases
from pagefill.cli.check_values import Maths
from pagefill.errors import PagefillError

_STYLES = {"passed": "green", "skipped": "dim", "failed": "bold red"}


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


class _Given(argparse.Action):
    """Stores a value, and notes that the flag was given, even if that is its default."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.given = [*namespace.given, self.dest]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*names: str, default: Any, means: str, **keywords: Any) -> None:
        several = isinstance(default, list)
        shown = " ".join(map(str, default if several else [default])).lower()
        keywords |= {"nargs": "+" if several else None, "help": f"{means}; default: {shown}"}
        parser.add_argument(*names, action=_Given, default=default, **keywords)

    count, halves = common.positive, ["fp16", "bf16"]
    tables, methods = ["sglang", "vllm"], ["none", "pertensor", "kv_blockscale"]
    parser.set_defaults(given=[])
    add("-c", "--causal", type=_flag, default=[False, True], means="whether later keys are hidden")
    add("-l", "--logits_soft_cap", type=float, default=[0.0, 30.0], means="caps on scores, where 0 is none")
    add("-d", "--dtype", choices=halves, default=halves, means="the 16-bit types")
    add("-s", "--seqlen", type=count, default=1024, means="the queries, and the keys")
    add("-p", "--pagesize", type=count, default=[1, 16, 1024], means="page sizes (1 and 16 with --config)")
    add("-q", "--headq", type=count, default=8, means="the query heads")
    add("-k", "--headk", type=count, default=8, means="the KV heads")
    add("-t", "--lookup_table", choices=tables, default=tables, means="a page list, or a block table")
    add("--kv_layout", choices=["vectorized", "linear"], default=["vectorized"], means="the cache's layouts")
    add("--input_dtype", choices=[*halves, "fp8"], default=["bf16", "fp8"], means="fp8 quantises q, K and V")
    add("--quant_method", choices=methods, default=methods, means="what shares an FP8 scale")
    add("--head_dim", type=count, default=[128, 256], means="head sizes")
    add("--return_lse", type=_flag, default=[True, False], means="whether lse is checked too")
    parser.add_argument("--profile", action="store_true", help="time each case too")
    common.add_backend(parser)
    model_layers.add_arguments(parser, "These run in place of AITER's cases, of whose flags only -p applies.")


def cases_of(flags: argparse.Namespace, device: torch.device) -> Iterator[Case]:
    """The lists' product, contiguous and strided, in which FP8 and a quantisation method go together."""
    lists: list[Sequence[Any]] = [
        flags.pagesize,
        flags.causal,
        flags.logits_soft_cap,
        flags.dtype,
        flags.lookup_table,
        flags.kv_layout,
        flags.input_dtype,
        flags.quant_method,
        (True, False),
        flags.return_lse,
        flags.head_dim,
    ]
    for values in itertools.product(*lists):
        page, causal, cap, dtype, table, layout, given, method, contiguous, lse, dim = values
        if (given == "fp8") == (method != "none"):
            sizes = flags.seqlen, flags.seqlen, flags.headq, flags.headk, dim
            maths = Maths(device, *sizes, dtype, fp8=given == "fp8", causal=causal, soft_cap=cap)
            yield Case(maths, page, table, layout, method, contiguous, lse)


def run(flags: argparse.Namespace) -> int:
    backend, device = common.resolve(flags.backend)
    if layers := model_layers.layers_of(flags):
        return _run_model(layers, flags, backend, device)
    if flags.headq % flags.headk:
        raise PagefillError(f"--headq is {flags.headq}; expected a multiple of --headk, {flags.headk}")
    cases, sinks = list(cases_of(flags, device)), sink_cases(device)
    if not cases:
        raise PagefillError("no case is left: fp8 needs a --quant_method, and fp16 and bf16 need none")

    outcomes = common.run_all(lambda case: run_case(case, backend), [*sinks, *cases], device)
    console = common.console()
    console.print(f"Backend {backend} on {common.device_name(device)}")
    console.print(f"\n{flags.seqlen} tokens, {flags.headq}/{flags.headk} heads")
    console.print(_matrix_table(cases, outcomes, backend if flags.profile else None))
    console.print("\nSink cases, not counted")
    console.print(_sink_table(sinks, outcomes))
    for reason, count in collections.Counter(found.reason for found in outcomes.values()).items():
        if reason:
            console.print(f"\n{count} failed with {reason}", style=_STYLES["failed"])

    counts = collections.Counter(outcomes[case].status for case in cases)
    failed = counts["failed"] + sum(outcomes[case].status == "failed" for case in sinks)
    if counts["skipped"]:
        console.print("\nSkipped cases do not exist: a vectorized page holds whole 16-byte vectors.")
    closing = f"Total: {len(cases)}, Passed: {counts['passed']}, Skipped: {counts['skipped']}"
    console.print(f"\n{closing}, Failed: {failed}" if failed else f"\n{closing}")
    return int(failed > 0)


def _run_model(
    layers: dict[str, Setup], flags: argparse.Namespace, backend: str, device: torch.device
) -> int:
    for name in [*flags.given, *["profile"] * flags.profile]:
        if name != "pagesize":
            raise PagefillError(f"--{name} is for AITER's cases, and has no meaning with --config")
    sizes = flags.pagesize if flags.given else check_model.PAGE_SIZES
    checks, printer = check_model.run_checks(layers, sizes, backend, device), Printer(markdown=False)
    printer.line(f"Backend {backend} on {common.device_name(device)}")
    printer.checks(checks)
    return int(any(check.failure for check in checks))


def _matrix_table(cases: Sequence[Case], outcomes: dict[Case, Outcome], profiled: str | None) -> Table:
    settings = ">page", ">hdim", "dtype", "fp8", "layout", "table", "causal", ">cap", "contig", "lse"
    table = common.table(
        *settings, ">error", ">lse error", ">peaked", "status", *([">us", ">TFLOP/s"] if profiled else [])
    )
    for case in cases:
        maths, outcome = case.maths, outcomes[case]
        values = (
            *(case.page_size, maths.head_dim, maths.dtype, case.quant_method if maths.fp8 else "-"),
            *(case.layout, case.table, maths.causal, maths.soft_cap, case.contiguous, case.return_lse),
        )
        timed = _profile(case, profiled) if profiled and outcome.status == "passed" else ()
        errors = map(_error, (outcome.error, outcome.lse_error, outcome.peaked_error))
        table.add_row(*(str(value).lower() for value in values), *errors, _status(outcome), *timed)
    return table


def _sink_table(cases: Sequence[Case], outcomes: dict[Case, Outcome]) -> Table:
    table = common.table(">keys", ">window", ">sink_size", ">sink_ptr", ">error", "status")
    for case in cases:
        values = case.maths.kv_len, case.maths.window, case.maths.sink_size, case.maths.sink_logit or "-"
        table.add_row(*map(str, values), _error(outcomes[case].error), _status(outcomes[case]))
    return table


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _status(outcome: Outcome) -> Text:
    return Text(outcome.status, _STYLES[outcome.status])


def _profile(case: Case, backend: str) -> tuple[str, str]:
    """One call's time, planning included, since each call of the entry point plans."""
    maths, effort = case.maths, Effort(rounds=2, milliseconds=2.0)
    timer = graph_timer(repeated(prepare(case, backend)), maths.device, effort)
    ms = race({"case": timer}, maths.device, effort)["case"].ms
    pairs = maths.q_len * (maths.kv_len + 1) / 2 if maths.causal else maths.q_len * maths.kv_len
    return f"{ms * 1e3:.1f}", common.digits(4 * maths.head_dim * maths.q_heads * pairs / ms / 1e9)
