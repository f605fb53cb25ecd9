"""A planner's parameters, and where the parts of its plans lie. This needs shapes alone, and no Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pagefill.planner import plan_format
from pagefill.planner.plan_format import MAX_CHECKERS, MAX_DEPTH, partial_slots, row_merge_rows, words
from pagefill.spec.masking import Masking
from pagefill.spec.table import Table

_HEADER, _RECORD, _MERGE, _ROW_MASK, _LISTED, _REQUEST, _MEMBER, _EXTENT = (
    words(getattr(plan_format, name))
    for name in ("Header", "Record", "Merge", "RowMask", "Listed", "Request", "Member", "Extent")
)


class Distant(NamedTuple):
    """How the two plans of `mixed_precision` divide the keys; see stages/distant.py."""

    takes: bool
    """Whether this plan takes the distant keys, or all the others."""
    first_key: int
    keys: int
    """Their count is a multiple of this, so that it is whole tiles in both plans."""
    rows: int
    """So many packed rows have the same distant keys, which is whole row tiles in both."""
    capacity: int
    """Of the quantised copy."""
    key_cost: int
    row_cost: int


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
    """Whether a row tile's keys may be divided among workers."""
    has_decode_queue: bool = False
    """Whether the kernel can work on a decode queue."""
    max_shared_tokens: int = 0
    """The tokens' worth of partial results that sharing prefixes may take."""
    key_indices: int | None = None
    """If each token brings a list of its keys: how many."""
    distant: Distant | None = None


class Layout(NamedTuple):
    requests: int
    """With `key_indices`, each token is one."""
    tiles: int
    """Their row tiles are numbered below this. Some numbers go unused."""
    parts: int
    """The most parts that the split row tiles may have in all."""
    shared_tiles: int
    """The most row tiles that the groups which share a prefix may have, and so the most groups."""
    shared_tokens: int
    """The most tokens that they and their members may keep partial results for."""
    records: int
    partial_rows: int

    merges_at: int
    faults_at: int
    listed_at: int
    sources_at: int
    row_masks_at: int
    bits_at: int
    requests_at: int
    members_at: int
    extents_at: int
    drafts_at: int
    """A whole record for each row tile."""
    order_at: int
    """int64: the tiles, longest first."""
    ranking_at: int
    """What they are sorted by: see stages/tiles.py."""
    sorted_at: int
    size: int


@dataclass(slots=True)
class PlanNotes:
    """What the host knows of a plan. They hang on its tensor, which is all that passes between operators."""

    layout: Layout
    is_ready: bool = False
    """Whether a kernel that was launched earlier has already waited for the planner."""


def most_partial_rows(geometry: Geometry) -> int:
    """A bound on any batch's `Layout.partial_rows`, over all its KV heads."""
    split_rows = geometry.split * partial_slots(geometry.workers) * geometry.tile_rows
    return split_rows + geometry.max_shared_tokens * geometry.group * geometry.heads


def lay_out(geometry: Geometry, table: Table, tokens: int, least: Callable[[int, int], int] = min) -> Layout:
    """It never branches on sizes, so with `torch.sym_min` for `least` they may be symbolic."""
    heads, group, tile_rows, _, workers, _, _, _, split, _, max_shared_tokens, key_indices, _ = geometry
    requests = table.requests if key_indices is None else tokens
    tiles = tokens * group // tile_rows + requests + 1
    parts = partial_slots(workers) // heads if split else 0
    members = shared_tokens = ruled_tokens = bits = 0
    if max_shared_tokens and table.share_prefixes:
        members = requests * least(requests // 2, 1)
        shared_tokens = least(
            least(tokens, members * tile_rows // group) * (MAX_DEPTH + 1), max_shared_tokens
        )
    if table.rule_data is not None and key_indices is None:
        ruled_tokens = tokens
        if table.rule != "key_ranges":
            bits = table.rule_data.shape[0] // 32 + 2 * tokens  # a row's ends may each add a word
    drafts, shared_rows = tiles + members, shared_tokens * group
    partial_rows, together = parts * tile_rows + shared_rows, row_merge_rows(group, tile_rows)

    merges_at = _HEADER + (drafts + parts) * _RECORD
    faults_at = merges_at + (parts + shared_rows // together) // 2 * _MERGE
    listed_at = faults_at + (requests // 4 + 1) * 4 + MAX_CHECKERS
    sources_at = listed_at + shared_tokens * _LISTED
    row_masks_at = sources_at + (least(members, 1) * (partial_rows // together) + 3) // 4 * 4
    bits_at = row_masks_at + ruled_tokens * _ROW_MASK
    requests_at = bits_at + (bits + 3) // 4 * 4
    members_at = requests_at + (requests + 1 + members) * _REQUEST
    extents_at = members_at + members * _MEMBER
    drafts_at = extents_at + (ruled_tokens + 1) // 2 * 2 * _EXTENT
    order_at = drafts_at + drafts * _RECORD
    return Layout(
        requests, tiles, parts, members, shared_tokens, drafts + parts, partial_rows,
        merges_at, faults_at, listed_at, sources_at, row_masks_at, bits_at, requests_at, members_at,
        extents_at, drafts_at, order_at, order_at + 2 * drafts, order_at + 3 * drafts, order_at + 4 * drafts,
    )  # fmt: skip
