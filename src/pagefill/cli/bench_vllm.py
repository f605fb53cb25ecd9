"""Time a model in vLLM, with pagefill and with vLLM's own attention backend."""

import argparse
import contextlib
import fnmatch
import importlib.util
import json
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from pagefill.bench.files import write_whole
from pagefill.bench.vllm_cases import CASES, Case, Sample
from pagefill.bench.vllm_engine import Engine, EngineFailed, Started
from pagefill.cli import common
from pagefill.cli.bench_tables import Printer
from pagefill.errors import PagefillError, refusal

_SIDES = ("peer", "pagefill")
_OUR_SETTINGS = ("model", "attention_backend", "worker_extension_cls")


@dataclass
class Results:
    """Each of the last two goes by side."""

    settings: dict[str, Any]
    cases: dict[str, Case]
    skipped: dict[str, str] = field(default_factory=dict)
    starts: dict[str, list[Started]] = field(default_factory=dict)
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an id on the Hugging Face Hub, or a folder")
    add("cases", nargs="*", help=f"names or patterns; default: all of {', '.join(CASES)}")
    add("--peer", metavar="BACKEND", help="such as FLASH_ATTN; default: the one that vLLM picks")
    add("--settings", default="{}", metavar="JSON", help="keywords of vllm.LLM, for both engines")
    add("--random-weights", action="store_true", help="draw the weights, so that config.json is enough")
    add(
        "--together", action="store_true", help="keep both engines on the GPU, and alternate sample by sample"
    )
    add("--rounds", type=common.positive, default=1, help="how often to repeat it all; default: 1")
    add("--shrink", type=common.positive, default=1, metavar="N", help="divide lengths by N, for a dry run")
    add("--json", type=Path, metavar="FILE", help="also write every sample here, after each case")
    add("--markdown", action="store_true", help="print the table as Markdown")


def run(arguments: argparse.Namespace) -> int:
    results = Results(_settings(arguments), _cases(arguments))
    if importlib.util.find_spec("vllm") is None:
        raise PagefillError("vLLM is not installed; expected it beside pagefill")
    _save(results, arguments.json)  # a file that cannot be written is refused before any time is spent
    try:
        for number in range(1 if arguments.together else arguments.rounds):
            with contextlib.ExitStack() as stack:
                sides = _SIDES[:: -1 if number % 2 else 1]
                engines = [stack.enter_context(contextlib.closing(Engine(side))) for side in sides]
                for group in [engines] if arguments.together else [[engine] for engine in engines]:
                    _measure(group, arguments, results, number)
                    for engine in group:
                        engine.close()
    except EngineFailed as error:
        print(f"pagefill bench-vllm: {error}", file=sys.stderr)
        return 1
    finally:
        _show(results, Printer(arguments.markdown))
    return 0


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(arguments.settings, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise refusal("--settings", f"{arguments.settings!r} ({error})", "a JSON object") from None
    own = {"model": arguments.model} | ({"load_format": "dummy"} if arguments.random_weights else {})
    if clash := sorted(given.keys() & {*_OUR_SETTINGS, *own}):
        raise PagefillError(f"--settings has {clash[0]}, which this command sets")
    if arguments.together and not given.get("kv_cache_memory_bytes"):
        raise PagefillError("--together needs kv_cache_memory_bytes in --settings, so that two engines fit")
    # An engine wants its share of the GPU to be free, even where it is told its cache's size.
    share = {"gpu_memory_utilization": 0.1} if arguments.together else {}
    return {"skip_tokenizer_init": True, "seed": 0} | share | given | own


def _cases(arguments: argparse.Namespace) -> dict[str, Case]:
    names = []
    for pattern in arguments.cases or ["*"]:
        if not (matches := fnmatch.filter(CASES, pattern)):
            raise refusal("case", repr(pattern), f"a name or a pattern among {', '.join(CASES)}")
        names += matches
    return {name: CASES[name].shrunk(arguments.shrink) for name in names}


def _measure(engines: list[Engine], arguments: argparse.Namespace, results: Results, number: int) -> None:
    for engine in engines:
        backend = "CUSTOM" if engine.name == "pagefill" else arguments.peer
        engine.start(results.settings | {"attention_backend": backend})
    for engine in engines:
        results.starts.setdefault(engine.name, []).append(started := engine.started())
        for name, case in results.cases.items():
            if case.longest > started.max_length:
                results.skipped[name] = f"the model's length is {started.max_length} tokens"
            elif case.cached > (started.cache_tokens or case.cached):
                results.skipped[name] = f"the cache holds {started.cache_tokens} of its {case.cached} tokens"
    for name, case in results.cases.items():
        count = case.samples * (arguments.rounds if arguments.together else 1)
        for sample in range(0 if name in results.skipped else count):
            for engine in engines[:: -1 if sample % 2 else 1]:
                found = results.samples.setdefault(engine.name, {}).setdefault(name, [])
                found.append(engine.sample(f"{name} {number}", case))
        _save(results, arguments.json)


def _save(results: Results, path: Path | None) -> None:
    if path:
        starts = {side: [start._asdict() for start in own] for side, own in results.starts.items()}
        times = {
            side: {name: [sample.seconds for sample in samples] for name, samples in own.items()}
            for side, own in results.samples.items()
        }
        cases = {name: case._asdict() for name, case in results.cases.items()}
        saved = {"settings": results.settings, "cases": cases, "skipped": results.skipped}
        write_whole("--json", path, json.dumps(saved | {"starts": starts, "seconds": times}).encode())


def _show(results: Results, printer: Printer) -> None:
    for side, (first, *_) in results.starts.items():
        seconds = ", ".join(f"{start.seconds:.1f}" for start in results.starts[side])
        printer.line(
            f"{side}: {first.backends} in vLLM {first.release} on {first.chip}, started in {seconds} s"
        )
    rows, same = [], list[bool]()
    for name in results.cases:
        both = [results.samples.get(side, {}).get(name, []) for side in _SIDES]
        if all(both) and name not in results.skipped:
            theirs, ours = ([1000 * sample.seconds for sample in samples] for samples in both)
            speedup = statistics.median(theirs) / statistics.median(ours)
            rows.append((name, str(len(ours)), _summary(theirs), _summary(ours), f"{speedup:.3f}x"))
            for a, b in zip(*both, strict=False):
                same += [x == y for x, y in zip(a.tokens, b.tokens, strict=True)]
    if rows:
        printer.table(("case", ">samples", ">peer ms", ">pagefill ms", ">speedup"), rows)
    if same:
        printer.line(f"The engines agree on {sum(same)} of {len(same)} first tokens.")
    for name, why in results.skipped.items():
        printer.line(f"{name} was skipped: {why}.")


def _summary(times: list[float]) -> str:
    least, median, most = (common.digits(f(times), 4) for f in (min, statistics.median, max))
    return f"{median} ({least}-{most})" if len(times) > 1 else median
