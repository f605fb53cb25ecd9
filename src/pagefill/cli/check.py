"""Run the cases of AITER's test_batch_prefill.py, with its flags, against a float64 reference."""

import argparse
import collections
import itertools
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from pagefill.bench.timing import Effort, graph_timer, race, repeated
from pagefill.cli import common
from pagefill.cli.check_cases import Case, Maths, Outcome, prepare, run_case, sink_cases
from pagefill.errors import PagefillError

_STYLES = {"passed": "green", "skipped": "dim", "failed": "bold red"}


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(*names: str, default: Sequence[object], **keywords: Any) -> None:
        shown = " ".join(map(str, default)).lower()
        parser.add_argument(*names, nargs="+", default=default, help=f"default: {shown}", **keywords)

    add_list("-c", "--causal", type=_flag, default=[False, True])
    add_list("-l", "--logits_soft_cap", type=float, default=[0.0, 30.0])
    add_list("-d", "--dtype", choices=["fp16", "bf16"], default=["fp16", "bf16"])
    parser.add_argument("-s", "--seqlen", type=common.positive, default=1024, help="default: 1024")
    add_list("-p", "--pagesize", type=common.positive, default=[1, 16, 1024])
    parser.add_argument("-q", "--headq", type=common.positive, default=8, help="default: 8")
    parser.add_argument("-k", "--headk", type=common.positive, default=8, help="default: 8")
    add_list("-t", "--lookup_table", choices=["sglang", "vllm"], default=["sglang", "vllm"])
    add_list("--kv_layout", choices=["vectorized", "linear"], default=["vectorized"])
    add_list("--input_dtype", choices=["fp16", "bf16", "fp8"], default=["bf16", "fp8"])
    methods = ["none", "pertensor", "kv_blockscale"]
    add_list("--quant_method", choices=methods, default=methods)
    add_list("--head_dim", type=common.positive, default=[128, 256])
    add_list("--return_lse", type=_flag, default=[True, False])
    parser.add_argument("--profile", action="store_true", help="time each case too")
    common.add_backend(parser)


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
    if flags.headq % flags.headk:
        raise PagefillError(f"--headq is {flags.headq}; expected a multiple of --headk, {flags.headk}")
    cases, sinks = list(cases_of(flags, device)), sink_cases(device)
    if not cases:
        raise PagefillError("no case is left: fp8 needs a --quant_method, and fp16 and bf16 need none")

    outcomes = _run_all([*cases, *sinks], backend, device)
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


def _run_all(cases: Sequence[Case], backend: str, device: torch.device) -> dict[Case, Outcome]:
    """On a GPU the time goes on building kernels, which threads do side by side."""
    distinct = list(dict.fromkeys(cases))
    random.Random(0).shuffle(distinct)  # neighbours share a build, and would all wait for it
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if device.type == "cuda" else 1)
    first = next(case for case in distinct if case.exists)
    outcomes = {first: run_case(first, backend)}  # alone, since the compilers set themselves up on first use
    try:
        futures = {pool.submit(run_case, case, backend): case for case in distinct if case != first}
        screen = Console(stderr=True)
        done = track(as_completed(futures), "Checking", len(futures), console=screen, transient=True)
        return outcomes | {futures[future]: future.result() for future in done}
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt does not wait for all the rest


def _matrix_table(cases: Sequence[Case], outcomes: dict[Case, Outcome], profiled: str | None) -> Table:
    settings = ">page", ">hdim", "dtype", "fp8", "layout", "table", "causal", ">cap", "contig", "lse"
    table = common.table(
        *settings, ">error", ">lse error", "status", *([">us", ">TFLOP/s"] if profiled else [])
    )
    for case in cases:
        maths, outcome = case.maths, outcomes[case]
        values = (
            *(case.page_size, maths.head_dim, maths.dtype, case.quant_method if maths.fp8 else "-"),
            *(case.layout, case.table, maths.causal, maths.soft_cap, case.contiguous, case.return_lse),
        )
        timed = _profile(case, profiled) if profiled and outcome.status == "passed" else ()
        errors = _error(outcome.error), _error(outcome.lse_error)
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
