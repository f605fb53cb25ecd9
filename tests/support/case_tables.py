"""Gives a case's keys their slots, and writes that down in each table form."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from pagefill import Batch

CONSTRUCTORS = {
    "block_table": Batch.from_block_table,
    "page_list": Batch.from_page_list,  # with last_page_lens
    "page_list_lens": Batch.from_page_list,  # with kv_lens, and spare entries in each span
    "page_list_full": Batch.from_page_list,  # with neither: every length is of whole pages
    "token_table": Batch.from_token_table,
    "varlen": Batch.from_varlen,
}
FORMS = tuple(CONSTRUCTORS)
HOLDERS = ("int32", "int64", "strided", "host", "list")


class Shared(NamedTuple):
    """Requests whose keys from `start` to `stop` lie in the same pages, as far as each reaches.

    Only whole pages count. Groups may be nested, and their members are any requests in any order.
    """

    members: Sequence[int]
    stop: int
    start: int = 0


def bounds_of(lengths, start=0):
    return torch.tensor(list(accumulate(lengths, initial=start)))


def allocate(case, generator):
    """The pool's size in pages, and each request's slots. Pages are shuffled, and page 0 is left out."""
    if case.form == "varlen":
        assert not case.shared
        return sum(case.kv_lens) + 3, list(torch.arange(sum(case.kv_lens)).split(case.kv_lens))
    unit = case.run if case.form == "token_table" else case.slots_a_page
    counts = [-(-kv_len // unit) for kv_len in case.kv_lens]
    units = (1 + torch.randperm(sum(counts) + 1, generator=generator))[:-1].split(counts)
    for members, stop, start in case.shared:
        span = slice(-(-start // unit), stop // unit)
        longest = units[max(members, key=counts.__getitem__)][span].clone()
        for own in (units[member][span] for member in members):
            own.copy_(longest[: len(own)])
    slots = [(own[:, None] * unit + torch.arange(unit)).flatten() for own in units]
    pages = -(-(sum(counts) + 2) * unit // case.slots_a_page)
    return pages, [own[:kv_len] for own, kv_len in zip(slots, case.kv_lens, strict=True)]


def write_table(case, slots, seen, generator):
    """The constructor's tensors by name, on the host. `seen` marks the keys that some query sees."""
    size = 1 if case.form == "token_table" else case.slots_a_page
    kv_lens, spare = torch.tensor(case.kv_lens, dtype=torch.int64), case.spare_entries
    table = {"cu_seqlens_q": bounds_of(case.q_lens)}
    if case.form == "varlen":
        return table | {"cu_seqlens_k": bounds_of(case.kv_lens)}

    rows = []
    for own, visible in zip(slots, seen, strict=True):
        row = torch.full((-(-len(own) // size),), case.unseen_entry)
        visible = visible | case.keeps_unseen_entries
        row[visible.nonzero().flatten() // size] = own[visible] // size
        rows.append(row)
    filler = torch.full((spare,), case.unseen_entry)

    if case.form in ("block_table", "token_table"):
        rows = [*(torch.cat([row, filler]) for row in rows), filler]  # the last is no request's
        rectangle = pad_sequence(rows, batch_first=True, padding_value=case.unseen_entry)
        if case.form == "block_table":
            return table | {"block_table": rectangle[:-1], "kv_lens": kv_lens}
        order = torch.randperm(len(rows), generator=generator)
        return table | {
            "req_to_token": rectangle[order],
            "req_indices": order.argsort()[:-1],
            "kv_lens": kv_lens,
        }

    lead = 0
    if case.form == "page_list_lens":
        rows, lead = [torch.cat([row, filler]) for row in rows], spare
        table["kv_lens"] = kv_lens
    elif case.form == "page_list":
        table["last_page_lens"] = torch.where(kv_lens > 0, (kv_lens - 1) % size + 1, 0)
    else:
        assert all(kv_len % size == 0 for kv_len in case.kv_lens)
    table["kv_indptr"] = bounds_of(map(len, rows), lead)
    return table | {"page_indices": torch.cat([filler[:lead], *rows, filler])}


def hold(tensor, holder, device):
    """A table's tensor as one kind of caller would pass it."""
    if holder == "list" and tensor.dtype != torch.bool:
        return tensor.tolist()
    if holder != "int64" and tensor.dtype != torch.bool:
        tensor = tensor.int()
    if holder in ("host", "list"):
        return tensor
    if holder == "strided":
        return torch.stack([tensor, ~tensor], -1).to(device)[..., 0]
    return tensor.to(device)


def draw_rule(case, generator):
    """The batch's mask or ranges. They leave some rows blind, and whole stretches of keys unseen."""
    draw = {"mask": _mask, "tree_mask": _tree, "key_ranges": _ranges}[case.rule]
    blocks = [draw(q_len, kv_len, generator) for q_len, kv_len in case.requests]
    if case.rule == "key_ranges":
        return torch.cat([*blocks, torch.full((case.padding, 2), -1)])
    return torch.cat(
        [*(block.flatten() for block in blocks), torch.ones(case.spare_entries, dtype=torch.bool)]
    )


def draw_key_indices(case, generator):
    """For each query, any of its request's keys, some twice, numbered through the whole case.

    Some rows have no gap, some have many, and some no key at all. Any negative number is a gap.
    """
    blocks, heads = [], case.kv_heads if case.indices_by_head else 1
    for (q_len, kv_len), start in zip(case.requests, bounds_of(case.kv_lens).tolist(), strict=False):
        shape = q_len, heads, case.top_k
        keys = start + torch.randint(max(kv_len, 1), shape, generator=generator)
        density = (torch.rand(q_len, heads, 1, generator=generator) * 1.6 - 0.1) * (kv_len > 0)
        gaps = torch.tensor([-1, -1, -2, -(2**31)])[torch.randint(4, shape, generator=generator)]
        blocks.append(torch.where(torch.rand(shape, generator=generator) < density, keys, gaps))
    return torch.cat(blocks) if case.indices_by_head else torch.cat(blocks)[:, 0]


def _mask(q_len, kv_len, generator):
    density = torch.rand(q_len, 1, generator=generator) * 1.2 - 0.1
    mask = torch.rand(q_len, kv_len, generator=generator) < density
    mask[:, kv_len // 3 : kv_len // 2] = False
    return mask & (torch.rand(kv_len, generator=generator) < 0.9)


def _tree(q_len, kv_len, generator):
    """Each token sees itself and its ancestors. Its parent is one of the last few tokens, or the prefix."""
    mask = torch.eye(q_len, dtype=torch.bool)
    for token, back in enumerate(torch.randint(1, 5, (q_len,), generator=generator).tolist()):
        if token >= back:
            mask[token] |= mask[token - back]
    return mask


def _ranges(q_len, kv_len, generator):
    centres = torch.randint(-2, kv_len + 3, (3,), generator=generator)
    centre = centres[torch.randint(3, (q_len,), generator=generator)]
    before, after = torch.randint(-2, kv_len // 4 + 3, (2, q_len), generator=generator)
    return torch.stack([centre - before, centre + after], 1)
