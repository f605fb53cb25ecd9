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


@functools.lru_cache(maxsize=1024)
def _planner(geometry: Geometry, ruled: bool, run: int, by_page: bool) -> tuple[Variant, Args]:
    """The kernel, and those of its arguments that no batch changes."""
    heads, group, tile_rows, tile_keys, workers, pages, page_size, masking, *_, key_indices = geometry
    build = Build(ruled, 1 if run == 1 else 16 if run < 256 else 256, max(power_of_two(workers), 256))
    a = Args(heads=heads, group=group, tile_rows=tile_rows, tile_keys=tile_keys, workers=workers)
    a.masking = (False, FAR, FAR, 0) if ruled else masking
    a.key_indices = -1 if key_indices is None else key_indices
    a.keys_per_entry = entry_keys = page_size if by_page else 1
    cell_keys = 1 if ruled else entry_keys
    chunk_keys = min(build.cells // build.lanes * run * cell_keys, FAR)
    a.checks = Checks(pages * page_size // entry_keys, run, cell_keys, entry_keys // cell_keys, chunk_keys)
    return variant(plan_batch, build, num_warps=16), a


def fill_plan(
    plan: torch.Tensor, geometry: Geometry, layout: Layout, table: Table, tokens: int, packing: Packing | None
) -> None:
    if geometry.key_indices is not None:
        table = Table("varlen", table.cu_seqlens_q)
    data, requests, device, at = table.rule_data, layout.requests, plan.get_device(), plan.data_ptr()
    launch, kept = _planner(geometry, data is not None, table.run, table.form in ("block_table", "page_list"))
    a = Args.from_buffer_copy(kept)
    a.table, a.layout, a.tokens = table_args(table, geometry.pages, geometry.page_size), layout[:-1], tokens
    a.plan, a.sorted, a.order = at, at + 4 * layout.sorted_at, at + 4 * layout.order_at
    if geometry.has_decode_queue and requests > 1 and data is None:
        a.has_decode_queue = layout.tiles * geometry.heads > geometry.workers
    if packing is not None:
        a.packed, a.capacity = column(packing.starts), packing.capacity
    stages, programs = _REQUESTS | _TILES, 1
    if table.entries is not None and requests:
        checks = a.checks
        chunks = -(-table.entries.shape[-1] * a.keys_per_entry // checks.chunk_keys)
        checks.shares = shares = max(min(MAX_CHECKERS // requests, MAX_SHARES, chunks), 1)
        checks.checkers = min(requests * shares, MAX_CHECKERS)
        programs += checks.checkers

    if data is not None:  # what is seen, and so what is checked, depends on the row masks
        a.rule = RuleArgs(
            _RULES.index(table.rule), column(data), data.shape[0], data.stride(0), geometry.masking
        )
        _run(launch, device, 1, a, _REQUESTS)
        _write_row_masks(device, a, table.rule != "key_ranges")
        _run(launch, device, programs, a, 0)
        stages, programs = _TILES, 1
    if layout.tiles <= MAX_SORTED:
        return _run(launch, device, programs, a, stages | _GROUPS | _SORT | _QUEUE)
    _run(launch, device, programs, a, stages)
    ranking, order = plan[layout.ranking_at : layout.ranking_at + layout.tiles].sort(
        stable=True, descending=True
    )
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
