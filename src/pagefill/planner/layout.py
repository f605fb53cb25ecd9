"""A planner's parameters, and where the parts of its plans lie. This needs shapes alone, and no Triton."""

from typing import NamedTuple

from pagefill.planner import plan_format
from pagefill.planner.plan_format import MAX_CHECKERS, partial_slots, words
from pagefill.spec.masking import Masking
from pagefill.spec.table import Table

_HEADER, _RECORD, _MERGE, _ROW_MASK, _REQUEST, _EXTENT = (
    words(getattr(plan_format, name))
    for name in ("Header", "Record", "Merge", "RowMask", "Request", "Extent")
)


class Geometry(NamedTuple):
    heads: int
    group: int
    tile_rows: int
    tile_keys: int
    workers: int
    """The persistent blocks that take items from the queue."""
    pages: int
    page_size: int
    masking: Masking
    split: bool
    """Whether a row tile's keys may be shared among workers."""
    has_decode_queue: bool = False
    """Whether the kernel can work on a decode queue."""


class Layout(NamedTuple):
    tiles: int
    """Row tiles are numbered below this. Some numbers go unused."""
    parts: int
    """The most parts that the split row tiles may have in all."""
    merges_at: int
    faults_at: int
    row_masks_at: int
    bits_at: int
    requests_at: int
    extents_at: int
    drafts_at: int
    """A whole record for each row tile."""
    order_at: int
    """int64: the tiles, longest first."""
    ranking_at: int
    """What they are sorted by: see stages/tiles.py."""
    sorted_at: int
    size: int


def lay_out(geometry: Geometry, table: Table, tokens: int) -> Layout:
    """Sizes may be symbolic, so it never branches on them."""
    requests, ruled = table.requests, table.rule != "none"
    tiles = tokens * geometry.group // geometry.tile_rows + requests + 1
    parts = partial_slots(geometry.workers) // geometry.heads if geometry.split else 0
    bits = 0
    if table.rule_data is not None and table.rule != "key_ranges":
        bits = table.rule_data.shape[0] // 32 + 2 * tokens  # a row's ends may each add a word
    merges_at = _HEADER + (tiles + parts) * _RECORD
    faults_at = merges_at + parts // 2 * _MERGE
    row_masks_at = faults_at + (requests // 4 + 1) * 4 + MAX_CHECKERS
    bits_at = row_masks_at + ruled * tokens * _ROW_MASK
    requests_at = bits_at + (bits + 3) // 4 * 4
    extents_at = requests_at + (requests // 2 + 1) * 2 * _REQUEST
    drafts_at = extents_at + ruled * (tokens // 2 + 1) * 2 * _EXTENT
    order_at = drafts_at + tiles * _RECORD
    return Layout(
        tiles, parts, merges_at, faults_at, row_masks_at, bits_at, requests_at, extents_at, drafts_at,
        order_at, order_at + 2 * tiles, order_at + 3 * tiles, order_at + 4 * tiles,
    )  # fmt: skip
