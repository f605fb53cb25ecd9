"""Attention over transformers' padded tensors, `[B, heads, tokens, size]`, and their masks."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

import pagefill
from pagefill.engines._lazy_mask import LazyMask, as_floats
from pagefill.errors import refusal, require_tensor, shown

WAY_ROUND = "a model that needs more must have another attn_implementation"

_HIDDEN = -9984  # -1e4 in bf16. With that added, a key's weight is 0 for any ordinary scores
T = TypeVar("T")

_by_tensor = WeakIdKeyDictionary()


def shared_by_layers(anchor: torch.Tensor, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept for as long as `anchor` lives, which transformers makes anew for each forward pass."""
    if torch.compiler.is_compiling():
        return make()
    kept = _by_tensor.setdefault(anchor, {})
    if key not in kept:
        kept[key] = make()
    found: T = kept[key]
    return found


def attend_padded(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, **options: Any
) -> torch.Tensor:
    """`[B, q_len, Hq, Dv]`, with the masking of `scaled_dot_product_attention`."""
    if len(q) != len(k):  # as for learnt queries, which a batch shares
        q, k, v = (x.expand(max(len(q), len(k)), -1, -1, -1) for x in (q, k, v))
    requests, _, q_len, _ = q.shape
    sizes = requests, q_len, k.shape[2], _step(k, v)
    frozen = _is_frozen(q)
    if isinstance(mask, LazyMask) and mask.is_plain(q_len, k.shape[2]):
        causal, mask = mask.causal, None
    if mask is None:
        step, batch = sizes[3], (_unmasked if frozen else _kept_unmasked)(*sizes, causal, q.device)
    else:
        step, batch = _kept_masked(mask, sizes, frozen)
    rows = q.transpose(1, 2).flatten(0, 1)
    rows = rows if rows.stride(-1) == 1 else rows.contiguous()
    out: torch.Tensor = pagefill.attention(rows, _slots(k, step), _slots(v, step), batch, **options)
    return out.view(requests, q_len, *out.shape[1:])


def only_selected(mask: torch.Tensor | None, indices: torch.Tensor, kv_len: int) -> torch.Tensor:
    """`mask` as bools, less the keys that are not among a query's `indices`, `[B, q_len, K]`."""
    if require_tensor("indices", indices).dim() != 3:
        raise refusal("indices", shown(indices), "[batch, queries, keys], the same for all heads")
    selected = torch.zeros(*indices.shape[:2], kv_len + 1, dtype=torch.bool, device=indices.device)
    selected.scatter_(-1, torch.where(indices < 0, kv_len, indices.long()), True)
    selected = selected[:, None, :, :kv_len]
    return selected if mask is None else selected & _seen(mask, _is_frozen(indices))


def _is_frozen(x: torch.Tensor) -> bool:
    """Whether the host cannot look at values."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _step(k: torch.Tensor, v: torch.Tensor) -> int:
    """The slots from one request's keys to the next's. In a cache, the other heads' keys lie between."""
    requests, heads, length, _ = k.shape
    as_cached = k.is_contiguous() and v.is_contiguous() and not torch.compiler.is_compiling()
    return heads * length if requests > 1 and as_cached else length


def _slots(x: torch.Tensor, step: int) -> torch.Tensor:
    """`[slots, H, size]`, in which request b begins at slot `b * step`. A cache's keys are not copied."""
    requests, heads, length, size = x.shape
    if step != length:
        return x.as_strided(((requests - 1) * step + length, heads, size), (size, length * size, 1))
    rows = x.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _batch(requests: int, q_len: int, kv_len: int, step: int, **rule: torch.Tensor) -> pagefill.Batch:
    (tensor,) = rule.values()
    numbers = torch.arange(requests + 1, device=tensor.device)
    starts = (numbers * step).clamp(max=(requests - 1) * step + kv_len)
    return pagefill.Batch.from_varlen(numbers * q_len, starts, **rule)  # type: ignore[arg-type]


def _unmasked(
    requests: int, q_len: int, kv_len: int, step: int, causal: bool, device: torch.device
) -> pagefill.Batch:
    """Causality counts from the first key here, since a static cache has unused room after the last."""
    ranges = torch.zeros(requests, q_len, 2, dtype=torch.int32, device=device)
    ranges[..., 1] = torch.arange(1, q_len + 1, device=device).clamp(max=kv_len) if causal else kv_len
    return _batch(requests, q_len, kv_len, step, key_ranges=ranges.flatten(0, 1))


# Sizes alone decide such a batch, and it has no tensor to be kept on.
_kept_unmasked = functools.lru_cache(maxsize=2)(_unmasked)


def _kept_masked(
    mask: torch.Tensor, sizes: tuple[int, int, int, int], frozen: bool
) -> tuple[int, pagefill.Batch]:
    if isinstance(mask, LazyMask):
        if mask.floats is None and (seen := mask.seen) is not None:  # which nobody else can write to
            return shared_by_layers(seen, (sizes, frozen), lambda: _masked(seen, *sizes, frozen))
        mask = as_floats(mask)
    if frozen:
        return _masked(mask, *sizes, frozen)
    # Only its values tell whether any other mask was rewritten: inference mode and numpy count no versions.
    kept: dict[str, Any] = shared_by_layers(require_tensor("attention_mask", mask), sizes, dict)
    if not kept or not torch.equal(kept["values"], mask):
        values = mask.clone()
        kept.update(values=values, result=_masked(values, *sizes, frozen))
    result: tuple[int, pagefill.Batch] = kept["result"]
    return result


def _seen(mask: torch.Tensor, frozen: bool) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return mask.detach()  # another object, so that the batch does not keep its own anchor alive
    accepted = "bools, or floats that are 0 or at most -1e4, since pagefill adds no bias to scores"
    seen = mask == 0
    valid = (seen | (mask <= _HIDDEN)).all()
    if not mask.is_floating_point() or not (frozen or valid):
        raise refusal("attention_mask", shown(mask), f"{accepted}; {WAY_ROUND}")
    if frozen:
        torch._assert_async(valid, f"attention_mask holds a bias; expected {accepted}")
    return seen


def _masked(
    mask: torch.Tensor, requests: int, q_len: int, kv_len: int, step: int, frozen: bool
) -> tuple[int, pagefill.Batch]:
    """The step and the batch. Unless `frozen`, this waits to learn if each row is one range, as is usual."""
    shape = (requests, 1, q_len, kv_len)
    if mask.dim() != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise refusal("attention_mask", shown(mask), f"a mask that broadcasts to {list(shape)}; {WAY_ROUND}")
    seen = _seen(mask, frozen).expand(shape)[:, 0]
    if not frozen:
        flags, keys = seen.view(torch.uint8), torch.arange(kv_len, device=seen.device)
        any_seen, start = flags.max(-1, keepdim=True)
        stop = (kv_len - flags.flip(-1).argmax(-1, keepdim=True)) * any_seen
        if torch.equal((keys >= start) & (keys < stop), seen):
            ranges = torch.cat([start, stop], -1).flatten(0, 1)
            return step, _batch(requests, q_len, kv_len, step, key_ranges=ranges)
    return kv_len, _batch(requests, q_len, kv_len, kv_len, mask=seen.flatten())
