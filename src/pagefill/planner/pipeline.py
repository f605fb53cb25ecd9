"""Launches the planner. Grids and working space depend on shapes alone, so a graph can replay them."""

import ctypes
from typing import Any, cast, get_args

import torch
import triton.language as tl

from pagefill.jit.structs import setter
from pagefill.jit.tensors import Column, column
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import constants, jit, overlap
from pagefill.kv.addressing import power_of_two
from pagefill.kv.spans import COLUMNS, table_args
from pagefill.planner.layout import Geometry, Layout, PlanNotes
from pagefill.planner.plan_format import MAX_CHECKERS, MAX_SHARES, row_merge_rows
from pagefill.planner.stages.args import Args, Build, Checks, RuleArgs
from pagefill.planner.stages.bits import pack_bits
from pagefill.planner.stages.entries import check_entries
from pagefill.planner.stages.groups import Groups, find_groups
from pagefill.planner.stages.queue import write_queue
from pagefill.planner.stages.requests import describe_indexed_tokens, describe_requests
from pagefill.planner.stages.row_masks import describe_row_masks
from pagefill.planner.stages.row_merges import place_members
from pagefill.planner.stages.tiles import draft_tiles, sort_tiles
from pagefill.spec.masking import FAR
from pagefill.spec.problem import Packing
from pagefill.spec.table import Rule, Table

STAGE = constants(REQUESTS=1, GROUPS=2, TILES=4, SORT=8, QUEUE=16)
MAX_SORTED = 2048
"""Row tiles that the kernel sorts by itself, in quadratic time. More go to `torch.sort`, unshared."""

_RULES = get_args(Rule)
_set_address = setter(Column, "data", "data")
_REQUESTS, _GROUPS, _TILES, _SORT, _QUEUE = STAGE.REQUESTS, STAGE.GROUPS, STAGE.TILES, STAGE.SORT, STAGE.QUEUE


@jit
def plan_batch(a: Args, B: tl.constexpr, PDL: tl.constexpr) -> None:
    """The first program runs `a.stages`, each of which reads what the one before wrote. The others check."""
    overlap(PDL)
    if tl.program_id(0) > 0:
        check_entries(a, tl.program_id(0) - 1, B)
        return
    if a.stages & STAGE.REQUESTS:
        if a.key_indices < 0:
            describe_requests(a, B)
        else:
            describe_indexed_tokens(a, B)
        tl.debug_barrier()
    groups = Groups(a.tokens * 0, a.tokens * 0, a.tokens * 0, a.tokens * 0)
    if a.stages & STAGE.GROUPS:
        groups = find_groups(a, B)
        if groups.count > 0:
            place_members(a, groups, B)
            tl.debug_barrier()
    if a.stages & STAGE.TILES:
        draft_tiles(a, groups, B)
        tl.debug_barrier()
    if a.stages & STAGE.SORT:
        sort_tiles(a, a.layout.tiles + groups.tiles, B)
        tl.debug_barrier()
    if a.stages & STAGE.QUEUE:
        write_queue(a, groups, B)


