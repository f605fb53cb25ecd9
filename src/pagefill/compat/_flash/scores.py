"""FlashAttention-3's additions to the scores: descales by request, and `qv`."""

from typing import Any

import torch

from pagefill.compat._flash.rows import Rows
from pagefill.compat._tokens import locate
from pagefill.errors import refusal, require_tensor, shown
from pagefill.spec.cache import FP8, describe_cache

Descales = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""Of q, K and V."""


def for_fp8(q: torch.Tensor, k: torch.Tensor, descales: Descales) -> Descales:
    """The engines pass descales with 16-bit tensors too, where their builds do not read them."""
    q_is_fp8, k_is_fp8 = getattr(q, "dtype", None) in FP8, getattr(k, "dtype", None) in FP8
    return (descales[0] if q_is_fp8 else None, *(descales[1:] if k_is_fp8 else (None, None)))


def scales_of(q: Rows, k: torch.Tensor, descales: Descales) -> tuple[dict[str, Any], torch.Tensor | None]:
    """`attention`'s scales, and a factor for its output, from descales by request and KV head.

    Requests may share pages, so a scale that varies by request goes with their queries: K's joins q's, and
    V's is applied to the output.
    """
    require_tensor("k_cache", k, q.values.device)
    heads = k.shape[-2] if k.dim() in (3, 4) and k.shape[-2] else describe_cache(k, None).heads
    shape, (tokens, q_heads, _) = (len(q.bounds) - 1, heads), q.values.shape
    if q_heads % heads:
        raise refusal("q", shown(q.values), f"a head count that is a multiple of k's {heads}")
    scales: dict[str, Any] = {}
    out_scale = owner = None
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None:
            continue
        require_tensor(f"{name}_descale", descale, k.device)
        if descale.shape != shape or not descale.is_floating_point():
            raise refusal(f"{name}_descale", shown(descale), f"floats by request and KV head, {list(shape)}")
        if shape[0] == 0:
            continue
        if shape[0] == 1 or descale.stride(0) == 0:
            factor = descale[0]
            if name != "q":
                scales[f"{name}_scale"] = factor
                continue
        else:
            if owner is None:
                owner = locate(require_tensor("cu_seqlens_q", q.bounds, k.device), tokens)[0]
            factor = descale[owner]
        factor = factor.float()[..., None].expand(*factor.shape, q_heads // heads).flatten(-2)
        if name == "v":
            out_scale = factor[..., None]
        else:
            scales["q_scale"] = factor * scales["q_scale"] if "q_scale" in scales else factor
    return scales, out_scale


def latent(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys that are V's channels and then K's, and V as a view of them: `q . k + qv . v` is then one product.

    Nothing is copied if each row of `k` already follows that of `v`, as in an engine's MLA cache.
    """
    if describe_cache(k, require_tensor("v_cache", v)).layout == "vectorized":
        raise refusal("k_cache", shown(k), "[tokens, H, D] or [P, S, H, D], with qv")
    size = v.shape[-1]
    in_step = all(a == b or n == 1 for a, b, n in zip(k.stride(), v.stride(), k.shape, strict=True))
    one_buffer = k.untyped_storage() is v.untyped_storage()  # a wrapped tensor's has no address
    if one_buffer and in_step and k.storage_offset() == v.storage_offset() + size:
        joined = v.as_strided((*v.shape[:-1], size + k.shape[-1]), v.stride())
    else:
        joined = torch.cat([v, k], -1)
    return joined, joined[..., :size]
