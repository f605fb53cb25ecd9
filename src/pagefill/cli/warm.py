"""Build a model's kernels ahead of serving. No GPU is needed."""

import argparse
import functools
import importlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, get_args

import torch
from rich.console import Console
from rich.progress import track

import pagefill
from pagefill import backends, env
from pagefill.cli import common
from pagefill.cli.config_file import load, require_object
from pagefill.cli.model_config import HELP, read_layers
from pagefill.engines._startup import Deployment
from pagefill.errors import PagefillError, refusal
from pagefill.jit import recording
from pagefill.runtime.prebuild import Calls, jobs_of, make_all
from pagefill.spec.cache import FP8, WIDE, dtype_name
from pagefill.spec.option_kinds import Scaling, SecondPart
from pagefill.spec.options import SWITCHES
from pagefill.spec.packed import FORMATS
from pagefill.spec.scales import ScaleKind
from pagefill.spec.table import Form, Rule
from pagefill.spec.warm_flags import Layer

_PATHS = ["direct", "gather"]
_OPEN_TO_ENGINES = ("dtype", "page_size")
"""The layers' flags that stand for a server's own."""
_FLAGS_OF: dict[str | None, str] = {
    "q": " (see --dtype and --q-heads)",
    "k_cache": " (see --kv-dtype and --head-size)",
    "v_cache": " (see --value-size)",
    "out": " (see --out-dtype and --out-alignment)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="MODEL", help=f"{HELP}; flags override it")
    add("--tp", type=common.positive, default=1, help="the GPUs that share the heads; default: 1")
    add("--backend", choices=["auto", "hopper", "triton"], default="auto", help="auto takes the chip's best")
    add("--chip", help="such as sm_90 or gfx942; default: the current GPU, or else sm_90")
    add("--path", nargs="+", choices=_PATHS, help="the paths to build; default: both")
    add("--jobs", type=common.positive, default=os.cpu_count(), help="builds at a time; default: one a core")

    add = parser.add_argument_group(
        "an engine", "Just what its plugin builds, for --config, --tp, --dtype, --page-size and these."
    ).add_argument
    add("--engine", choices=["vllm", "sglang"], help="it need not be installed")
    add("--kv-cache-dtype", metavar="NAME", help="as the engine's flag spells it; default: auto")

    add = parser.add_argument_group(
        "the layers", "Where flags have several values, all are combined."
    ).add_argument
    for name, meaning in (
        ("q-heads", "query heads, before --tp"),
        ("kv-heads", "KV heads, before --tp; default: as many as for q"),
        ("head-size", "of q and K"),
        ("value-size", "the head size of V; default: that of K"),
        ("page-size", "tokens a page; default: 16, or the engine's"),
        ("run", "a token table's page_size; default: 1"),
    ):
        add(f"--{name}", nargs="+", type=common.positive, metavar="N", help=meaning)
    for name, dtypes, meaning in (
        ("dtype", WIDE + FP8, "of q; default: bfloat16"),
        ("kv-dtype", WIDE + FP8, "of the cache; default: that of q"),
        ("out-dtype", WIDE, "of the result; default: that of q, or bfloat16 for FP8"),
    ):
        add(f"--{name}", nargs="+", choices=[dtype_name(dtype) for dtype in dtypes], help=meaning)
    add(
        "--layout",
        nargs="+",
        choices=["linear", "vectorized", *FORMATS],
        help="of the cache; default: linear",
    )
    add("--table", nargs="+", choices=get_args(Form), help="the batch's form; default: block_table")
    add("--rule", nargs="+", choices=get_args(Rule), help="what else hides keys in the batch; default: none")
    for name, rows in (("alignment", "q, K and V"), ("out-alignment", "out")):
        add(
            f"--{name}",
            nargs="+",
            type=int,
            choices=[1, 2, 4, 8, 16],
            help=f"of the rows of {rows}, in bytes",
        )
    for name, kind in SWITCHES.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(kind, Scaling):
            add(flag, nargs="+", choices=get_args(ScaleKind), help=kind.help)
        elif isinstance(kind, SecondPart):
            add(flag, nargs="+", type=common.positive, metavar="N", help=kind.help)
        else:
            add(flag, action="store_const", const=[True], help=kind.help)


def run(arguments: argparse.Namespace) -> int:
    started, (gpu, chip) = time.monotonic(), _target(arguments)
    calls = list(_engine_calls(arguments, chip) if arguments.engine else _layer_calls(arguments))
    try:
        jobs = jobs_of(calls, gpu)
    except PagefillError as error:  # which speaks of a call's arguments
        raise PagefillError(f"{error}{_FLAGS_OF.get(error.argument, '')}") from error
    with env.jit_allowed():
        bar = Console(stderr=True)
        for _ in track(make_all(jobs, arguments.jobs), "Building", len(jobs), console=bar, transient=True):
            pass
    output, keys = common.console(), [job.name for job in jobs if job.is_attention]
    for key in keys:
        output.print(key)
    kinds = " and ".join(sorted({key.split()[0] for key in keys}))
    output.print(
        f"{len(keys)} {kinds} builds for {chip} are ready, with {len(jobs) - len(keys)} small kernels, "
        f"after {time.monotonic() - started:.0f} s."
    )
    return 0


def _engine_calls(arguments: argparse.Namespace, chip: str) -> Calls:
    if not arguments.config:
        raise PagefillError("--engine needs --config, which names the model")
    decided = [name for name in (*Layer._fields, "path") if getattr(arguments, name)]
    for name in decided + ["backend"] * (arguments.backend != "auto"):
        if name not in _OPEN_TO_ENGINES:
            flag = f"--{name.replace('_', '-')}"
            raise PagefillError(f"{flag} cannot go with --engine, whose plugin decides that")
        if len(values := getattr(arguments, name)) > 1:
            raise refusal(f"--{name.replace('_', '-')}", values, "one value with --engine")
    config = require_object("--config", load(arguments.config)[1])
    deployment = Deployment(config, list(_kinds(arguments)), arguments.kv_cache_dtype or "auto", chip)
    calls: Calls = importlib.import_module(f"pagefill.engines._{arguments.engine}.ahead").calls_for(
        deployment
    )
    return calls


def _layer_calls(arguments: argparse.Namespace) -> Calls:
    if arguments.kv_cache_dtype:
        raise PagefillError("--kv-cache-dtype needs --engine; without one, give --kv-dtype")
    for layer in layers_of(arguments):
        yield from calls_of(
            layer, arguments.backend, arguments.path or _PATHS[: 1 if layer.key_indices else 2]
        )


def layers_of(arguments: argparse.Namespace) -> Iterator[Layer]:
    return (Layer(**fields) for fields in _kinds(arguments))


def _kinds(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The fields that the config and the flags settle, for one rank."""
    given = {name: values for name in Layer._fields if (values := getattr(arguments, name))}
    kinds = read_layers(arguments.config) if arguments.config else [{}]
    for kind, values in itertools.product(kinds, itertools.product(*given.values())):
        fields: dict[str, Any] = kind | dict(zip(given, values, strict=True))
        if "q_heads" not in fields or "head_size" not in fields:
            raise PagefillError("the model is not described; expected --config, or --q-heads and --head-size")
        heads, tp = fields["q_heads"], arguments.tp
        kv_heads = fields.get("kv_heads", heads)
        if heads % tp or (kv_heads % tp and tp % kv_heads):
            raise refusal("--tp", tp, f"a count that shares out {heads} query and {kv_heads} KV heads evenly")
        yield fields | {"q_heads": heads // tp, "kv_heads": max(kv_heads // tp, 1)}


def calls_of(layer: Layer, backend: str, paths: list[str]) -> Iterator[Callable[[], object]]:
    """No flag says whether V is a view of K, or q is better aligned than the cache, so both are built."""
    call = layer.example()
    q, k, v = call["q"], call["k_cache"], call["v_cache"]
    views = [k[..., : v.shape[-1]]] if layer.layout == "linear" and v.shape[-1] <= k.shape[-1] else []
    for path, own_v in itertools.product(paths, [v, *views]):
        for own_q in [q, layer.misaligned(q)] if layer.alignment else [q]:
            changes = {"q": own_q, "v_cache": own_v, "backend": backend, "path": path}
            yield functools.partial(pagefill.attention, **call | changes)


def _target(arguments: argparse.Namespace) -> tuple[recording.Gpu | str, str]:
    """The GPU here, if its chip is the one that is wanted, or else that chip; and the chip."""
    here = None
    if backends.status()["triton"] is None:
        here = recording.gpu_of(torch.device("cuda", torch.cuda.current_device()))
    chip = arguments.chip or (here.chip if here else "sm_90")
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_([89]|\d\d)\d", chip):
        raise refusal("--chip", repr(chip), "a name such as gfx942, or sm_80 or later")
    if arguments.backend == "hopper" and chip != "sm_90":
        raise refusal("--chip", chip, "sm_90 for the hopper backend")
    return here if here and here.chip == chip else chip, chip
