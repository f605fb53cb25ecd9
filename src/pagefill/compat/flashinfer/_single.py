"""FlashInfer's attention for one request, whose keys lie end to end."""

import functools
import math

import torch

import pagefill
from pagefill.compat._shared import peer_names, refuse_given, rename
from pagefill.compat._tokens import multiples
from pagefill.compat.flashinfer._masks import flattened, unpacked
from pagefill.compat.flashinfer._setup import NAMES, Dtype, Result, options_of, out_dtype_of
from pagefill.compat.flashinfer.page import LAYOUTS
from pagefill.errors import PagefillError, error_about, refusal, require_choice, require_tensor, shown
from pagefill.spec.cache import require_elements
from pagefill.spec.scales import Scale


@peer_names(**NAMES, k_cache="k", v_cache="v", q_scale="scale_q")
def single_prefill_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale_q: Scale | None = None,
    scale_k: Scale | None = None,
    scale_v: Scale | None = None,
    o_dtype: Dtype | None = None,
    custom_mask: torch.Tensor | None = None,
    packed_custom_mask: torch.Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
) -> Result:
    """The output for `q` `[T, Hq, D]`; with `return_lse`, also lse `[T, Hq]` in base 2."""
    refuse_given(kv_cache_sf=kv_cache_sf)
    options = options_of(pos_encoding_mode, window_left, causal, sm_scale, logits_soft_cap)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if require_tensor(name, tensor).dim() != 3:
            raise refusal(name, shown(tensor), "three axes: tokens, heads and channels")
    require_elements("q", q)
    if require_choice("kv_layout", kv_layout, LAYOUTS) == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    cu_q, cu_k, mask = multiples(2, len(q), q), multiples(2, len(k), q), None
    if packed_custom_mask is not None:
        mask = unpacked(
            require_tensor("packed_custom_mask", packed_custom_mask, q.device), cu_q[1:].long() * len(k)
        )
    elif custom_mask is not None:
        mask = flattened(torch.atleast_2d(require_tensor("custom_mask", custom_mask)), [len(q)], [len(k)])

    names = {}
    for side, scale, other in (("k", scale_k, k_scale), ("v", scale_v, v_scale)):
        if scale is not None and other is not None:
            raise error_about(f"scale_{side}", f"came with {side}_scale; expected one of them")
        options[f"{side}_scale"] = other if scale is None else scale
        names[f"{side}_scale"] = f"{side}_scale" if scale is None else f"scale_{side}"
    out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=out_dtype_of("o_dtype", o_dtype, q.dtype))
    batch = pagefill.Batch.from_varlen(cu_q, cu_k, mask=mask)
    try:
        result = pagefill.attention(
            q, k, v, batch, q_scale=scale_q, out=out, return_lse=return_lse, **options
        )
    except PagefillError as error:
        rename(error, names)
        raise
    return out if isinstance(result, torch.Tensor) else (out, result[1].div_(math.log(2)))


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)


@peer_names(scale_q="q_scale")
def single_decode_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    """The output for one token's `q` `[Hq, D]`; with `return_lse`, also lse `[Hq]` in base 2."""
    if require_tensor("q", q).dim() != 2:
        raise refusal("q", shown(q), "[heads, head size]")
    result = single_prefill_with_kv_cache(
        q[None], k, v, q_scale, causal=True, kv_layout=kv_layout, pos_encoding_mode=pos_encoding_mode,
        sm_scale=sm_scale, window_left=window_left, logits_soft_cap=logits_soft_cap, return_lse=return_lse,
        k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    return result[0] if isinstance(result, torch.Tensor) else (result[0][0], result[1][0])
