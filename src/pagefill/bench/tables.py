"""Gives a setup's requests their pages, shared and their own, and writes those down as tables."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pagefill.bench.setups import Setup


def tables(setup: Setup, pages: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The tables of `Inputs`, from each request's pages."""
    new, totals = zip(*setup.requests, strict=True)
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=pages[0].device)
    return {
        "cu_seqlens_q": integers([0, *itertools.accumulate(new)]),
        "kv_lens": integers(totals),
        "block_table": torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True),
        "kv_indptr": integers([0, *itertools.accumulate(setup.page_counts)]),
        "page_indices": torch.cat(list(pages)),
        "last_page_lens": integers([(total - 1) % setup.page_size + 1 for total in totals]),
    }


def rows_of(setup: Setup, pages: torch.Tensor, runs: list[tuple[list[int], int]]) -> list[torch.Tensor]:
    """Each request's pages, where each of `runs` takes the next few of `pages`."""
    rows: list[list[torch.Tensor]] = [[] for _ in setup.requests]
    for (members, _), run in zip(runs, pages.split([count for _, count in runs]), strict=True):
        for request in members:
            rows[request].append(run)
    return [torch.cat(row) for row in rows]


def page_runs(setup: Setup) -> list[tuple[list[int], int]]:
    """For each prefix, and then each request's own keys: who reads them, and how many pages they are."""
    size = setup.page_size
    runs = [(group, level.keys // size) for level in setup.prefixes for group in setup.members(level)]
    shared = sum(level.keys // size for level in setup.prefixes)
    return runs + [([request], count - shared) for request, count in enumerate(setup.page_counts)]
