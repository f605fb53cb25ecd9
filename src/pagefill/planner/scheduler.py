"""A planner's parameters, and the size of its plans. This module does not need Triton."""

from typing import NamedTuple

import torch

from pagefill.errors import refusal
from pagefill.planner.plan_format import (
    HEADER_WORDS,
    MERGE_WORDS,
    RECORD_WORDS,
    ROW_MASK_WORDS,
    partial_slots,
)
from pagefill.spec.masking import Masking
from pagefill.spec.problem import Packing
from pagefill.spec.table import Table


class Layout(NamedTuple):
    """The bounds of a plan, from shapes alone."""

    tiles: int
    """Row tiles are numbered below this. Some numbers go unused."""
    parts: int
    """The most parts that the split row tiles may have in all."""
    merges_at: int
    row_masks_at: int
    bits_at: int
    size: int


class Scheduler(NamedTuple):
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

    def layout(self, table: Table, tokens: int) -> Layout:
        tiles = tokens * self.group // self.tile_rows + table.requests + 1
        parts = partial_slots(self.workers) // self.heads if self.split else 0
        merges_at = HEADER_WORDS + (tiles + parts) * RECORD_WORDS
        row_masks_at = merges_at + parts // 2 * MERGE_WORDS
        bits_at = size = row_masks_at if table.rule == "none" else row_masks_at + tokens * ROW_MASK_WORDS
        if table.rule_data is not None and table.rule != "key_ranges":
            size = bits_at + table.rule_data.shape[0] // 32 + 2 * tokens  # a row's ends may each add a word
        return Layout(tiles, parts, merges_at, row_masks_at, bits_at, size)

    def size(self, table: Table, tokens: int) -> int:
        return self.layout(table, tokens).size

    def plan(self, table: Table, tokens: int, packing: Packing | None) -> torch.Tensor:
        from pagefill.planner.pipeline import make_plan

        layout = self.layout(table, tokens)
        if max(layout.size, (tokens + self.tile_rows) * self.group) >= 2**31:
            found = f"{tokens} tokens in groups of {self.group} heads, with a plan of {layout.size} words"
            raise refusal("batch", found, "fewer than 2^31 packed rows and plan words")
        return make_plan(self, layout, table, tokens, packing)
