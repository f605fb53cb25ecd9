"""`write_kv`, the public call."""

from collections.abc import Sequence

import torch

from pagefill.runtime.write import describe_write, store
from pagefill.spec.checks import is_traced, on_device, split_scale
from pagefill.spec.scales import Scale
from pagefill.spec.table import as_integers


def write_kv(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor | Sequence[int],
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    compute_scales: bool = False,
) -> None:
    """Store the first `len(slots)` tokens of `k` and `v` in a cache of any layout.

    Args:
        k: `[tokens, H, D]`, in the cache's dtype, or in 16 or 32 bits for an FP8 cache.
        v: `[tokens, H, Dv]`. None, with `v_cache` None too, where V is a view of K.
        k_cache: As for `attention`.
        v_cache: As for `attention`.
        slots: Each token's slot, `page * S + row`. A negative one is skipped.
        k_scale: As for `attention`. `k / k_scale` is stored, saturated to the dtype's finite range.
        v_scale: Likewise.
        compute_scales: For an FP8 cache: first fill the written slots of `k_scale` and `v_scale`, fp32
            `[P, S, H]`, so that each head of each token uses the dtype's whole range.
    """
    slots = as_integers("slots", slots, ["tokens"])
    if not is_traced(k_cache):
        return store(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute_scales)
    k_scale, v_scale = on_device(k_scale, k_cache), on_device(v_scale, k_cache)
    describe_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute_scales)
    (k_tensor, k_number), (v_tensor, v_number) = split_scale(k_scale), split_scale(v_scale)
    torch.ops.pagefill.write_kv(
        k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, k_number=k_number, v_number=v_number,
        k_scale=None if compute_scales else k_tensor, v_scale=None if compute_scales else v_tensor,
        k_computed=k_tensor if compute_scales else None, v_computed=v_tensor if compute_scales else None,
    )  # fmt: skip
    return None
