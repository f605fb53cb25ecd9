"""`write_kv`, the public call."""

from collections.abc import Sequence
from typing import Any

import torch

from pagefill.runtime.torch_ops import traced_write
from pagefill.runtime.write import store
from pagefill.spec.call import Cached
from pagefill.spec.memory import type_reader
from pagefill.spec.packed import Packed, unpacked
from pagefill.spec.scales import Scale

_types_of = type_reader(8)


def write_kv(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: Cached,
    v_cache: Cached | None,
    slots: torch.Tensor | Sequence[int],
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    compute_scales: bool = False,
) -> None:
    """Store the first `len(slots)` tokens of `k` and `v` in a cache of any layout.

    Args:
        k: `[tokens, H, D]`, in the cache's dtype, or in 16 or 32 bits for an FP8 cache.
        v: `[tokens, H, Dv]`. None, with `v_cache` None too, where V is a view of K. None for a
            `packed_view` too, into which `k` is quantised.
        k_cache: As for `attention`.
        v_cache: As for `attention`.
        slots: Each token's slot, `page * S + row`. A negative one is skipped.
        k_scale: As for `attention`. `k / k_scale` is stored, saturated to the dtype's finite range.
        v_scale: Likewise.
        compute_scales: For an FP8 cache: first fill the written slots of `k_scale` and `v_scale`, fp32
            `[P, S, H]`, so that each head of each token uses the dtype's whole range.
    """
    k_data: Any
    v_data: Any
    k_data, v_data, cache_format = k_cache, v_cache, ""
    if isinstance(k_cache, Packed):
        (k_data, cache_format), v_data = unpacked(k_cache, v_cache, may_lack_v=True), None
    if not torch.compiler.is_compiling() and (
        types := _types_of(k_scale, v_scale, compute_scales, k, v, k_data, v_data, slots)
    ):
        store(k, v, k_data, v_data, slots, k_scale, v_scale, compute_scales, cache_format, types)
    else:
        traced_write(k, v, k_data, v_data, slots, k_scale, v_scale, compute_scales, cache_format)