class Pipeline:
    """The launches for tables of one signature. Each batch adds only its addresses."""

    def __init__(self, geometry: Geometry, layout: Layout, table: Table, tokens: int) -> None:
        heads, group, tile_rows, tile_keys, workers, pages, page_size, masking, *_ = geometry
        key_indices, distant = geometry.key_indices, geometry.distant
        if key_indices is not None:
            table = Table("varlen", table.cu_seqlens_q)
        data, requests, run = table.rule_data, layout.requests, table.run
        lanes = 1 if run == 1 else 16 if run < 256 else 256
        build = Build(data is not None, lanes, max(power_of_two(workers), 256), distant is not None)
        self._kernel, self._layout, self._rule = (
            variant(plan_batch, build, num_warps=build.block // 32),
            layout,
            table.rule,
        )
        self._a = a = Args(
            table_args(table, pages, page_size), layout[:-1], 0, 0, 0, tokens,
            heads, group, tile_rows, tile_keys, row_merge_rows(group, tile_rows), workers,
            geometry.has_decode_queue and requests > 1 and layout.tiles * heads > workers and data is None,
            table.keys_per_entry(page_size), -1 if key_indices is None else key_indices,
            masking if data is None else (False, FAR, FAR, 0),
        )  # fmt: skip
        if data is not None:
            a.rule = RuleArgs(_RULES.index(table.rule), (), data.shape[0], data.stride(0), masking)
        if distant is not None:
            a.distant = distant
        if table.entries is not None and requests and not a.distant.takes:
            a.checks = _checks(build, table, a.keys_per_entry, pages * page_size)
        present = {field: name for field, name in COLUMNS.items() if getattr(table, field) is not None}
        self._columns = [
            (
                Table._fields.index(field),
                ctypes.addressof(getattr(a.table, name)) - ctypes.addressof(a),
                getattr(table, field).dtype is torch.int64,
            )
            for field, name in present.items()
        ]
        self._programs = 1 + a.checks.checkers

    def __call__(
        self, table: Table, packing: Packing | None, plan: torch.Tensor | None = None
    ) -> torch.Tensor:
        layout, tensors = self._layout, cast(Any, table)
        if plan is None:
            plan = table.cu_seqlens_q.new_empty(layout.size, dtype=torch.int32)
        plan.__dict__["_pagefill"] = PlanNotes(layout)
        a = Args.from_buffer_copy(self._a)
        for field, offset, is_wide in self._columns:
            _set_address(a, offset, tensors[field].data_ptr() + is_wide)
        device, at = plan.get_device(), plan.data_ptr()
        a.plan, a.sorted, a.order = at, at + 4 * layout.sorted_at, at + 4 * layout.order_at
        if packing is not None:
            a.packed, a.capacity = column(packing.starts), packing.capacity

        stages, programs = _REQUESTS | _TILES, self._programs
        if self._rule != "none":  # what is seen, and so what is checked, depends on the row masks
            a.rule.data = column(table.rule_data)
            self._run(device, 1, a, _REQUESTS)
            _write_row_masks(device, a, self._rule != "key_ranges")
            self._run(device, programs, a, 0)
            stages, programs = _TILES, 1
        if layout.tiles <= MAX_SORTED:
            a.stages = stages | _GROUPS | _SORT | _QUEUE
            self._kernel(device, programs, a)
        else:
            self._run(device, programs, a, stages)
            ranking, order = plan[layout.ranking_at :][: layout.tiles].sort(stable=True, descending=True)
            a.sorted, a.order = ranking.data_ptr(), order.data_ptr()
            self._run(device, 1, a, _QUEUE)
        return plan

    def _run(self, device: int, programs: int, a: Args, stages: int) -> None:
        a.stages = stages
        self._kernel(device, programs, a)


def _checks(build: Build, table: Table, entry_keys: int, slots: int) -> Checks:
    assert table.entries is not None
    cell_keys = 1 if build.ruled else entry_keys
    chunk_keys = min(build.cells // build.lanes * table.run * cell_keys, FAR)
    chunks = -(-table.entries.shape[-1] * entry_keys // chunk_keys)
    shares = max(min(MAX_CHECKERS // table.requests, MAX_SHARES, chunks), 1)
    checkers = min(table.requests * shares, MAX_CHECKERS)
    return Checks(
        slots // entry_keys, table.run, cell_keys, entry_keys // cell_keys, chunk_keys, shares, checkers
    )


def _write_row_masks(device: int, a: Args, has_bits: bool) -> None:
    build = Build()
    variant(describe_row_masks, build)(device, max(-(-a.tokens // build.tokens), 1), a)
    if has_bits and a.tokens:
        sharers = min(-(-a.rule.length // (a.tokens * build.words * 32)), 32 * a.workers // a.tokens)
        variant(pack_bits, build)(device, a.tokens * max(sharers, 1), a)
