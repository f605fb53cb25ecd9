"""Gather, write and merge in PyTorch operators. The Triton kernels of `on_gpu` mean the same."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from pagefill.spec.cache import Cache, as_bits
from pagefill.spec.limits import MAX_SLOTS
from pagefill.spec.packed import PackedFormat
from pagefill.spec.scales import SMALLEST_SCALE, Written, spread
from pagefill.spec.spans import key_spans
from pagefill.spec.table import Table


def gather_indices(
    table: Table, cache: Cache, capacity: int, mark_bad: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 `slots` `[capacity]` and `starts` `[B + 1]`: key j of request b is in `slots[starts[b] + j]`.

    A key whose entry is bad, and a row that is not in use, have slot -1. A request whose length is bad has no
    rows, and one that ends past `capacity` has -1 in those that it has. With `mark_bad`, there are B more
    rows, and either kind of request has exactly one, of slot -1.
    """
    spans = key_spans(table, cache.pages, cache.page_size)
    firsts, lengths, good = spans.first, spans.sound_lengths(), spans.placed & spans.measured
    good &= lengths.cumsum(0) <= capacity
    lengths = lengths.where(good, 1) if mark_bad else lengths
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    slots = torch.full([capacity + table.requests * mark_bad], -1, dtype=torch.int32, device=starts.device)

    request = torch.repeat_interleave(lengths * good)
    key = torch.arange(len(request), device=starts.device) - ((lengths * good).cumsum(0) - lengths)[request]
    slots[starts[request] + key] = _key_slots(table, firsts[request], key, cache.pages, cache.page_size).int()
    return slots, starts.clamp(max=2**31 - 1).int()


