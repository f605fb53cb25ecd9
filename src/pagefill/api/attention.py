"""`attention`, the public call."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from pagefill.errors import require_flag
from pagefill.runtime.dispatch import attend
from pagefill.runtime.torch_ops import traced_attention
from pagefill.spec.batch import Batch
from pagefill.spec.call import Cached, Queries, as_plain_tensors, table_of
from pagefill.spec.memory import type_reader
from pagefill.spec.options import Options
from pagefill.spec.scales import Scale

_types_of = type_reader(len(Options._fields) + 4)


class _Keywords(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: tuple[int, int] | None
    sink_tokens: int
    softcap: float | None
    sink_logits: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    key_indices: torch.Tensor | None
    out: torch.Tensor | None
    invariant: bool
    mixed_precision: bool
    backend: str
    path: str


@overload
def attention(
    q: Queries,
    k_cache: Cached,
    v_cache: Cached,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> torch.Tensor: ...
@overload
def attention(
    q: Queries,
    k_cache: Cached,
    v_cache: Cached,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def attention(
    q: Queries,
    k_cache: Cached,
    v_cache: Cached,
    batch: Batch,
    *,
    return_lse: bool,
    **options: Unpack[_Keywords],
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    q: Queries,
    k_cache: Cached,
    v_cache: Cached,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    sink_tokens: int = 0,
    softcap: float | None = None,
    sink_logits: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    key_indices: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
    mixed_precision: bool = False,
    backend: str = "auto",
    path: str = "auto",
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of each request's new tokens over its cached keys, which include the new tokens' own.

    Query i of a request sits at `p = kv_len - q_len + i`. A row that sees no key gives 0, with lse -inf.

    Args:
        q: `[T, Hq, D]`. Rows past `cu_seqlens_q[-1]` are padding, and give 0. Or a pair of
            tensors `[T, Hq, *]`, which stand for their concatenation.
        k_cache: `[slots, H, D]`, `[P, S, H, D]` with any outer strides, or vectorized `[P, H, D/x, S, x]`.
            Or the first of a `packed_view`.
        v_cache: Likewise with `Dv`, or vectorized `[P, H, S/x, Dv, x]`.
        batch: The requests. Pass the same one to every layer, so that they share its planning.
        causal: Whether a query sees only keys `j <= p`. A batch's own mask or ranges take its place.
        scale: Multiplies the scores; `D ** -0.5` by default.
        window: `(left, right)`: a query sees only `p - left <= j <= p + right`. -1 is no bound.
        sink_tokens: Keys `j < sink_tokens` are exempt from the window.
        softcap: Scores become `softcap * tanh(score / softcap)`. None or 0 is off.
        sink_logits: `[Hq]`. Each joins its head's softmax, and lse, as a key with no value.
        alibi_slopes: `[Hq]` or `[B, Hq]`. Adds `-slope * |p - j|` to the capped scores.
        q_scale: Real value = stored value * scale. A number, one element, `[Hq]` or `[T, Hq]`.
        k_scale: A number, one element, `[H]`, or rank 3 that broadcasts to `[P, S, H]`.
        v_scale: Likewise.
        key_indices: `[T, K]` or `[T, H, K]`: the slots that each token attends to, in place of the batch's
            table, lengths and `causal`. A negative one is no key.
        out: `[T, Hq, Dv]` to write to. It has q's dtype or fp32; for FP8 q, bf16 (the default) or fp16 too.
        return_lse: Also return the natural log of each softmax's denominator, fp32 `[T, Hq]`.
        invariant: Make a row's bits depend on its own query and keys alone.
        mixed_precision: Permit 8-bit products for a long prompt's distant keys. Not with `invariant`.
        backend: "auto", "hopper", "triton" or "cpu". A forced one runs or is refused.
        path: "auto", "direct" (read pages in place) or "gather" (copy them end to end first).

    Returns:
        `out`, or `(out, lse)`.
    """
    first: Any
    k: Any
    v: Any
    first, k, v, q_rest, cache_format = q, k_cache, v_cache, None, ""
    if type(q) is not torch.Tensor or type(k_cache) is not torch.Tensor:
        first, k, v, q_rest, cache_format = as_plain_tensors(q, k_cache, v_cache)
    values = (
        causal, scale, window, sink_tokens, softcap, sink_logits, alibi_slopes, q_scale, k_scale, v_scale,
        key_indices, invariant, mixed_precision, backend, path, q_rest, cache_format,
    )  # fmt: skip
    if return_lse is not False or not isinstance(batch, Batch):
        table_of(batch)
        require_flag("return_lse", return_lse)
    types = None if torch.compiler.is_compiling() else _types_of(*values, first, k, v, out)
    if types is None or batch._is_wrapped:
        out, lse = traced_attention(first, k, v, batch._table, Options(*values), out, return_lse)
    else:
        given = tuple.__new__(Options, values)  # which is quicker, but cannot be traced
        out, lse = attend(first, k, v, batch, given, out, return_lse, None, types)
    return out if lse is None else (out, lse)
