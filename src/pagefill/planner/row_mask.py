"""Which keys the queries of one request see, worked out on the host a bounded block at a time."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from pagefill.spec.masking import Masking
from pagefill.spec.table import Rule


class Block(NamedTuple):
    """Adjacent keys, and how some adjacent rows see them.

    Each row sees all of a `unmasked` block, and row n sees the first n + 1 keys of a `triangle`. Of a
    `ragged` block, `RowMask.visible` tells.
    """

    keys: range
    shape: Literal["unmasked", "triangle", "ragged"]


def pieces(whole: range, size: int) -> Iterator[range]:
    return (whole[start : start + size] for start in range(0, len(whole), size))


def indices(span: range) -> torch.Tensor:
    return torch.arange(span.start, span.stop, device="cpu")


class RowMask:
    """Rows and keys count from the request's first. `data` is its part of the rule, with a row a query."""

    def __init__(
        self, q_len: int, kv_len: int, masking: Masking, rule: Rule, data: torch.Tensor | None
    ) -> None:
        self._q_len, self._kv_len, self._prefix = q_len, kv_len, kv_len - q_len
        self._masking, self._rule, self._data = masking, rule, data
        self._depths = None
        if rule == "tree_mask" and data is not None:
            self._depths = torch.cat([rows.sum(1) - 1 for rows in data.split(256)])

    def offsets(self, rows: range, keys: range) -> torch.Tensor:
        """`[rows, keys]`: the key's position less the query's."""
        return self._key_positions(keys) - self._positions(rows)

    def visible(self, rows: range, keys: range) -> torch.Tensor:
        """Bool `[rows, keys]`."""
        masking = self._masking
        p, j = self._positions(rows), self._key_positions(keys)
        visible = j <= p if masking.causal else self._allowed(rows, keys)
        if not masking.windowed:
            return visible
        near = (j >= p - masking.left) & (j <= p + masking.right)
        return visible & (near | (j < masking.sink_tokens) if masking.sink_tokens else near)

    def blocks(self, rows: range, width: int) -> Iterator[Block]:
        """Disjoint blocks that hold all that `rows` see. Only a triangle can be wider than `width`."""
        unmasked, triangle = self._unmasked(rows), self._triangle(rows)
        if triangle:
            unmasked = range(unmasked.start, triangle.start)
            yield Block(triangle, "triangle")
        yield from (Block(keys, "unmasked") for keys in pieces(unmasked, width))
        start, stop = unmasked.start, triangle.stop if triangle else unmasked.stop
        for span in self.spans(rows):
            sides = [_clip(span, 0, start), _clip(span, stop, span.stop)] if start < stop else [span]
            for side in sides:
                yield from (Block(keys, "ragged") for keys in pieces(side, width))

    def spans(self, rows: range) -> list[range]:
        """Disjoint ranges, in order, outside which `rows` see nothing. Without a rule, all inside is seen."""
        masking = self._masking
        first, last = self._extent(rows)
        start, stop = 0, min(self._kv_len, last + 1) if masking.causal else self._kv_len
        if self._rule == "key_ranges":
            bounds = self._rule_rows(rows)
            start, stop = max(start, int(bounds[:, 0].min())), min(stop, int(bounds[:, 1].max()))
        spans = [range(masking.sink_tokens), range(first - masking.left, last + masking.right + 1)]
        if self._depths is not None:  # the position of a new key is not its index
            spans = [*(_clip(span, 0, self._prefix) for span in spans), range(self._prefix, stop)]
        return _union([_clip(span, start, stop) for span in spans])

    def seen(self) -> torch.Tensor:
        """The keys that some query sees, in order."""
        if self._rule == "none":
            spans = self.spans(range(self._q_len)) if self._q_len else []
            return torch.cat([indices(span) for span in spans or [range(0)]])
        seen = torch.zeros(self._kv_len, dtype=torch.bool, device="cpu")
        for rows in pieces(range(self._q_len), 256):
            for keys, shape in self.blocks(rows, 4096):
                seen[keys.start : keys.stop] |= (
                    True if shape == "unmasked" else self.visible(rows, keys).any(0)
                )
        return seen.nonzero().flatten()

    def _unmasked(self, rows: range) -> range:
        """Keys that every row sees; not always all of them."""
        masking = self._masking
        first, last = self._extent(rows)
        start, stop = 0, self._kv_len
        if self._rule == "key_ranges":
            bounds = self._rule_rows(rows)
            start, stop = max(start, int(bounds[:, 0].max())), min(stop, int(bounds[:, 1].min()))
        elif self._rule != "none":
            stop = self._prefix if self._rule == "tree_mask" else 0
        right = 0 if masking.causal else masking.right
        return _clip(range(last - masking.left, first + right + 1), start, stop)

    def _triangle(self, rows: range) -> range:
        """The rows' own keys, where nothing but causality hides any of them."""
        first, last = self._extent(rows)
        plain = self._masking.causal and 0 <= first < last <= first + self._masking.left
        return range(first, last + 1) if plain else range(0)

    def _allowed(self, rows: range, keys: range) -> torch.Tensor:
        """What the batch's own rule lets through, if it has one."""
        if self._rule == "mask":
            return self._rule_rows(rows)[:, keys.start : keys.stop]
        if self._rule == "key_ranges":
            bounds, j = self._rule_rows(rows), indices(keys)
            return (bounds[:, :1] <= j) & (j < bounds[:, 1:])
        allowed = torch.ones(len(rows), len(keys), dtype=torch.bool, device="cpu")
        if self._rule == "tree_mask" and (new := self._new_tokens(keys)):
            allowed[:, -len(new) :] = self._rule_rows(rows)[:, new.start : new.stop]
        return allowed

    def _rule_rows(self, rows: range) -> torch.Tensor:
        assert self._data is not None
        return self._data[rows.start : rows.stop]

    def _new_tokens(self, keys: range) -> range:
        """Which of the request's new tokens the last of `keys` are."""
        return range(max(keys.start - self._prefix, 0), keys.stop - self._prefix)

    def _extent(self, rows: range) -> tuple[int, int]:
        """The least and the greatest position of `rows`."""
        if self._depths is None:
            return self._prefix + rows[0], self._prefix + rows[-1]
        least, greatest = self._positions(rows).aminmax()
        return int(least), int(greatest)

    def _positions(self, rows: range) -> torch.Tensor:
        depths = indices(rows) if self._depths is None else self._depths[rows.start : rows.stop]
        return self._prefix + depths[:, None]

    def _key_positions(self, keys: range) -> torch.Tensor:
        positions = indices(keys)
        if self._depths is not None and (new := self._new_tokens(keys)):
            positions[-len(new) :] = self._prefix + self._depths[new.start : new.stop]
        return positions


def _clip(span: range, start: int, stop: int) -> range:
    return range(max(span.start, start), min(span.stop, stop))


def _union(spans: list[range]) -> list[range]:
    union: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if union and span.start <= union[-1].stop:
            union[-1] = range(union[-1].start, max(union[-1].stop, span.stop))
        else:
            union.append(span)
    return union