def _key_slots(
    table: Table, first: torch.Tensor, key: torch.Tensor, pages: int, page_size: int
) -> torch.Tensor:
    """The slot of each key of the span that starts at `first`, or -1 where its entry is bad."""
    keys_per_entry = table.keys_per_entry(page_size)
    if table.entries is None:
        entry = first + key
    elif table.form == "page_list":
        entry = table.entries[first + key // keys_per_entry].long()
    else:
        entry = table.entries[first, key // keys_per_entry].long()
    found = (entry >= 0) & (entry < pages * page_size // keys_per_entry)
    return (entry * keys_per_entry + key % keys_per_entry).where(found, -1)


def locate_tokens(table: Table, page_size: int, as_slots: bool, out: torch.Tensor) -> None:
    """Fill `out` with each new token's position, or its slot. Whatever is bad or padding gives -1."""
    out.fill_(-1)
    bounds, pages = table.cu_seqlens_q.long(), MAX_SLOTS // page_size
    if bounds[0] != 0 or bounds[-1] > len(out) or (bounds[1:] < bounds[:-1]).any():
        return
    spans, q_lens = key_spans(table, pages, page_size), bounds.diff()
    good, request = spans.placed & spans.measured, torch.repeat_interleave(q_lens)
    token = torch.arange(len(request), device=out.device)
    index = token - bounds[request]
    if table.rule == "tree_mask" and table.rule_data is not None:
        stops = q_lens.square().cumsum(0)
        good &= stops <= len(table.rule_data)
        for b in [] if as_slots else good.nonzero()[:, 0].tolist():
            size = int(q_lens[b])
            block = table.rule_data[stops[b] - size * size : stops[b]].view(size, size)
            index[bounds[b] : bounds[b + 1]] = block.sum(1) - 1
    place = (spans.length - q_lens)[request] + index
    kept = good[request] & (place >= 0)
    first, place = spans.first[request[kept]], place[kept]
    out[token[kept]] = _key_slots(table, first, place, pages, page_size) if as_slots else place


def gather_rows(
    cache: Cache,
    k: torch.Tensor,
    v: torch.Tensor | None,
    slots: torch.Tensor,
    starts: torch.Tensor,
    k_out: torch.Tensor,
    v_out: torch.Tensor | None,
) -> None:
    """Copy slot `slots[r]` to row r of the contiguous `k_out` and `v_out`, up to the last of `starts`.

    A slot that is not in the pool gives NaN. An FP8 cache may be widened to 16 bits; no scale is applied.
    """
    slots = slots[: max(int(starts.max()), 0)]
    good = (slots >= 0) & (slots < cache.slots)
    for source, out, is_v in ((k, k_out, False), (v, v_out, True)):
        if source is None or out is None:
            continue
        view, index = _by_slot(source, cache, slots[good], is_v)
        stored = view[index].view(cache.dtype) if cache.packed is None else unpack(view[index], cache.packed)
        lines = stored.reshape(-1, *out.shape[1:]).to(out.dtype)
        rows = as_bits(out[: len(slots)])
        rows[good] = as_bits(lines)
        rows[~good] = as_bits(lines.new_full([1], math.nan))


def writer(cache: Cache, k: Written, v: Written | None, compute_scales: bool) -> Callable[..., None]:
    """A function of `(k, v, slots)`, for plain tuples that are laid out like these, in the same caches."""
    return functools.partial(_write, cache, compute_scales)


@torch.inference_mode()  # the caches may have been made in that mode
def _write(cache: Cache, compute_scales: bool, k: Written, v: Written | None, slots: torch.Tensor) -> None:
    """Store token t in slot `slots[t]`, unless that is negative. With `compute_scales`, fill the scales."""
    # Of tokens that share a slot the last is kept, since threads would race to store them.
    slots, tokens = slots.long().sort(stable=True)
    kept = (slots >= 0) & (slots.diff(append=slots.new_full([1], -1)) != 0)
    slots, tokens = slots[kept], tokens[kept]
    largest = torch.finfo(cache.dtype).max
    for side, is_v in ((k, False), (v, True)):
        if side is None:
            continue
        new, target, scale = side
        value = as_bits(new)[tokens].view(new.dtype)
        if cache.packed is not None:
            value = _pack(value.float(), cache.packed)
        elif scale is not None or new.dtype != cache.dtype:
            value = value.float()
            if isinstance(scale, torch.Tensor):
                scale = spread(scale, (cache.pages, cache.page_size, cache.heads))
                place = slots // cache.page_size, slots % cache.page_size
                if compute_scales:
                    scale[place] = divisor = _fitting_scale(value, largest)
                else:
                    divisor = scale[place]
                value = value / divisor[..., None]
            elif scale is not None:
                value = value / scale
            value = value.clamp(-largest, largest).to(cache.dtype)
        view, index = _by_slot(target, cache, slots, is_v)
        view[index] = as_bits(value).reshape(-1, *view.shape[len(index) :])


def _fitting_scale(value: torch.Tensor, largest: float) -> torch.Tensor:
    return (value.nan_to_num(0, 0, 0).abs().amax(-1) / largest).clamp(min=SMALLEST_SCALE)


def _pack(value: torch.Tensor, packed: PackedFormat) -> torch.Tensor:
    blocks, fp8, bf16 = (
        value[..., : packed.quantised].unflatten(-1, (-1, packed.block)),
        torch.float8_e4m3fn,
        torch.bfloat16,
    )
    scales = _fitting_scale(blocks, torch.finfo(fp8).max)
    parts = {
        fp8: (blocks / scales[..., None]).flatten(-2),
        torch.float32: scales,
        bf16: value[..., packed.quantised :],
    }
    return torch.cat(
        [x.clamp(torch.finfo(t).min, torch.finfo(t).max).to(t).view(torch.int8) for t, x in parts.items()], -1
    )


def unpack(tokens: torch.Tensor, packed: PackedFormat) -> torch.Tensor:
    """The real values of packed bytes, in fp32."""
    quantised, scales, plain = tokens.tensor_split([packed.quantised, packed.plain_at], -1)
    values = quantised.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(
        packed.block, -1
    )
    return torch.cat([values, plain.view(torch.bfloat16).float()], -1)


@torch.inference_mode()
def merge(outs: Sequence[torch.Tensor], lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """Fill `out` and the contiguous `lse` from the parts and their stacked `lses`. `out` may be a part."""
    peak = lses.amax(0)
    peak = peak.where(peak != -math.inf, 0)
    weights = (lses - peak).exp()
    total = weights.sum(0)
    joined = torch.zeros_like(out, dtype=torch.float32)
    for part, part_lse, weight in zip(outs, lses[..., None], weights[..., None], strict=True):
        joined += weight * part.where(part_lse != -math.inf, 0)
    out.copy_(joined / total.where(total != 0, 1)[..., None])
    lse.copy_(peak + total.log())


def _by_slot(
    tensor: torch.Tensor, cache: Cache, slots: torch.Tensor, is_v: bool
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """A view of the bits of K or V, and an index into its leading axes that picks `slots`, head by head."""
    bits, page, row = as_bits(tensor), slots // cache.page_size, slots % cache.page_size
    if cache.layout == "slots":
        return bits, (slots,)
    if cache.layout == "paged":
        return bits, (page, row)
    if is_v:
        return bits.permute(0, 2, 4, 1, 3), (page, row // bits.shape[4], row % bits.shape[4])
    return bits.permute(0, 3, 1, 2, 4), (page, row)
