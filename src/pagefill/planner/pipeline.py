"""Launches the planner. Grids and working space depend on shapes alone, so a graph can replay them."""

import functools
from typing import get_args

import torch
import triton.language as tl

from pagefill.jit.tensors import column
from pagefill.jit.triton_kernel import Variant, variant
from pagefill.jit.triton_language import constants, jit, overlap
from pagefill.kv.addressing import power_of_two
from pagefill.kv.spans import table_args
from pagefill.planner.layout import Geometry, Layout
from pagefill.planner.plan_format import MAX_CHECKERS, MAX_SHARES
from pagefill.planner.stages.args import Args, Build, Checks, RuleArgs
from pagefill.planner.stages.bits import pack_bits
from pagefill.planner.stages.entries import check_entries
from pagefill.planner.stages.queue import write_queue
from pagefill.planner.stages.requests import describe_requests
from pagefill.planner.stages.row_masks import describe_row_masks
from pagefill.planner.stages.tiles import draft_tiles, sort_tiles
from pagefill.spec.masking import FAR
from pagefill.spec.problem import Packing
from pagefill.spec.table import Rule, Table

STAGE = constants(REQUESTS=1, TILES=2, SORT=4, QUEUE=8)
MAX_SORTED = 2048
"""Row tiles that the kernel sorts by itself, in quadratic time. More go to `torch.sort`."""

_RULES = get_args(Rule)
_REQUESTS, _TILES, _SORT, _QUEUE = STAGE.REQUESTS, STAGE.TILES, STAGE.SORT, STAGE.QUEUE


@jit
def plan_batch(a: Args, B: tl.constexpr, PDL: tl.constexpr) -> None:
    """The first program runs `a.stages`, each of which reads what the one before wrote. The others check."""
    overlap(PDL)
    if tl.program_id(0) > 0:
        check_entries(a, tl.program_id(0) - 1, B)
        return
    if a.stages & STAGE.REQUESTS:
        describe_requests(a, B)
        tl.debug_barrier()
    if a.stages & STAGE.TILES:
        draft_tiles(a, B)
        tl.debug_barrier()
    if a.stages & STAGE.SORT:
        sort_tiles(a, B)
        tl.debug_barrier()
    if a.stages & STAGE.QUEUE:
        write_queue(a, B)


@functools.cache
def _planner(ruled: bool, run: int, workers: int) -> Variant:
    lanes = 1 if run == 1 else 16 if run < 256 else 256
    return variant(plan_batch, Build(ruled, lanes, max(power_of_two(workers), 256)), num_warps=16)


def fill_plan(
    plan: torch.Tensor, geometry: Geometry, layout: Layout, table: Table, tokens: int, packing: Packing | None
) -> None:
    heads, group, tile_rows, tile_keys, workers, pages, page_size, masking, _, has_decode_queue = geometry
    data, requests, device, at = table.rule_data, table.requests, plan.get_device(), plan.data_ptr()
    launch = _planner(data is not None, table.run, workers)
    a = Args(
        table_args(table, pages, page_size), layout[:-1],
        at, at + 4 * layout.sorted_at, at + 4 * layout.order_at,
        tokens, heads, group, tile_rows, tile_keys, workers,
        has_decode_queue and requests > 1 and layout.tiles * heads > workers and data is None,
        masking if data is None else (False, FAR, FAR, 0),
    )  # fmt: skip
    if packing is not None:
        a.packed, a.capacity = column(packing.starts), packing.capacity
    if table.entries is not None and requests:
        entry_keys = table.keys_per_entry(page_size)
        cell_keys = entry_keys if data is None else 1
        chunk_keys = min(launch.constants.cells // launch.constants.lanes * table.run * cell_keys, FAR)
        chunks = -(-table.entries.shape[-1] * entry_keys // chunk_keys)
        shares = max(min(MAX_CHECKERS // requests, MAX_SHARES, chunks), 1)
        checkers, limit = min(requests * shares, MAX_CHECKERS), pages * page_size // entry_keys
        a.checks = Checks(limit, table.run, cell_keys, entry_keys // cell_keys, chunk_keys, shares, checkers)

    stages, programs = _REQUESTS | _TILES, 1 + a.checks.checkers
    if data is not None:  # what is seen, and so what is checked, depends on the row masks
        a.rule = RuleArgs(_RULES.index(table.rule), column(data), data.shape[0], data.stride(0), masking)
        _run(launch, device, 1, a, _REQUESTS)
        _write_row_masks(device, a, table.rule != "key_ranges")
        _run(launch, device, programs, a, 0)
        stages, programs = _TILES, 1
    if layout.tiles <= MAX_SORTED:
        return _run(launch, device, programs, a, stages | _SORT | _QUEUE)
    _run(launch, device, programs, a, stages)
    ranking, order = plan[layout.ranking_at : layout.sorted_at].sort(stable=True, descending=True)
    a.sorted, a.order = ranking.data_ptr(), order.data_ptr()
    return _run(launch, device, 1, a, _QUEUE)


def _run(launch: Variant, device: int, programs: int, a: Args, stages: int) -> None:
    a.stages = stages
    launch(device, programs, a)


def _write_row_masks(device: int, a: Args, has_bits: bool) -> None:
    build = Build()
    variant(describe_row_masks, build)(device, max(-(-a.tokens // build.tokens), 1), a)
    if has_bits and a.tokens:
        sharers = min(-(-a.rule.length // (a.tokens * build.words * 32)), 32 * a.workers // a.tokens)
        variant(pack_bits, build)(device, a.tokens * max(sharers, 1), a)
