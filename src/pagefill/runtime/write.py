"""Checks and runs a `write_kv` call."""

import torch

from pagefill import env
from pagefill.errors import PagefillError, refusal, require_flag, require_tensor, shown
from pagefill.jit.streams import current_place, is_capturing, made_current
from pagefill.runtime.batch_state import refuse_capture, upload
from pagefill.runtime.gather_indices import kernels_for
from pagefill.spec.cache import FP8, Cache, dtype_name, require_elements
from pagefill.spec.checks import describe_pool, require_storable
from pagefill.spec.limits import check_rows
from pagefill.spec.memory import require_writable
from pagefill.spec.scales import Scale, Written, cache_scale


def store(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor,
    k_scale: Scale | None,
    v_scale: Scale | None,
    compute_scales: bool,
) -> None:
    """`write_kv` on real tensors."""
    cache, k_side, v_side = describe_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, compute_scales)
    device = k_cache.device
    kernels = kernels_for(device)
    tensors = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    for name in ("k_cache", "v_cache", "k_scale", "v_scale")[: 4 if compute_scales else 2]:
        if isinstance(target := tensors.pop(name), torch.Tensor):
            require_writable(name, target, tensors)
    if slots.shape[0] == 0:
        return
    with made_current(device):
        place = current_place(device)
        if slots.is_cpu or (env.checks_tables() and not is_capturing(place)):
            _check_slots(slots, cache)
        if slots.device != device:
            refuse_capture("slots", place)
            slots = upload(slots, device)
        kernels.write(cache, k_side, v_side, slots, compute_scales)


def describe_write(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor,
    k_scale: Scale | None,
    v_scale: Scale | None,
    compute: bool,
) -> tuple[Cache, Written, Written | None]:
    cache = describe_pool(k_cache, v_cache, None)
    check_rows("slots", slots.shape[0], cache.heads, cache.head_size)
    if not slots.is_cpu:
        require_tensor("slots", slots, k_cache.device)
    if require_flag("compute_scales", compute) and cache.dtype not in FP8:
        raise refusal("k_cache", dtype_name(cache.dtype), "an FP8 dtype, with compute_scales=True")
    k_side = _side("k", Written(k, k_cache, k_scale), cache, cache.head_size, slots, compute)
    if v is not None and v_cache is not None:
        return (
            cache,
            k_side,
            _side("v", Written(v, v_cache, v_scale), cache, cache.value_size, slots, compute),
        )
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
    scale, _ = cache_scale(f"{name}_scale", scale, cache, target.device)
    if not isinstance(scale, torch.Tensor) and not 2.0**-126 <= abs(scale) <= 2.0**127:
        raise refusal(f"{name}_scale", scale, "a number that float32 can divide by")
    return Written(new, target, scale)


def _check_slots(slots: torch.Tensor, cache: Cache) -> None:
    if int(slots.max()) >= cache.slots:
        token = int((slots >= cache.slots).nonzero()[0])
        accepted = f"one of the cache's {cache.slots} slots, or a negative number to skip the token"
        raise refusal(f"slots[{token}]", int(slots[token]), accepted)
