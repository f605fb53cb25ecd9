"""One forward pass of SGLang, as a `Batch` for each kind of layer, read straight from `req_to_token`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pagefill import Batch, env


class Kind(NamedTuple):
    """What decides a layer's batch."""

    window: int = -1
    """The keys that a query sees before its own, or -1 for all."""
    chunk: int = 0
    """If not 0, a query sees only its own chunk of this many tokens."""
    images: bool = False
    """Whether an image's tokens see the whole image."""
    window_pool: bool = False
    """Whether its cache is in the window layers' own pool, which has other slots."""


class Tables(NamedTuple):
    batch: Batch
    slots: torch.Tensor | None
    """Where the new tokens go, if not at SGLang's `out_cache_loc`."""
    branches: Batch | None
    """While a tree is drafted: each branch's own tokens. `batch` is then the prefix that they share."""


class Image(NamedTuple):
    row: int
    """Of its first new token, in `q`."""
    rows: int
    stop: int
    """The position after its last token."""


@dataclasses.dataclass(slots=True)
class Step:
    """All of this but `images` stays on the device, so a graph replays it for whatever its buffers hold."""

    table: torch.Tensor
    page_size: int
    rows: torch.Tensor
    lens: torch.Tensor
    new: torch.Tensor | int
    """Each request's new tokens."""
    slots: torch.Tensor | None
    """None for a draft that only reads its target's cache."""
    to_window_pool: torch.Tensor | None = None
    """That pool's slot for each of the main pool's."""
    host_lens: torch.Tensor | None = None
    trees: torch.Tensor | None = None
    images: Sequence[Image] = ()
    branch_slots: torch.Tensor | None = None
    """`[tokens, depth]`: the drafted tokens on the way to each new one, which `lens` then leaves out."""
    unpaged: dict[object, Batch] = dataclasses.field(default_factory=dict)
    """The batches that an MLA model's layers share for their projected keys."""
    _tables: dict[tuple[Kind, int], Tables] = dataclasses.field(default_factory=dict)

    def tables(self, kind: Kind, tokens: int) -> Tables:
        """`tokens` is the rows of `q`, which SGLang may pad or cut after the step is described."""
        found = self._tables.get((kind, tokens))
        if found is None:
            found = self._tables[kind, tokens] = self._make(kind, tokens)
        return found

    @property
    def tokens(self) -> int:
        return len(self.rows) if self.slots is None else len(self.slots)

    def cu_q(self) -> torch.Tensor:
        if isinstance(self.new, int):
            return multiples(len(self.rows) + 1, self.new, self.rows.device)
        return bounds(self.new)

    def _make(self, kind: Kind, tokens: int) -> Tables:
        table, rows, lens, branch_slots = self.table, self.rows, self.lens, self.branch_slots
        cu_q = self.cu_q()
        slots = skipped = None
        if kind.window_pool:
            assert self.to_window_pool is not None
            skipped, table = self._last_keys(kind.chunk - 1 if kind.chunk else kind.window)
            table, rows, lens = (
                self.to_window_pool[table],
                multiples(len(rows), 1, rows.device),
                lens - skipped,
            )
            slots = None if self.slots is None else self.to_window_pool[self.slots[:tokens]]
            branch_slots = None if branch_slots is None else self.to_window_pool[branch_slots]

        batch = Batch.from_token_table(
            cu_q, table, rows, lens, self.page_size, tree_mask=self.trees,
            share_prefixes=env.shares_prefixes(),
            key_ranges=self._key_ranges(kind, tokens, cu_q, skipped),
            max_kv_tokens=None if self.host_lens is None else int(self.host_lens.sum()),
        )  # fmt: skip
        if branch_slots is None:
            return Tables(batch, slots, None)
        count, depth = branch_slots.shape
        each = multiples(count + 1, 1, rows.device)
        branches = Batch.from_token_table(each, branch_slots, each[:-1], each.new_full((count,), depth))
        return Tables(batch, slots, branches)

    def _last_keys(self, before: int) -> tuple[torch.Tensor, torch.Tensor]:
        """How many keys each request may skip, if a query sees `before` earlier ones, and the others' slots.

        A row of `req_to_token` is as wide as the context, which would be slow to translate at every step.
        """
        width, page = self.table.shape[1], self.page_size
        most_new = self.new if isinstance(self.new, int) else self.tokens
        span = width if before < 0 else before + most_new + page - 1
        if self.host_lens is not None:
            span = min(span, max(self.host_lens.tolist(), default=1))
        span = min(span + (width - span) % page, width)  # so that a row's last span begins with a page
        skipped = (self.lens - (span - page + 1)).clamp(0, width - span)
        if page > 1:
            skipped = skipped // page * page
        return skipped, self.table.unfold(1, span, 1)[self.rows, skipped]

    def _key_ranges(
        self, kind: Kind, tokens: int, cu_q: torch.Tensor, skipped: torch.Tensor | None
    ) -> torch.Tensor | None:
        branching, images = self.branch_slots is not None, self.images if kind.images else ()
        if not (kind.chunk or images or (branching and kind.window >= 0)):
            return None
        token = multiples(tokens, 1, cu_q.device)
        request = torch.searchsorted(cu_q[1:], token, right=True).clamp(max=len(self.lens) - 1)
        if self.branch_slots is None:
            position = token + (self.lens - cu_q[1:])[request]
        else:
            position = self.lens[request] + (self.branch_slots.shape[1] - 1)

        ranges = torch.stack([torch.zeros_like(position), position + 1], 1)
        if kind.chunk:
            ranges[:, 0] = position // kind.chunk * kind.chunk
        elif branching:
            ranges[:, 0] = position - kind.window
        for image in images:
            ranges[image.row : image.row + image.rows, 1] = image.stop
        return ranges if skipped is None else ranges - skipped[request, None]


def bounds(lens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lens.cumsum(0), (1, 0))


def multiples(count: int, of: int, device: torch.device) -> torch.Tensor:
    """`arange(count) * of`, with no launch after the first use."""
    return _multiples(1 << count.bit_length(), of, device)[:count]


@functools.cache
def _multiples(count: int, of: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, count * of, of, device=device)


def tree_mask(mask: torch.Tensor | None, size: int, prefix_lens: torch.Tensor, wide: bool) -> torch.Tensor:
    """SGLang's `custom_mask` for trees of `size` tokens. If `wide`, each row of it begins with the prefix.

    `prefix_lens` may end with padding that `mask` lacks.
    """
    tokens = multiples(size, 1, prefix_lens.device)
    if mask is None or mask.numel() == 0:  # chains, or an idle rank
        return (tokens[:, None] >= tokens).flatten().repeat(len(prefix_lens))
    skipped = prefix_lens.long() * wide
    widths = (skipped + size)[:, None, None]
    starts = size * (widths.cumsum(0) - widths) + skipped[:, None, None]
    flags = mask.flatten()[(starts + tokens[:, None] * widths + tokens).clamp(max=mask.numel() - 1)]
    trees: torch.Tensor = flags.bool() | (tokens[:, None] == tokens)
    return trees.flatten()
