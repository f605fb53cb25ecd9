"""Attend over a long cached prefix that lies in shuffled pages; show what ran, the error and the time."""

import argparse
import time
from dataclasses import replace

import torch

import pagefill
from pagefill.bench.inputs import make_inputs
from pagefill.bench.timing import elapsed_ms, synchronize
from pagefill.bench.workloads import LONG
from pagefill.cli import common

_ON_CPU = replace(LONG, requests=((1024, 32768),), q_dtype=torch.float32, kv_dtype=torch.float32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_backend(parser)


def run(arguments: argparse.Namespace) -> int:
    backend, device = common.resolve(arguments.backend)
    setup = LONG if device.type == "cuda" else _ON_CPU
    inputs = make_inputs(setup, device)
    batch = pagefill.Batch.from_block_table(inputs.cu_seqlens_q, inputs.block_table, inputs.kv_lens)
    operands = inputs.q, inputs.k, inputs.v, batch

    started = time.perf_counter()
    out = pagefill.attention(*operands, backend=backend)
    synchronize(device)
    first_call = time.perf_counter() - started
    ms = elapsed_ms(lambda: pagefill.attention(*operands, backend=backend), device, 20 if out.is_cuda else 2)
    error, explained = inputs.error(out), pagefill.explain(*operands, backend=backend)

    pages = inputs.block_table[0].tolist()
    facts = common.table("", "")
    facts.add_row("job", str(setup))
    facts.add_row("page table", f"{', '.join(map(str, pages[:8]))}, ... ({len(pages)} pages)")
    facts.add_row("device", common.device_name(device))
    facts.add_row("ran", f"the {explained.backend} backend, on the {explained.path} path")
    facts.add_row("build", explained.build)
    facts.add_row("error", f"{error:.1e} relative to float64, over sampled rows")
    facts.add_row("time", f"{common.digits(ms)} ms a call, {common.digits(setup.flops / ms / 1e9)} TFLOP/s")
    facts.add_row("first call", f"{first_call:.2f} s, with any building and planning")
    common.console().print(facts)
    return int(not error <= setup.wrong_above)
