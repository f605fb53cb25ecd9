"""Decodes a table's bounds on the host: where each request's keys lie. kv/spans.py is the device's."""

from typing import NamedTuple

import torch

from pagefill.spec.masking import FAR
from pagefill.spec.table import Table


class Spans(NamedTuple):
    """int64 or bool, `[B]`."""

    first: torch.Tensor
    """Its row of a block or token table, its first entry of a page list, or its first slot (varlen)."""
    room: torch.Tensor
    """The keys that its row or span can hold."""
    length: torch.Tensor
    placed: torch.Tensor
    """Whether its row or span is in range."""
    measured: torch.Tensor
    """Whether its length is."""

    def sound_lengths(self) -> torch.Tensor:
        return self.length.where(self.placed & self.measured, 0)


def table_height(table: Table, slots: int) -> int:
    """What `first` counts."""
    return slots if table.entries is None else table.entries.shape[0]


def key_spans(table: Table, pages: int, page_size: int) -> Spans:
    """A table on a GPU is copied, which waits for the device."""
    keys_per_entry, height = table.keys_per_entry(page_size), table_height(table, pages * page_size)
    starts = torch.arange(height, device="cpu") if table.starts is None else table.starts.cpu().long()
    if table.entries is None or table.form == "page_list":
        first, stop = starts[:-1], starts[1:]
        placed, room = (first >= 0) & (first <= stop) & (stop <= height), (stop - first) * keys_per_entry
    else:
        first, room = starts, torch.full_like(starts, table.entries.shape[1] * keys_per_entry)
        placed = (first >= 0) & (first < height)

    length = room if table.kv_lens is None else table.kv_lens.cpu().long()
    measured = torch.ones_like(placed)
    if table.last_page_lens is not None:
        last = table.last_page_lens.cpu().long()
        measured = (room == 0) | ((last >= 1) & (last <= keys_per_entry))
        length = (room - keys_per_entry + last).where(room != 0, 0)
    return Spans(first, room, length, placed, measured & (length >= 0) & (length <= room) & (length < FAR))
