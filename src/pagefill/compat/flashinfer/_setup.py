"""A plan's options, and running a batch with them in FlashInfer's conventions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.compat._shared import plain
from pagefill.errors import (
    error_about,
    refusal,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_tensor,
    shown,
)
from pagefill.spec.cache import FP8, WIDE, dtype_name
from pagefill.spec.memory import require_writable
from pagefill.spec.scales import Scale

NAMES = {
    "cu_seqlens_q": "qo_indptr",
    "mask": "custom_mask",
    "softcap": "logits_soft_cap",
    "scale": "sm_scale",
}
Dtype = str | torch.dtype
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Operand(NamedTuple):
    """What a plan promises of q, K or V: the dtype, and the sizes of the last axes."""

    dtype: torch.dtype
    sizes: tuple[int, ...]


class Setup(NamedTuple):
    operands: tuple[Operand, Operand, Operand]
    out_dtype: torch.dtype
    options: dict[str, Any]
    """Keywords of `attention`."""


def options_of(
    pos_encoding_mode: str,
    window_left: int,
    causal: bool,
    sm_scale: float | None,
    logits_soft_cap: float | None,
) -> dict[str, Any]:
    require_choice("pos_encoding_mode", pos_encoding_mode, ["NONE"])
    cap = 0.0 if logits_soft_cap is None else require_number("logits_soft_cap", plain(logits_soft_cap))
    if cap < 0:
        raise refusal("logits_soft_cap", cap, "a positive number, or None or 0 for no cap")
    return {
        "causal": require_flag("causal", plain(causal)),
        "scale": None if sm_scale is None else require_number("sm_scale", plain(sm_scale)),
        "softcap": cap,
        "window": _window(window_left),
    }


def _window(window_left: int) -> tuple[int, int]:
    return require_integer("window_left", plain(window_left), -1), -1


def setup_of(
    sizes: tuple[int, int, int, int | None],
    page: tuple[int, ...],
    dtypes: tuple[Dtype, Dtype | None, Dtype | None],
    options: dict[str, Any],
    invariant: bool,
) -> Setup:
    """Check a plan's sizes and dtypes. `page` holds the page size, if there is one."""
    q_heads, heads, size, value_size = (
        require_integer(name, sizes[2] if name == "head_dim_vo" and value is None else value, 1)
        for name, value in zip(
            ("num_qo_heads", "num_kv_heads", "head_dim_qk", "head_dim_vo"), sizes, strict=True
        )
    )
    if q_heads % heads:
        raise refusal("num_qo_heads", q_heads, f"a multiple of num_kv_heads, {heads}")
    q = dtype_of("q_data_type", dtypes[0])
    kv = q if dtypes[1] is None else dtype_of("kv_data_type", dtypes[1])
    operands = (
        Operand(q, (q_heads, size)),
        Operand(kv, (*page, heads, size)),
        Operand(kv, (*page, heads, value_size)),
    )
    return Setup(operands, out_dtype_of("o_data_type", dtypes[2], q), options | {"invariant": invariant})


def out_dtype_of(name: str, value: Dtype | None, q: torch.dtype) -> torch.dtype:
    out, accepted = q if value is None else dtype_of(name, value), WIDE if q in FP8 else (q,)
    if out not in accepted:
        raise refusal(name, dtype_name(out), " or ".join(map(dtype_name, accepted)))
    return out


def dtype_of(name: str, value: Dtype) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in WIDE + FP8:
        raise refusal(name, shown(value), f"one of {', '.join(map(dtype_name, WIDE + FP8))}")
    return dtype


def scales_of(args: tuple[Scale | None, ...], *keywords: Scale | None) -> dict[str, Any]:
    """The scales of q, K and V, which `run` takes by position too."""
    scales = dict(zip(("q_scale", "k_scale", "v_scale"), keywords, strict=True))
    if args:
        if len(args) != 3:
            raise error_about("args", f"are {len(args)} values; expected the scales of q, K and V, or none")
        for name, scale in zip(scales, args, strict=True):
            if scale is not None and scales[name] is not None:
                raise error_about(name, "came by position and by keyword; expected one of them")
            scales[name] = scales[name] if scale is None else scale
    return scales


def run_batch(
    batch: pagefill.Batch,
    setup: Setup,
    tensors: Mapping[str, torch.Tensor],
    out: torch.Tensor | None,
    lse: torch.Tensor | None,
    return_lse: bool,
    lse_base: str,
    lse_layout: str,
    window_left: int | None,
    **options: Any,
) -> Result:
    """`tensors` are q, K and V, by their names in a refusal."""
    for (name, tensor), (dtype, sizes) in zip(tensors.items(), setup.operands, strict=True):
        if require_tensor(name, tensor).dtype != dtype or tensor.shape[1:] != sizes:
            raise refusal(name, shown(tensor), f"{dtype_name(dtype)} rows of {list(sizes)}, as planned")
    q, k, v = tensors.values()
    require_choice("lse_base", lse_base, ("log2", "ln"))
    heads_first = require_choice("lse_layout", lse_layout, ("NH", "HN")) == "HN"
    lse_shape = (q.shape[1], q.shape[0]) if heads_first else (q.shape[0], q.shape[1])
    if lse is not None and (require_tensor("lse", lse, q.device).shape, lse.dtype) != (
        lse_shape,
        torch.float32,
    ):
        raise refusal("lse", shown(lse), f"float32 of shape {list(lse_shape)}")
    if out is None:
        out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=setup.out_dtype)
    if lse is not None:
        require_writable("lse", lse, {**tensors, "out": require_tensor("out", out)})

    wants_lse = require_flag("return_lse", return_lse) or lse is not None
    options |= setup.options
    if window_left is not None:
        options["window"] = _window(window_left)
    result = pagefill.attention(q, k, v, batch, out=out, return_lse=wants_lse, **options)
    if isinstance(result, torch.Tensor):
        return result
    lse = q.new_empty(lse_shape, dtype=torch.float32) if lse is None else lse
    factor = 1 / math.log(2) if lse_base == "log2" else 1.0
    torch.mul(result[1].t() if heads_first else result[1], factor, out=lse)
    return (out, lse) if return_lse else out
