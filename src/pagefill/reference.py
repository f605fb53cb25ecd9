"""Attention in float64, as the definition reads. It judges the backends, and shares no logic with them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from pagefill.errors import PagefillError
from pagefill.spec.batch import Batch
from pagefill.spec.packed import Packed
from pagefill.spec.table import Table

__all__ = ["attention"]

_ROWS_AT_ONCE = 128
_SCORES_AT_ONCE = 2**23


class _Queries(NamedTuple):
    """Some of one request's queries, and the keys that at least one of them sees."""

    request: int
    places: torch.Tensor  # [queries], where they go in the result
    slots: torch.Tensor  # [keys]
    visible: torch.Tensor  # [queries, keys]
    distance: torch.Tensor  # [queries, keys]
    head: int | None = None  # if that holds for only one KV head


def attention(
    q: torch.Tensor | Sequence[torch.Tensor],
    k_cache: torch.Tensor | Packed,
    v_cache: torch.Tensor | Packed,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sink_logits: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    q_scale: float | torch.Tensor | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    key_indices: torch.Tensor | None = None,
    return_lse: bool = False,
    rows: torch.Tensor | Sequence[int] | slice | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """What `pagefill.attention` should give for arguments that it accepts, in float64 on `q`'s device.

    `rows` picks token rows of `q`, and the result then has only those. Working memory is one KV head of one
    request, and a bounded block of scores.
    """
    if not isinstance(q, torch.Tensor):
        q = torch.cat([part.view(torch.uint8) for part in q], -1).view(q[0].dtype)
    table = Table(*(x.to(q.device) if isinstance(x, torch.Tensor) else x for x in batch._table))  # type: ignore[arg-type]
    tokens, q_heads, head_size = q.shape
    pages, page_size, heads, value_size = _geometry(v_cache)
    group = q_heads // heads
    picked = _pick(rows, tokens).to(q.device)

    scale = head_size**-0.5 if scale is None else scale
    q_scales = _spread(q_scale, 1.0, (tokens, q_heads), q.device)
    k_scales = _spread(k_scale, 1.0, (pages, page_size, heads), q.device)
    v_scales = _spread(v_scale, 1.0, (pages, page_size, heads), q.device)
    slopes = _spread(alibi_slopes, 0.0, (table.requests, q_heads), q.device)
    sinks = _spread(sink_logits, -torch.inf, (q_heads,), q.device).double()

    # Rows start as ones that see no key, and padding stays so.
    out = torch.zeros(len(picked), q_heads, value_size, dtype=torch.float64, device=q.device)
    lse = sinks.repeat(len(picked), 1)

    if key_indices is None:
        work = _queries(table, picked, page_size, group, causal, window, sink_tokens)
    else:
        work = _indexed_queries(table, picked, key_indices)
    for queries in work:
        slots = queries.slots
        if ((slots < 0) | (slots >= pages * page_size)).any():
            culprit = (
                f"batch puts a key of request {queries.request}"
                if key_indices is None
                else "key_indices put a key"
            )
            raise PagefillError(f"{culprit} outside the cache")
        page, row, token = slots // page_size, slots % page_size, picked[queries.places]
        real_q = _take(q, token) * q_scales[token].unsqueeze(-1)

        for head in range(heads) if queries.head is None else [queries.head]:
            sharing = slice(head * group, (head + 1) * group)
            real_k = _keys(k_cache, page, row, head) * k_scales[page, row, head].unsqueeze(-1)
            real_v = _values(v_cache, page, row, head) * v_scales[page, row, head].unsqueeze(-1)

            scores = scale * (real_q[:, sharing] @ real_k.T)  # [queries, group, keys]
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores - slopes[queries.request, sharing, None].double() * queries.distance[:, None]
            scores = torch.where(queries.visible[:, None], scores, -torch.inf)

            total = torch.logaddexp(torch.logsumexp(scores, -1), sinks[sharing])
            weights = torch.where(queries.visible[:, None], torch.exp(scores - total[..., None]), 0.0)
            out[queries.places, sharing] = weights @ real_v
            lse[queries.places, sharing] = total

    return (out, lse) if return_lse else out


# What a query sees


def _queries(
    table: Table,
    picked: torch.Tensor,
    page_size: int,
    group: int,
    causal: bool,
    window: tuple[int, int] | None,
    sink_tokens: int,
) -> Iterator[_Queries]:
    """The picked rows that see anything, a few at a time."""
    mask_start = 0
    for request, (first, stop) in enumerate(pairwise(table.cu_seqlens_q.tolist())):
        q_len, kv_len = stop - first, _length(table, request, page_size)
        rule = table.rule_data
        if rule is not None and table.rule == "key_ranges":
            rule = rule[first:stop]
        elif rule is not None:
            width = kv_len if table.rule == "mask" else q_len
            rule = rule[mask_start : mask_start + q_len * width].reshape(q_len, width)
            mask_start += q_len * width

        mine = torch.nonzero((first <= picked) & (picked < stop)).flatten()
        if len(mine) == 0 or kv_len == 0:
            continue
        for places in mine.split(min(_ROWS_AT_ONCE, _SCORES_AT_ONCE // (group * kv_len) or 1)):
            i = picked[places] - first
            visible, distance = _row_mask(i, q_len, kv_len, table.rule, rule, causal, window, sink_tokens)
            keys = torch.nonzero(visible.any(0)).flatten()
            if len(keys) > 0:
                yield _Queries(
                    request,
                    places,
                    _slots(table, request, keys, page_size),
                    visible[:, keys],
                    distance[:, keys],
                )


def _indexed_queries(table: Table, picked: torch.Tensor, key_indices: torch.Tensor) -> Iterator[_Queries]:
    for places in torch.nonzero(picked < table.cu_seqlens_q[-1]):
        lists = key_indices[picked[places]][0].long()
        for head, listed in enumerate(lists) if lists.dim() == 2 else [(None, lists)]:
            if len(slots := listed[listed >= 0]) > 0:
                yield _Queries(0, places, slots, slots[None] >= 0, slots[None] * 0, head)


def _row_mask(
    i: torch.Tensor,
    q_len: int,
    kv_len: int,
    rule_name: str,
    rule: torch.Tensor | None,
    causal: bool,
    window: tuple[int, int] | None,
    sink_tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether each query `i` of a request sees each of its keys, and how far apart the two are."""
    prefix = kv_len - q_len
    j = torch.arange(kv_len, device=i.device)
    p = prefix + i[:, None]

    if rule is None:
        allowed = (j <= p) | (not causal)
    elif rule_name == "mask":
        allowed = rule[i]
    elif rule_name == "key_ranges":
        allowed = (rule[i, :1] <= j) & (j < rule[i, 1:])
    else:
        depth = rule.sum(1) - 1
        new_token = (j - prefix).clamp(min=0)
        allowed = (j < prefix) | rule[i][:, new_token]
        p = prefix + depth[i, None]
        j = torch.where(j < prefix, j, prefix + depth[new_token])  # from here on, the key's position

    left, right = (-1, -1) if window is None else map(int, window)
    near = ((p - j <= left) | (left == -1)) & ((j - p <= right) | (right == -1))
    sink = (j < sink_tokens) & bool(sink_tokens > 0)
    return allowed & (near | sink), (p - j).abs()


# Where a key lies


def _length(table: Table, request: int, page_size: int) -> int:
    if table.kv_lens is not None:
        return int(table.kv_lens[request])
    assert table.starts is not None
    span = int(table.starts[request + 1] - table.starts[request])
    if table.form == "varlen" or span == 0:
        return span
    last = page_size if table.last_page_lens is None else int(table.last_page_lens[request])
    return (span - 1) * page_size + last


def _slots(table: Table, request: int, j: torch.Tensor, page_size: int) -> torch.Tensor:
    start = 0 if table.starts is None else int(table.starts[request])
    if table.entries is None:
        return start + j
    if table.form == "token_table":
        return table.entries[start, j].long()
    pages = table.entries[request] if table.form == "block_table" else table.entries[start:]
    return pages[j // page_size].long() * page_size + j % page_size


def _geometry(v_cache: torch.Tensor | Packed) -> tuple[int, int, int, int]:
    """P, S, H and Dv."""
    shape = (*v_cache.data.shape[:-1], 512) if isinstance(v_cache, Packed) else v_cache.shape
    if len(shape) == 3:
        return shape[0], 1, shape[1], shape[2]
    if len(shape) == 4:
        return shape[0], shape[1], shape[2], shape[3]
    return shape[0], shape[2] * shape[4], shape[1], shape[3]


def _keys(cache: torch.Tensor | Packed, page: torch.Tensor, row: torch.Tensor, head: int) -> torch.Tensor:
    if isinstance(cache, Packed):
        assert cache.format == "deepseek_v32"
        token = cache.data[page, head] if cache.data.dim() == 3 else cache.data[page, row, head]
        scales = token[:, 512:528].view(torch.float32).double().repeat_interleave(128, 1)
        latent = token[:, :512].view(torch.float8_e4m3fn).float().double() * scales
        return torch.cat([latent, token[:, 528:].view(torch.bfloat16).double()], 1)
    if cache.dim() == 3:
        return _take(cache[:, head], page)
    if cache.dim() == 4:
        return _take(cache[:, :, head], page, row)
    return _take(cache[:, head], page, slice(None), row).flatten(1)


def _values(cache: torch.Tensor | Packed, page: torch.Tensor, row: torch.Tensor, head: int) -> torch.Tensor:
    if isinstance(cache, Packed):
        return _keys(cache, page, row, head)[:, :512]
    if cache.dim() < 5:
        return _keys(cache, page, row, head)
    x = cache.shape[-1]
    return _take(cache[:, head], page, row // x, slice(None), row % x)


def _take(tensor: torch.Tensor, *index: torch.Tensor | slice) -> torch.Tensor:
    """`tensor[index]` in float64. FP8 goes as bytes, which every device can index."""
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8)[index].view(tensor.dtype).float().double()
    return tensor[index].double()


# Arguments


def _spread(
    value: float | torch.Tensor | None, default: float, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """A number or tensor, broadcast to `shape` without a copy."""
    if not isinstance(value, torch.Tensor):
        value = torch.tensor(default if value is None else value, dtype=torch.float64)
    elif value.itemsize == 1:  # PyTorch does not promote FP8
        value = value.double()
    return (value.reshape(1) if value.numel() == 1 else value).to(device).expand(shape)


def _pick(rows: torch.Tensor | Sequence[int] | slice | None, tokens: int) -> torch.Tensor:
    every = torch.arange(tokens, device="cpu")
    if rows is None:
        return every
    if isinstance(rows, slice):
        return every[rows]
    return every[rows.cpu() if isinstance(rows, torch.Tensor) else list(rows)]
