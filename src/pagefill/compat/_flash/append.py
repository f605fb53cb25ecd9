"""The new keys and values of `flash_attn_with_kvcache`, and the slots that they go to."""

from typing import NamedTuple

import torch

import pagefill
from pagefill.compat._flash.keys import Paged, Rectangular
from pagefill.compat._flash.rotary import Rotary
from pagefill.compat._flash.rows import Rows, rows_like, rows_of
from pagefill.compat._tokens import is_checked, multiples, require_slots
from pagefill.errors import error_about, refusal, require_tensor, shown
from pagefill.spec.cache import describe_cache


class New(NamedTuple):
    k: Rows
    v: torch.Tensor
    rotary: Rotary | None


def new_tokens(
    k: torch.Tensor | None, v: torch.Tensor | None, bounds: torch.Tensor | None, rotary: Rotary
) -> New | None:
    """Without `k` and `v` the bounds are not read: engines pass those of all their keys."""
    rotates = rotary.cos is not None or rotary.sin is not None
    if rotary.cos is None and rotates:
        raise error_about("rotary_sin", "came without rotary_cos; expected both")
    if k is None and v is None:
        if rotates:
            raise error_about("rotary_cos", "came without k and v; expected new tokens to rotate")
        return None
    keys = rows_of("k", k, "cu_seqlens_k_new", bounds)  # type: ignore[arg-type]
    return New(keys, rows_like("v", v, "k", k), rotary if rotates else None)  # type: ignore[arg-type]


def check_new(k: Rows, keys: Paged | Rectangular, device: torch.device) -> None:
    lens = require_tensor("kv_lens", keys.lengths(), device)
    for name, tensor in (("k", k.values), ("cu_seqlens_k_new", k.bounds), ("block_table", keys.pages())):
        require_tensor(name, tensor, device)
    if len(k.bounds) != len(lens) + 1:
        raise refusal("k", f"for {len(k.bounds) - 1} requests", f"the {len(lens)} of q")
    if is_checked(lens) and not _in_order(k):
        accepted = f"rising bounds within k's {len(k.values)} tokens"
        raise refusal("cu_seqlens_k_new", shown(k.bounds.tolist()), accepted)


def _in_order(k: Rows) -> torch.Tensor:
    return (k.bounds.diff() >= 0).all() & (k.bounds >= 0).all() & (k.bounds <= len(k.values)).all()


def make_room(k: Rows, keys: Paged | Rectangular) -> torch.Tensor:
    """Count the new tokens in `keys.lens`, and return their slots."""
    cached, table = keys.lengths(), keys.pages()
    lens = torch.where(_in_order(k) & (cached >= 0), cached + k.bounds.diff(), cached.clamp(max=-1))
    keys.lens = lens
    # A batch's bounds start at 0, so the first request also takes any rows before its own, which are dropped.
    batch = pagefill.Batch.from_block_table(torch.nn.functional.pad(k.bounds[1:], (1, 0)), table, lens)
    slots = batch.slots(len(k.values), describe_cache(keys.k, keys.v).page_size)
    return slots.where(multiples(len(slots), 1, slots) >= k.bounds[0], -1)


def check_room(k: Rows, slots: torch.Tensor, k_cache: torch.Tensor) -> None:
    """`attention` checks only the pages that some query sees."""
    if is_checked(slots):
        first, stop = int(k.bounds[0]), int(k.bounds[-1])
        require_slots("block_table", slots[first:stop], first, k_cache.shape[:2].numel())
