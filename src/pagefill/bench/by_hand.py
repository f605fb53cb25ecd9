"""Shared prefixes for a caller who knows the tree: a call for each level, one for own keys, and a merge.

Describing the levels is not timed. Gathering the queries, each call's planning, and the merge are.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import pagefill
from pagefill.bench.contender import MODELS_OPTIONS, Planned, decline
from pagefill.bench.inputs import Inputs
from pagefill.bench.tables import tables


class Levels:
    """The calls over `inputs`. Queries are put in the tree's order, where a prefix's members are adjacent."""

    def __init__(self, inputs: Inputs) -> None:
        decline(inputs, *MODELS_OPTIONS, "a window")
        setup, device = inputs.setup, inputs.q.device
        self._inputs, self._gathers = inputs, setup.prefixes[-1].number > 1
        self.order = setup.tree_order if self._gathers else list(range(len(setup.requests)))
        rows = torch.arange(setup.new_tokens, device=device).split([new for new, _ in setup.requests])
        self._rows = torch.cat([rows[request] for request in self.order])
        self.places = self._rows.argsort()
        """Where each row of q is in the tree's order."""
        self.q = torch.empty_like(inputs.q) if self._gathers else inputs.q
        self.shared: list[Inputs] = []
        start = 0
        for prefix in setup.prefixes:
            keys = setup.whole_pages(prefix.keys)
            groups = setup.members(prefix)
            requests = [(sum(setup.requests[request][0] for request in group), keys) for group in groups]
            if keys:
                self.shared.append(self._call(self.q, requests, [group[0] for group in groups], start, False))
            start += keys
        self._own_start = start

    def own(self, in_tree_order: bool) -> Inputs:
        """The call over the keys that no one shares."""
        setup, start = self._inputs.setup, self._own_start
        order = self.order if in_tree_order else list(range(len(setup.requests)))
        requests = [(setup.requests[request][0], setup.requests[request][1] - start) for request in order]
        return self._call(self.q if in_tree_order else self._inputs.q, requests, order, start, True)

    def gather(self) -> None:
        if self._gathers:
            torch.index_select(self._inputs.q, 0, self._rows, out=self.q)

    def restored(self, out: torch.Tensor) -> torch.Tensor:
        """From the tree's order to q's."""
        return out.index_select(0, self.places) if self._gathers else out

    def _call(
        self, q: torch.Tensor, requests: list[tuple[int, int]], rows: list[int], start: int, causal: bool
    ) -> Inputs:
        """`requests` over the table's `rows`, from the key `start` on."""
        setup = replace(self._inputs.setup, requests=tuple(requests), prefixes=(), causal=causal)
        table = self._inputs.block_table[rows, start // setup.page_size :]
        pages = [row[:count] for row, count in zip(table, setup.page_counts, strict=True)]
        return replace(self._inputs, setup=setup, q=q, **tables(setup, pages))


def ours(inputs: Inputs, **choices: Any) -> Planned:
    """`attention` for each call, and `merge`."""
    levels = Levels(inputs)
    calls = [*levels.shared, levels.own(in_tree_order=True)]
    outs = torch.stack([inputs.blank_output() for _ in calls])
    attends = [
        partial(pagefill.attention, call.q, *call.caches, out=out, return_lse=True, **call.options, **choices)
        for call, out in zip(calls, outs, strict=True)
    ]

    def run(batches: list[pagefill.Batch]) -> torch.Tensor:
        levels.gather()
        lses = [attend(batch)[1] for attend, batch in zip(attends, batches, strict=True)]
        return levels.restored(pagefill.merge(outs, lses)[0])

    return Planned(run, lambda: [call.batch(share_prefixes=False) for call in calls])


@dataclass(frozen=True)
class ByHand:
    """A peer given the prefixes. Each field prepares one call, which returns `(out, lse [Hq, T])`."""

    shared: Callable[[Inputs], Any]
    own: Callable[[Inputs], Any]

    def __call__(self, inputs: Inputs) -> Planned:
        from pagefill.bench.fused_merge import merge_in_order  # which needs Triton

        levels, out = Levels(inputs), inputs.blank_output()
        calls = [self.own(levels.own(in_tree_order=False)), *map(self.shared, levels.shared)]

        def run(plans: list[object]) -> torch.Tensor:
            levels.gather()
            own, *shared = (call.run(plan) for call, plan in zip(calls, plans, strict=True))
            merge_in_order(own, shared, levels.places, out)
            return out

        return Planned(run, lambda: [call.plan() for call in calls])
