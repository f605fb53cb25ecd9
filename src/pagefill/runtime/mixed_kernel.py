"""`mixed_precision` as one kernel with one plan, each of which is two underneath.

A layer quantises its queries and distant keys, and attends to those in 8 bits. It then attends to the other
keys in the cache, and adds that to the first result, which it finds in `out` and lse.
"""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pagefill.backends.hopper.launch import HopperKernel
from pagefill.planner.layout import Distant, PlanNotes
from pagefill.planner.scheduler import Scheduler
from pagefill.runtime.gather_path import gathered_problem
from pagefill.runtime.gather_room import divided
from pagefill.spec import mixed_precision
from pagefill.spec.batch_state import Stream
from pagefill.spec.cache import VECTOR_BYTES
from pagefill.spec.mixed_precision import BLOCK_KEYS, FIRST_KEYS, MAX_COPY_BYTES, max_distant_keys
from pagefill.spec.options import Features, score_factor
from pagefill.spec.problem import Operands, Packing, Problem
from pagefill.spec.table import Table


class _Notes(NamedTuple):
    division: Distant
    near: PlanNotes
    distant: PlanNotes


class MixedPlanner(NamedTuple):
    """Its plan is the near keys' and then the distant keys'."""

    near: Scheduler
    distant: Scheduler
    problem: Problem

    def size(self, table: Table, tokens: int) -> int:
        return self.near.size(table, tokens) + self.distant.size(table, tokens)

    def prepare(self, table: Table, tokens: int) -> Callable[[Table, Packing | None], torch.Tensor]:
        near, distant, _ = self
        keys, rows = math.lcm(near.tile_keys, BLOCK_KEYS), math.lcm(near.tile_rows, distant.tile_rows)
        first_key = -(-FIRST_KEYS // near.tile_keys) * near.tile_keys
        capacity = max(max_distant_keys(self.problem, table, tokens) // keys, 1) * keys
        division = Distant(False, first_key, keys, rows, capacity, *mixed_precision.COSTS)
        planners = near._replace(distant=division), distant._replace(distant=division._replace(takes=True))
        makers = [planner.prepare(table, tokens) for planner in planners]
        sizes = [planner.size(table, tokens) for planner in planners]

        def make(table: Table, packing: Packing | None) -> torch.Tensor:
            plan = table.cu_seqlens_q.new_empty(sum(sizes), dtype=torch.int32)
            parts = (make(table, None, part) for make, part in zip(makers, plan.split(sizes), strict=True))
            vars(plan)["_pagefill"] = _Notes(division, *(vars(part)["_pagefill"] for part in parts))
            return plan

        return make


class MixedKernel:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._near = HopperKernel(problem, problem)
        self._distant = HopperKernel(quantised_problem(problem), problem)
        self.planner = MixedPlanner(self._near.planner, self._distant.planner, problem)

    @property
    def build(self) -> str:
        return f"{self._near.build} + {self._distant.build}"

    def bind(self, table: Table, plan: torch.Tensor, stream: Stream) -> Callable[[Operands], None]:
        problem, quantiser = self._problem, importlib.import_module("pagefill.kv.quantise")
        division, near_notes, distant_notes = vars(plan)["_pagefill"]
        near_plan, distant_plan = plan.split([near_notes.layout.size, distant_notes.layout.size])
        vars(near_plan)["_pagefill"], vars(distant_plan)["_pagefill"] = near_notes, distant_notes
        attend_near = self._near.bind(table, near_plan, stream)
        attend_distant = self._distant.bind(Table("varlen", table.cu_seqlens_q), distant_plan, stream)
        workers = self._near.planner.workers

        def run(operands: Operands) -> None:
            q, options, tokens = operands.q, operands.options, len(operands.q)
            shapes = quantiser.shapes(problem, table.requests, tokens, division.capacity)
            with divided(q.device, [*shapes, (torch.float32, (tokens, problem.q_heads))]) as (*parts, lse):
                copy, factor = quantiser.Quantised(*parts), score_factor(options)
                requests = plan.data_ptr() + 4 * near_notes.layout.requests_at
                sign = math.copysign(1, factor)
                quantiser.quantise(
                    problem, table, requests, division.first_key, operands, sign, copy, workers
                )
                if operands.lse is None:
                    operands = operands._replace(lse=lse)
                scales = {
                    "q_scale": copy.q_scales[..., 0],
                    "k_scale": copy.kv_scales[:, None, :, 0, 0],
                    "v_scale": copy.kv_scales[:, None, :, 1, 0],
                }
                options = options._replace(scale=abs(factor), q_scale=None, k_scale=None, v_scale=None)
                like = operands.like, tokens > 1  # the stride of one token's scales is not kept
                attend_distant(
                    Operands(copy.q, copy.k, copy.v, operands.out, operands.lse, options, scales, like)
                )
                attend_near(operands)

        return run


def quantised_problem(problem: Problem) -> Problem:
    """The distant keys' launch. Its pool is as large as any copy, of which it reads only what is planned."""
    cache = problem.cache
    features: Any = Features(not_causal=True, softcap=problem.features.softcap)
    problem = problem._replace(
        q_dtype=torch.int8, cache=cache._replace(dtype=torch.int8), features=features, latent=False
    )
    rows = MAX_COPY_BYTES // (2 * cache.heads * cache.head_size)
    return gathered_problem(problem, VECTOR_BYTES, rows, v_transposed=True)
