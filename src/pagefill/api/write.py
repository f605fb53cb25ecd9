"""`write_kv`, the public call."""

from collections.abc import Sequence

import torch

from pagefill.runtime.torch_ops import traced_write
from pagefill.runtime.write import store
from pagefill.spec.memory import eager_types
from pagefill.spec.scales import Scale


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
    if types := eager_types(k_scale, v_scale, compute_scales, k, v, k_cache, v_cache, slots):
        store(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute_scales, types)
    else:
        traced_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute_scales)
