"""Build a model's kernels ahead of serving. No GPU is needed."""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, get_args

import torch
from rich.console import Console
from rich.progress import track

from pagefill import backends, env
from pagefill.backends.base import Backend
from pagefill.cli import common
from pagefill.cli.dry_run import rehearse
from pagefill.cli.model_config import HELP, read_layers
from pagefill.errors import PagefillError, refusal
from pagefill.runtime.gather_path import gathered_problem
from pagefill.spec.cache import FP8, VECTOR_BYTES, WIDE, dtype_name
from pagefill.spec.checks import require_storable
from pagefill.spec.problem import Problem
from pagefill.spec.scales import ScaleKind
from pagefill.spec.table import Form, Rule
from pagefill.spec.warm_flags import Layer

Job = tuple[str, Callable[[], object]]
"""A build's key, and what makes it."""

_SWITCHES = {
    "not-causal": "causal=False",
    "window": "a window of any size",
    "softcap": "a cap of any size",
    "alibi": "ALiBi slopes",
    "sink-logits": "sink logits",
    "any-sign": "a scale that is zero or negative",
    "invariant": "invariant=True",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="MODEL", help=f"{HELP}; flags override it")
    add("--tp", type=common.positive, default=1, help="the GPUs that share the heads; default: 1")
    add("--backend", choices=["auto", "hopper", "triton"], default="auto", help="auto takes the chip's best")
    add("--chip", help="such as sm_90 or gfx942; default: the current GPU, or else sm_90")
    add("--path", nargs="+", choices=["direct", "gather"], default=["direct", "gather"], help="default: both")
    add("--jobs", type=common.positive, default=os.cpu_count(), help="builds at a time; default: one a core")

    add = parser.add_argument_group(
        "the layers", "Where flags have several values, all are combined."
    ).add_argument
    for name in ("q-heads", "kv-heads", "head-size", "value-size", "page-size"):
        add(f"--{name}", nargs="+", type=common.positive, metavar="N")
    add("--run", nargs="+", type=common.positive, metavar="N", help="a token table's page_size")
    for name, dtypes in (("dtype", WIDE + FP8), ("kv-dtype", WIDE + FP8), ("out-dtype", WIDE)):
        add(f"--{name}", nargs="+", choices=[dtype_name(dtype) for dtype in dtypes])
    add("--layout", nargs="+", choices=["linear", "vectorized"])
    add("--table", nargs="+", choices=get_args(Form))
    add("--rule", nargs="+", choices=get_args(Rule))
    for name in ("q-scale", "k-scale", "v-scale"):
        add(f"--{name}", nargs="+", choices=get_args(ScaleKind))
    for name in ("alignment", "out-alignment"):
        add(f"--{name}", nargs="+", type=int, choices=[1, 2, 4, 8, 16], help="of rows, in bytes")
    for name, meaning in _SWITCHES.items():
        add(f"--{name}", action="store_const", const=[True], help=meaning)


def run(arguments: argparse.Namespace) -> int:
    started, layers = time.monotonic(), list(layers_of(arguments))
    backend, chip, here = _target(arguments)
    jobs = dict(job for layer in layers for job in _jobs(layer, backend, chip, arguments.path))
    with env.jit_allowed():
        with ThreadPoolExecutor(arguments.jobs) as pool:
            done = as_completed([pool.submit(make) for make in jobs.values()])
            bar = Console(stderr=True)
            for future in track(done, "Building", len(jobs), console=bar, transient=True):
                future.result()
        if here:
            for layer, path in itertools.product(layers, arguments.path):
                rehearse(layer, backend, path, torch.device("cuda", torch.cuda.current_device()))
    output = common.console()
    for key in jobs:
        output.print(key.partition("\n")[0])
    output.print(
        f"{len(jobs)} {backend} builds for {chip} are ready, after {time.monotonic() - started:.0f} s."
    )
    return 0


def layers_of(arguments: argparse.Namespace) -> Iterator[Layer]:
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
        fields.update(q_heads=heads // tp, kv_heads=max(kv_heads // tp, 1))
        yield Layer(**fields)


def _target(arguments: argparse.Namespace) -> tuple[str, str, bool]:
    """The backend, the chip, and whether that pair can run here."""
    status, local = backends.status(), None
    if status["triton"] is None:
        from pagefill.backends.triton import chips

        local = chips.of_device(torch.device("cuda", torch.cuda.current_device()))[0].name
    chip, backend = arguments.chip or local or "sm_90", arguments.backend
    if backend == "auto":
        backend = "hopper" if chip == "sm_90" and (chip != local or status["hopper"] is None) else "triton"
    if backend == "hopper" and chip != "sm_90":
        raise refusal("--chip", chip, "sm_90 for the hopper backend")
    return backend, chip, chip == local and status[backend] is None


def _jobs(layer: Layer, backend: str, chip: str, paths: list[str]) -> Iterator[Job]:
    source = layer.problem(torch.device("cuda"))
    require_storable("--dtype", source.q_dtype, source.cache)
    if source.alignment < source.cache.dtype.itemsize or source.out_alignment < source.out_dtype.itemsize:
        raise refusal("--alignment or --out-alignment", "less than an element", "a whole number of elements")
    for problem, call in _problems(source, _load(backend), paths):
        yield _hopper_job(problem, call) if backend == "hopper" else _triton_job(problem, call, chip)


def _load(backend: str) -> Backend:
    try:
        return backends.load(backend)
    except ImportError as error:
        raise PagefillError(f"--backend {backend} cannot be imported ({error})") from error


def _problems(layer: Problem, backend: Backend, paths: list[str]) -> Iterator[tuple[Problem, Problem]]:
    """What `kernel_for` may be asked. No flag says whether V is a view of K, or q is better aligned."""
    view = layer.cache._replace(v_strides=layer.cache.k_strides)
    for source in [layer, *[layer._replace(cache=view, latent=True)] * view.may_be_latent]:
        if "direct" in paths:
            yield source, source
        for alignment in sorted({source.alignment, VECTOR_BYTES}) if "gather" in paths else ():
            yield gathered_problem(source, alignment, 1024, backend.transposes_v(source)), source


def _hopper_job(problem: Problem, source: Problem) -> Job:
    from pagefill.backends import hopper
    from pagefill.backends.hopper.build import choose_build
    from pagefill.jit import store

    hopper.require_supported(source)
    hopper.require_supported(problem)
    build, _ = choose_build(problem, source)
    return f"{build}\n{build!r}", functools.partial(store.build, build.program())


def _triton_job(problem: Problem, source: Problem, chip: str) -> Job:
    from pagefill.backends import triton

    triton.require_supported(problem)
    kernel = triton.launch.TritonKernel(problem, source, triton.chips.named(chip), 1)
    return f"{kernel.build}\n{problem.out_alignment}", kernel.compile
