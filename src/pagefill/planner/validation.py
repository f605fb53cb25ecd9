"""Checks a table's contents on the host, and says where each request's queries and keys lie."""

from itertools import pairwise
from typing import NamedTuple

import torch

from pagefill.errors import PagefillError, refusal, shown
from pagefill.planner.row_mask import RowMask, indices
from pagefill.spec.cache import Cache
from pagefill.spec.masking import FAR, Masking
from pagefill.spec.spans import Spans, key_spans, table_height
from pagefill.spec.table import ENTRIES_NAME, STARTS_NAME, Table


class Request(NamedTuple):
    number: int
    q_start: int
    q_len: int
    kv_len: int
    start: int
    """Its row of a block or token table, its first entry of a page list, or its first slot (varlen)."""
    mask_start: int
    """Where its block of a mask or tree mask starts."""

    def entries(self, table: Table) -> torch.Tensor:
        """The table's entries from this request's first on."""
        assert table.entries is not None
        return table.entries[self.start :] if table.form == "page_list" else table.entries[self.start]

    def locate(self, table: Table, keys: torch.Tensor, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The page and the row in which each of `keys` lies."""
        if table.form in ("block_table", "page_list"):
            return self.entries(table).index_select(0, keys // page_size).long(), keys % page_size
        slots = self.start + keys if table.form == "varlen" else self.entries(table)[keys].long()
        return slots // page_size, slots % page_size

    def row_mask(self, table: Table, masking: Masking) -> RowMask:
        data = table.rule_data
        if data is not None and table.rule == "key_ranges":
            data = data[self.q_start : self.q_start + self.q_len].cpu()
        elif data is not None:
            width = _mask_width(table, self.q_len, self.kv_len)
            data = data[self.mask_start :][: self.q_len * width].cpu().view(self.q_len, width)
        return RowMask(self.q_len, self.kv_len, masking, table.rule, data)


def check_table(table: Table, tokens: int | None, cache: Cache, masking: Masking | None) -> list[Request]:
    """Return the requests, or raise a PagefillError that names the argument, request and entry at fault.

    Only entries that some query of their request sees are checked. `tokens` is `len(q)`. Without `masking`
    there are no queries to speak of, as for `gather`: every key counts, and `tokens` and the rule do not.
    A table on a GPU is copied, which waits for the device.
    """
    bounds = query_bounds(table, None if masking is None else tokens)
    requests, mask_size = [], 0
    spans = key_spans(table, cache.pages, cache.page_size)
    _check_spans(table, cache, spans)
    for number, (start, kv_len) in enumerate(zip(spans.first.tolist(), spans.length.tolist(), strict=True)):
        q_len = bounds[number + 1] - bounds[number]
        requests.append(Request(number, bounds[number], q_len, kv_len, start, mask_size))
        mask_size += q_len * _mask_width(table, q_len, kv_len)

    total = sum(request.kv_len for request in requests)
    if table.max_kv_tokens is not None and total > table.max_kv_tokens:
        raise refusal("max_kv_tokens", table.max_kv_tokens, f"at least the sum of the lengths, {total}")
    if masking is not None:
        _check_rule(table, bounds[-1], mask_size)
    if table.entries is not None:
        for request in requests:
            seen = (
                indices(range(request.kv_len)) if masking is None else request.row_mask(table, masking).seen()
            )
            _check_entries(table, request, seen, cache)
    return requests


def check_key_indices(table: Table, key_indices: torch.Tensor | None, cache: Cache) -> None:
    """The same for a call that has them. Those of padding rows do not count."""
    assert key_indices is not None
    beyond = key_indices[: query_bounds(table, len(key_indices))[-1]].long() >= cache.slots
    if beyond.any():
        place = beyond.nonzero()[0].tolist()
        accepted = f"one of the cache's {cache.slots} slots, or a negative number for no key"
        raise refusal(f"key_indices{place}", int(key_indices[tuple(place)]), accepted)


def query_bounds(table: Table, tokens: int | None) -> list[int]:
    bounds: list[int] = table.cu_seqlens_q.tolist()
    if bounds[0] != 0:
        raise refusal("cu_seqlens_q[0]", bounds[0], "0")
    for number, (start, stop) in enumerate(pairwise(bounds)):
        name = f"cu_seqlens_q[{number + 1}]"
        if stop < start:
            raise _bad(name, stop, number, f"at least the entry before it, {start}")
        if tokens is not None and stop > tokens:
            raise _bad(name, stop, number, f"at most the {tokens} rows of q")
    return bounds


def _check_spans(table: Table, cache: Cache, spans: Spans) -> None:
    if not spans.placed.all():
        raise _misplaced(table, int((~spans.placed).nonzero()[0]), table_height(table, cache.slots))
    if spans.measured.all():
        return
    number = int((~spans.measured).nonzero()[0])
    length, room = int(spans.length[number]), int(spans.room[number])
    if table.kv_lens is not None and not 0 <= length <= room:
        accepted = f"0 to {room}, the keys that {ENTRIES_NAME[table.form]} has room for"
        raise _bad(f"kv_lens[{number}]", length, number, accepted)
    if (
        table.last_page_lens is not None
        and not 1 <= (last := int(table.last_page_lens[number])) <= cache.page_size
    ):
        raise _bad(f"last_page_lens[{number}]", last, number, f"1 to {cache.page_size}")
    name = STARTS_NAME[table.form] if table.kv_lens is None else "kv_lens"
    raise PagefillError(f"{name} gives request {number} {length} keys; expected fewer than {FAR}")


def _misplaced(table: Table, number: int, height: int) -> PagefillError:
    assert table.starts is not None
    name, start = STARTS_NAME[table.form], int(table.starts[number])
    if table.form == "token_table":
        return _bad(f"{name}[{number}]", start, number, f"one of the {height} rows of req_to_token")
    limit = f"{height}, the {'rows of k_cache' if table.entries is None else 'entries of page_indices'}"
    if not 0 <= start <= height:
        return _bad(f"{name}[{number}]", start, number, f"0 to {limit}")
    stop = int(table.starts[number + 1])
    return _bad(f"{name}[{number + 1}]", stop, number, f"from the entry before it, {start}, to {limit}")


def _mask_width(table: Table, q_len: int, kv_len: int) -> int:
    return {"mask": kv_len, "tree_mask": q_len}.get(table.rule, 0)


def _check_rule(table: Table, queries: int, mask_size: int) -> None:
    if table.rule_data is None:
        return
    if table.rule == "key_ranges":
        needed, accepted = queries, f"a row for each of the {queries} queries"
    else:
        needed, accepted = mask_size, f"at least the {mask_size} values of the requests' blocks"
    if len(table.rule_data) < needed:
        raise refusal(table.rule, shown(table.rule_data), accepted)


def _check_entries(table: Table, request: Request, seen: torch.Tensor, cache: Cache) -> None:
    if len(seen) == 0:
        return
    by_token = table.form == "token_table"
    columns = seen if by_token else (seen // cache.page_size).unique_consecutive()
    entries = request.entries(table)[: int(columns[-1]) + 1].cpu()[columns].long()

    def refuse_first(faults: torch.Tensor, accepted: str) -> None:
        if faults.any():
            first = faults.nonzero()[0, 0]
            column = int(columns[first])
            place = request.start + column if table.form == "page_list" else f"{request.start}, {column}"
            raise _bad(f"{ENTRIES_NAME[table.form]}[{place}]", int(entries[first]), request.number, accepted)

    limit, unit = (cache.slots, "slots") if by_token else (cache.pages, "pages")
    refuse_first((entries < 0) | (entries >= limit), f"one of the cache's {limit} {unit}")
    if table.run > 1:
        firsts, runs = entries - seen % table.run, seen // table.run
        broken = firsts % table.run != 0
        broken[1:] |= (runs[1:] == runs[:-1]) & (firsts[1:] != firsts[:-1])
        refuse_first(broken, f"aligned runs of {table.run} adjacent slots, as page_size promises")


def _bad(name: str, found: int, request: int, accepted: str) -> PagefillError:
    return refusal(name, f"{found}, in request {request}", accepted)
