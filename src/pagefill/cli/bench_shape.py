"""The flags with which `pagefill bench` takes a shape of the user's own, or a model's."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from pagefill.bench.setups import FP8, PAGEFILL, Setup, Workload, is_fp8
from pagefill.cli import common
from pagefill.errors import PagefillError, refusal
from pagefill.spec.cache import dtype_name

_SIZES = {
    "q_heads": "the query heads; default: 32",
    "kv_heads": "the KV heads; default: 8",
    "head_size": "of q and K; default: 128",
    "value_size": "of V; default: the head size",
    "page_size": "the tokens of a page; default: 16",
    "window": "the keys that a query sees, its own included",
}
_STORAGE = ("page_size", "dtype", "kv_dtype", "table")  # what an engine decides, and not a model
_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (torch.bfloat16, torch.float16, torch.float32, FP8, torch.float8_e4m3fnuz)
}
# What each kind of a model's layers runs, as new and total tokens.
_STEPS = {
    "prompt": ((4096, 4096),),
    "chunk": ((2048, 32768),),
    "mixed": ((1024, 8192), *((1, 4096),) * 31),
    "decode": ((1, 4096),) * 32,
}
_ENCODER_STEPS = {"prompt": _STEPS["prompt"], "batch": ((512, 512),) * 16}
_CPU_SHARE = 16  # of those lengths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a shape of your own", "It is the workload `custom`.").add_argument
    add("--requests", nargs="+", type=_requests, metavar="[Nx]NEW:TOTAL", help="such as 512:8192 63x1:4096")
    for name, meaning in _SIZES.items():
        add(flag(name), type=common.positive, metavar="N", help=meaning)
    add("--dtype", choices=_DTYPES, help="of q; default: the model's, or bfloat16")
    add("--kv-dtype", choices=_DTYPES, help="of the cache; default: that of q")
    add("--table", choices=["block_table", "page_list"], help="its form; default: block_table")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _requests(text: str) -> list[tuple[int, int]]:
    if match := re.fullmatch(r"(?:([0-9]{1,6})x)?([0-9]{1,9})(?::([0-9]{1,9}))?", text):
        count, new, total = int(match[1] or 1), int(match[2]), int(match[3] or match[2])
        if count and 0 < new <= total:
            return [(new, total)] * count
    raise argparse.ArgumentTypeError(f"{text!r} is not [Nx]NEW[:TOTAL], with N > 0 and 0 < NEW <= TOTAL")


def workloads_of(
    arguments: argparse.Namespace, layers: Mapping[str, Setup], device: torch.device
) -> list[Workload]:
    """Those of a model's `layers`, or else the one that the flags describe, or none."""
    given = {name: value for name in (*_SIZES, *_STORAGE) if (value := vars(arguments)[name])}
    requests = tuple(request for requests in arguments.requests or () for request in requests)
    if layers:
        if shaping := [name for name in given if name not in _STORAGE]:
            raise PagefillError(f"{flag(shaping[0])} has no meaning with --config, which gives the shape")
        return [
            Workload(f"{name}-{step}", "model", {PAGEFILL: _setup(layer, lengths, given)}, memory=True)
            for name, layer in layers.items()
            for step, lengths in ({"custom": requests} if requests else _steps(layer, device)).items()
        ]
    if not requests:
        if given:
            raise PagefillError(f"{flag(next(iter(given)))} needs --requests, whose shape it describes")
        return []
    given.setdefault("value_size", given.get("head_size", Setup.head_size))
    return [Workload("custom", "custom", {PAGEFILL: _setup(Setup(()), requests, given)}, memory=True)]


def _steps(layer: Setup, device: torch.device) -> dict[str, tuple[tuple[int, int], ...]]:
    factor = _CPU_SHARE if device.type == "cpu" else 1
    steps = _STEPS if layer.causal else _ENCODER_STEPS
    return {name: Setup(requests).shrunk(factor).requests for name, requests in steps.items()}


def _setup(layer: Setup, requests: tuple[tuple[int, int], ...], flags: Mapping[str, Any]) -> Setup:
    given = dict(flags)
    q_dtype = _DTYPES.get(given.pop("dtype", None), layer.q_dtype)
    kv_dtype = _DTYPES.get(given.pop("kv_dtype", None), q_dtype)
    setup = replace(layer, requests=requests, q_dtype=q_dtype, kv_dtype=kv_dtype, **given)
    if setup.q_heads % setup.kv_heads:
        raise refusal("--q-heads", setup.q_heads, f"a multiple of --kv-heads, {setup.kv_heads}")
    if kv_dtype != q_dtype and not is_fp8(kv_dtype):
        raise refusal("--kv-dtype", dtype_name(kv_dtype), "that of q, or an FP8 type")
    return setup
