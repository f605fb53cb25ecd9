"""The flags with which `pagefill bench` takes a shape of the user's own."""

import argparse
import re

import torch

from pagefill.bench.setups import FP8, PAGEFILL, Setup, Workload
from pagefill.cli import common
from pagefill.errors import PagefillError, refusal
from pagefill.spec.cache import dtype_name

_SIZES = {
    "q_heads": "default: 32",
    "kv_heads": "default: 8",
    "head_size": "default: 128",
    "value_size": "default: the head size",
    "page_size": "default: 16",
    "window": "the keys that a query sees, its own included",
}
_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, FP8)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a shape of your own", "It is the workload `custom`.").add_argument
    add("--requests", nargs="+", type=_requests, metavar="[Nx]NEW:TOTAL", help="such as 512:8192 63x1:4096")
    for name, meaning in _SIZES.items():
        add(flag(name), type=common.positive, metavar="N", help=meaning)
    add("--dtype", choices=_DTYPES, help="default: bfloat16")
    add("--kv-dtype", choices=_DTYPES, help="default: that of q")
    add("--table", choices=["block_table", "page_list"], help="default: block_table")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _requests(text: str) -> list[tuple[int, int]]:
    if match := re.fullmatch(r"(?:([0-9]{1,6})x)?([0-9]{1,9})(?::([0-9]{1,9}))?", text):
        count, new, total = int(match[1] or 1), int(match[2]), int(match[3] or match[2])
        if count and 0 < new <= total:
            return [(new, total)] * count
    raise argparse.ArgumentTypeError(f"{text!r} is not [Nx]NEW[:TOTAL], with N > 0 and 0 < NEW <= TOTAL")


def workloads_of(arguments: argparse.Namespace) -> list[Workload]:
    """The one that the flags describe, or none."""
    given = {
        name: value for name in (*_SIZES, "dtype", "kv_dtype", "table") if (value := vars(arguments)[name])
    }
    if not arguments.requests:
        if given:
            raise PagefillError(f"{flag(next(iter(given)))} needs --requests, whose shape it describes")
        return []
    q_dtype = _DTYPES[given.pop("dtype", "bfloat16")]
    given |= {"q_dtype": q_dtype, "kv_dtype": _DTYPES.get(arguments.kv_dtype, q_dtype)}
    given.setdefault("value_size", given.get("head_size", Setup.head_size))
    setup = Setup(tuple(request for requests in arguments.requests for request in requests), **given)
    if setup.q_heads % setup.kv_heads:
        raise refusal("--q-heads", setup.q_heads, f"a multiple of --kv-heads, {setup.kv_heads}")
    if setup.kv_dtype not in (q_dtype, FP8):
        raise refusal("--kv-dtype", arguments.kv_dtype, f"that of q, or {dtype_name(FP8)}")
    return [Workload("custom", "custom", {PAGEFILL: setup}, memory=True)]
