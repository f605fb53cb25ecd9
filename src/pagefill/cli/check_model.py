"""Holds a model's own layers against float64, over the caches and steps that an engine would give them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

import pagefill
from pagefill.bench.inputs import make_inputs
from pagefill.bench.results import Check, noting
from pagefill.bench.setups import FP8, Setup
from pagefill.cli import common

PAGE_SIZES = (1, 16)
"""SGLang's and vLLM's."""

_PEAKED = 4  # the scores' standard deviation, at which a few keys carry a row and a softcap shows
_REACHES = 1024, 16384  # the least and the most that the long requests pass


def run_checks(
    layers: Mapping[str, Setup], page_sizes: Sequence[int], backend: str, device: torch.device
) -> list[Check]:
    """Whatever goes wrong is in the result, not raised."""
    fp8 = torch.float8_e4m3fnuz if (common.chip(device) or "").startswith("gfx94") else FP8
    cases = [(name, setup) for name, layer in layers.items() for setup in _setups(layer, page_sizes, fp8)]
    return list(common.run_all(lambda case: _check(*case, backend, device), cases, device).values())


def _setups(layer: Setup, page_sizes: Sequence[int], fp8: torch.dtype) -> Iterator[Setup]:
    reach = min(max(layer.window or layer.chunk or 0, _REACHES[0]), _REACHES[1])
    mixed = (301, 301), (203, reach + 100), (4, reach + 9), (1, 77)
    decodes = (1, reach + 333), (1, reach), (1, 40), (1, 1)
    for size, dtype, requests in itertools.product(page_sizes, (layer.q_dtype, fp8), (mixed, decodes)):
        paged = replace(layer, page_size=size, table="page_list" if size == 1 else "block_table")
        yield replace(paged, requests=requests, kv_dtype=dtype)


def _check(layer: str, setup: Setup, backend: str, device: torch.device) -> Check:
    check, problems = Check(layer, str(setup)), dict[str, str]()
    with noting(problems, layer):
        inputs = make_inputs(setup, device)
        inputs.q.mul_(_PEAKED)
        operands, keywords = (
            (inputs.q, *inputs.caches, inputs.batch()),
            {**inputs.options, "backend": backend},
        )
        explained = pagefill.explain(*operands, **keywords)
        check.path, check.build = explained.path, explained.build
        out = pagefill.attention(*operands, out=inputs.blank_output(), **keywords)
        error = inputs.error(out) if out.isfinite().all() else math.nan
        check.error = error if math.isfinite(error) else None
        if not error <= setup.wrong_above:
            check.failure = f"wrong result: its error is {error:.1e}"
    return replace(check, failure=problems.get(layer, check.failure))
