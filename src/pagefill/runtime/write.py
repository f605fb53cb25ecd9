"""Checks and runs a `write_kv` call. Its checks are remembered as `attention`'s are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pagefill import env
from pagefill.errors import refusal
from pagefill.jit.streams import is_capturing, made_current, stream_of
from pagefill.runtime import signature
from pagefill.runtime.batch_state import refuse_capture, upload
from pagefill.runtime.gather_indices import kernels_for
from pagefill.spec import limits, memory
from pagefill.spec.cache import Cache
from pagefill.spec.memory import Types
from pagefill.spec.packed import require_aligned
from pagefill.spec.scales import Scale
from pagefill.spec.table import as_integers
from pagefill.spec.write import describe_write

Tensor = torch.Tensor
_GIVEN: Any = object()


class _Write(NamedTuple):
    cache: Cache
    run: Callable[..., None]
    scales: list[Scale | None]
    """K's and V's, checked; `_GIVEN` for a tensor."""
    extents: tuple[int, ...]
    """In bytes: from token to token of k or v, one token of either, and where each cache starts and stops."""


_writes: dict[signature.Signature, _Write] = {}


def store(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | Sequence[int],
    k_scale: Scale | None,
    v_scale: Scale | None,
    compute: bool,
    cache_format: str = "",
    types: Types | None = None,
) -> None:
    """`write_kv` on real tensors. This runs for every layer, and is written for speed.

    `types` are those of `k_scale, v_scale, compute, k, v, k_cache, v_cache, slots`.
    """
    if not isinstance(slots, Tensor):
        slots = as_integers("slots", slots, ["tokens"])
    call = k, v, k_cache, v_cache, slots, k_scale, v_scale, compute, cache_format
    if types is None:
        types = memory.eager_types(k_scale, v_scale, compute, *call[:5])
    cache, run, (k_number, v_number), extents = signature.recall(_writes, _signature, _check, (*call, types))
    stream = stream_of(k.get_device())
    if stream is None:
        with made_current(k.device):
            return store(*call)

    step, token, k_start, k_stop, v_start, v_stop = extents
    tokens = slots.shape[0]
    reach = step * tokens + token
    near = False
    for source in (k, v, k_number is _GIVEN and k_scale, v_number is _GIVEN and v_scale):
        if source is not None and source is not False:
            start = source.data_ptr()  # type: ignore[union-attr]
            stop = start + reach
            near = near or (start < k_stop and k_start < stop) or (start < v_stop and v_start < stop)
    if near or compute:
        _require_own_memory(*call)
    on_host = slots.is_cpu
    if on_host or (env.checks_tables() and not is_capturing(stream) and not slots.is_meta):
        _check_slots(slots, cache)
    if tokens == 0:
        return None
    if on_host and not k.is_cpu:
        refuse_capture("slots", stream)
        slots = upload(slots, k.device)
    v_side = None if v is None else (v, v_cache, _in_fp32(v_scale) if v_number is _GIVEN else v_number)
    return run((k, k_cache, _in_fp32(k_scale) if k_number is _GIVEN else k_number), v_side, slots)


def _in_fp32(scale: Any) -> Any:
    return scale.float() if isinstance(scale, Tensor) and scale.dtype is not torch.float32 else scale


def _check(k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, *rest: Any) -> _Write:
    rest = rest[:-1]
    cache, *given = describe_write(k, v, k_cache, v_cache, *rest)
    _require_own_memory(k, v, k_cache, v_cache, *rest)
    k_side, v_side = (side and side._replace(scale=_in_fp32(side.scale)) for side in given)
    assert k_side is not None
    if cache.packed is not None:
        require_aligned(k_cache)
    sides = [k_side, v_side or k_side]
    step, token = map(max, zip(*(memory.token_extents(side.new) for side in sides), strict=True))
    bounds = [side.cache.data_ptr() + at for side in sides for at in (0, memory.extent(side.cache))]
    run = kernels_for(k.device).writer(cache, k_side, v_side, rest[3])
    scales = [_GIVEN if isinstance(side.scale, Tensor) else side.scale for side in sides]
    return _Write(cache, run, scales, (step, token, *bounds))


def _signature(
    k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, slots: Tensor, *rest: Any
) -> signature.Signature:
    """It holds the caches' addresses, which a layer keeps, and so vouches that they do not overlap."""
    (tokens,) = slots.shape
    return (
        _of_side(k, k_cache, tokens),
        None if v is None and v_cache is None else _of_side(v, v_cache, tokens),
        slots.dtype, slots.device, slots.layout, tokens * k.shape[1] <= limits.MAX_TOKENS or (tokens,),
        rest[3], rest[4], signature.of_values(rest[:3], rest[4], k),
    )  # fmt: skip


def _of_side(new: Any, cache: Any, tokens: int) -> signature.Signature:
    rows, heads, size = new.shape
    return (
        rows >= tokens, rows > 0, heads, size, new.stride(), new.dtype, new.device, new.data_ptr() & 15,
        cache.data_ptr(), cache.shape, cache.stride(), cache.dtype, cache.device,
        torch.is_grad_enabled() and (new.requires_grad or cache.requires_grad),
    )  # fmt: skip


def _require_own_memory(*call: Any) -> None:
    k, v, k_cache, v_cache, _, k_scale, v_scale, compute, _ = call
    tensors = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    for name in ("k_cache", "v_cache", "k_scale", "v_scale")[: 4 if compute else 2]:
        if isinstance(target := tensors.pop(name), Tensor):
            memory.require_writable(name, target, tensors)


def _check_slots(slots: Tensor, cache: Cache) -> None:
    if len(slots) and int(slots.max()) >= cache.slots:
        token = int((slots >= cache.slots).nonzero()[0])
        accepted = f"one of the cache's {cache.slots} slots, or a negative number to skip the token"
        raise refusal(f"slots[{token}]", int(slots[token]), accepted)
