"""Launches the stages. Grids and working space depend on shapes alone, so a graph can replay them."""

from typing import TYPE_CHECKING, NamedTuple, get_args

import torch

from pagefill.jit.triton_language import column
from pagefill.jit.triton_launcher import Launcher
from pagefill.planner.plan_format import RECORD_WORDS
from pagefill.planner.stages.bits import pack_bits
from pagefill.planner.stages.entries import check_entries
from pagefill.planner.stages.queue import write_queue
from pagefill.planner.stages.requests import describe_requests
from pagefill.planner.stages.row_masks import describe_row_masks
from pagefill.planner.stages.tiles import draft_tiles
from pagefill.planner.stages.words import Extent, Request
from pagefill.spec.masking import FAR
from pagefill.spec.problem import Packing
from pagefill.spec.table import Form, Rule, Table

if TYPE_CHECKING:
    from pagefill.planner.scheduler import Layout, Scheduler

_FORMS, _RULES = get_args(Form), get_args(Rule)

# What one program takes at a time.
_REQUESTS = 1024
_TOKENS = 32
_WORDS = 64
_CELLS = 1024
_TILES = 128
_RECORDS = 128

_describe_requests = Launcher(describe_requests, num_warps=8)
_describe_row_masks = Launcher(describe_row_masks)
_pack_bits = Launcher(pack_bits)
_check_entries = Launcher(check_entries)
_draft_tiles = Launcher(draft_tiles)
_write_queue = Launcher(write_queue, num_warps=8)


class _Rows(NamedTuple):
    """Every form as rows of keys. A request owns one row, or a span of them."""

    height: int
    stride: int
    keys: int


def _rows(scheduler: "Scheduler", table: Table) -> _Rows:
    entries = table.entries
    if entries is None:
        return _Rows(scheduler.pages * scheduler.page_size, 1, 1)
    width = 1 if table.form == "page_list" else entries.shape[1]
    return _Rows(entries.shape[0], entries.stride(0), width * _entry_keys(scheduler, table))


def _entry_keys(scheduler: "Scheduler", table: Table) -> int:
    return 1 if table.form == "token_table" else scheduler.page_size


def _blocks(count: int, block: int, most: int = 2**31) -> int:
    return max(1, min(-(-count // block), most))


def make_plan(
    scheduler: "Scheduler", layout: "Layout", table: Table, tokens: int, packing: Packing | None
) -> torch.Tensor:
    heads, group, tile_rows, tile_keys, workers, pages, page_size, masking, _, has_decode_queue = scheduler
    count, data = table.requests, table.rule_data
    ruled = data is not None
    rule = _RULES.index(table.rule)
    window = masking.left, masking.right, masking.sink_tokens
    # A rule's window lies about positions that only `row_masks` knows.
    implied = (0, FAR, FAR, 0) if ruled else (int(masking.causal), *window)

    plan = torch.zeros(layout.size, dtype=torch.int32, device=table.cu_seqlens_q.device)
    requests = plan.new_empty((count + 1) * len(Request), dtype=torch.int64)
    drafts = plan.new_empty(layout.tiles * RECORD_WORDS)
    steps = plan.new_empty(layout.tiles)
    extents = plan.new_empty((tokens + 1) * len(Extent)) if ruled else plan
    shared = plan, requests, extents

    rows = _rows(scheduler, table)
    entry_keys = _entry_keys(scheduler, table)
    cell_keys = 1 if ruled else entry_keys
    run = min(table.run, 2**48)  # all runs longer than the pool promise the same
    lanes = 1 if run < 8 else 16 if run < 256 else 256
    chunk_keys = min(_CELLS // lanes * run * cell_keys, FAR)
    by_last_page = table.last_page_lens is not None
    _describe_requests(
        1,
        *(requests, count, tokens, _FORMS.index(table.form), rule),
        *column(table.cu_seqlens_q),
        *column(table.starts),
        *(*column(table.last_page_lens if by_last_page else table.kv_lens), int(by_last_page)),
        *((0, 0, 0) if packing is None else (*column(packing.starts), packing.capacity)),
        *rows,
        0 if data is None else data.shape[0],
        *(group, tile_rows, chunk_keys, *implied, _REQUESTS),
    )

    if data is not None:
        _describe_row_masks(
            _blocks(tokens, _TOKENS),
            *(*shared, count, tokens, layout.row_masks_at),
            *(rule, *column(data), data.stride(0), *window, _TOKENS),
        )
        if table.rule != "key_ranges" and tokens:
            sharers = _blocks(data.shape[0], tokens * _WORDS * 32, 32 * workers // tokens)
            _pack_bits(
                tokens,
                *(*shared, layout.row_masks_at, layout.bits_at, rule, *column(data), *window, _WORDS),
                depth=sharers,
            )

    if table.entries is not None:
        max_keys = rows.keys * (rows.height if table.form == "page_list" else count)
        _check_entries(
            _blocks(max_keys + count * chunk_keys, chunk_keys, 8 * workers),
            *(*shared, count, layout.row_masks_at, layout.bits_at),
            *(*column(table.entries), pages * page_size // entry_keys, run),
            *(cell_keys, entry_keys // cell_keys, chunk_keys, *implied),
            *(ruled, _CELLS // lanes, lanes),
        )

    _draft_tiles(
        _blocks(layout.tiles, _TILES),
        *(*shared, drafts, steps, count, layout.tiles, layout.row_masks_at),
        *(int(has_decode_queue), heads, workers, group, tile_rows, tile_keys, *implied, ruled, _TILES),
    )
    _write_queue(
        _blocks(layout.tiles, _RECORDS, workers),
        *(plan, drafts, *torch.sort(steps, stable=True, descending=True)),
        *(layout.tiles, layout.parts, layout.merges_at, layout.row_masks_at, layout.bits_at),
        *(heads, group, tile_rows, workers, max(16, 1 << (workers - 1).bit_length()), _RECORDS),
    )
    return plan
