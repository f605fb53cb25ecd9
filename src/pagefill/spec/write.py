"""Checks the arguments of `write_kv`. Nothing here reads a tensor's contents or address."""

import torch

from pagefill.errors import PagefillError, error_about, refusal, require_flag, require_tensor, shown
from pagefill.spec.cache import FP8, Cache, dtype_name, require_elements
from pagefill.spec.call import describe_pool, require_storable
from pagefill.spec.limits import check_rows
from pagefill.spec.scales import Scale, Written, check_scale
from pagefill.spec.table import as_integers


def describe_write(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor,
    k_scale: Scale | None,
    v_scale: Scale | None,
    compute: bool,
    cache_format: str = "",
) -> tuple[Cache, Written, Written | None]:
    as_integers("slots", slots, ["tokens"])
    cache = describe_pool(k_cache, v_cache, None, cache_format)
    for name, value in {
        "v": v,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "compute_scales": require_flag("compute_scales", compute) or None,
    }.items():
        if cache_format and value is not None:
            raise error_about(
                name, "cannot go with a packed_view, whose V is part of K and has its own scales"
            )
    check_rows("slots", slots.shape[0], cache.heads, cache.head_size)
    if not slots.is_cpu:
        require_tensor("slots", slots, k_cache.device)
    if compute and cache.dtype not in FP8:
        raise refusal("k_cache", dtype_name(cache.dtype), "an FP8 dtype, with compute_scales=True")
    k_side = _side("k", Written(k, k_cache, k_scale), cache, cache.head_size, slots, compute)
    if v is not None and v_cache is not None:
        v_side = _side("v", Written(v, v_cache, v_scale), cache, cache.value_size, slots, compute)
        return cache, k_side, v_side
    if v is not None or v_cache is not None or v_scale is not None:
        raise PagefillError("Only some of v, v_cache and v_scale are None; expected v with v_cache, or none")
    return cache, k_side, None


def _side(name: str, given: Written, cache: Cache, size: int, slots: torch.Tensor, compute: bool) -> Written:
    new, target, scale = given
    require_tensor(name, new, target.device)
    if new.dim() != 3 or new.shape[1] != cache.heads or new.shape[2] != size or new.shape[0] < slots.shape[0]:
        raise refusal(name, shown(new), f"[tokens, {cache.heads}, {size}], with a token for each of slots")
    require_elements(name, new)
    require_storable(name, new.dtype, cache)
    if scale is None and not compute:
        return given
    if new.dtype in FP8:
        raise refusal(name, dtype_name(new.dtype), "16 or 32 bits, to be scaled; FP8 is stored as it is")

    shape = (cache.pages, cache.page_size, cache.heads)
    if compute and not (
        isinstance(scale, torch.Tensor) and (scale.dtype, scale.shape) == (torch.float32, shape)
    ):
        raise refusal(
            f"{name}_scale", shown(scale), f"float32 of shape {list(shape)}, for compute_scales to fill"
        )
    if compute:
        return Written(new, target, require_tensor(f"{name}_scale", scale, target.device))
    scale = check_scale(f"{name}_scale", scale, shape, target.device)
    if not isinstance(scale, torch.Tensor) and not 2.0**-126 <= abs(scale) <= 2.0**127:
        raise refusal(f"{name}_scale", scale, "a number that float32 can divide by")
    return Written(new, target, scale)
