"""Checks the arguments of `attention`. Nothing here reads a tensor's contents or address."""

from collections.abc import Sequence
from typing import Any

import torch

from pagefill.errors import error_about, refusal, require_tensor, shown
from pagefill.spec import limits
from pagefill.spec.batch import Batch
from pagefill.spec.cache import FP8, VECTOR_BYTES, WIDE, Cache, describe_cache, dtype_name, require_elements
from pagefill.spec.masking import FAR, describe_masking
from pagefill.spec.option_kinds import Sizes
from pagefill.spec.options import KINDS, MAX_FACTOR, Options, features_of, score_factor
from pagefill.spec.packed import Packed, unpacked
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table, named_tensors


def table_of(batch: Batch) -> Table:
    if not isinstance(batch, Batch):
        raise refusal("batch", shown(batch), "a pagefill.Batch")
    return batch._table


Queries = torch.Tensor | Sequence[torch.Tensor]
Cached = torch.Tensor | Packed


def as_plain_tensors(q: Any, k_cache: Any, v_cache: Any) -> tuple[Any, Any, Any, Any, str]:
    """`q` or its first part, the caches or their bytes, and the options `q_rest` and `cache_format`."""
    q_rest, cache_format = None, ""
    if isinstance(q, (tuple, list)):
        if len(q) != 2 or not (isinstance(q[0], torch.Tensor) and isinstance(q[1], torch.Tensor)):
            raise refusal("q", f"a sequence of {len(q)}, or not of tensors", "a tensor, or a pair of tensors")
        q, q_rest = q
    if isinstance(k_cache, Packed):
        k_cache, cache_format = unpacked(k_cache, v_cache)
        v_cache = k_cache
    return q, k_cache, v_cache, q_rest, cache_format


def describe_call(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    table: Table,
    given: Options,
    out: torch.Tensor | None,
) -> tuple[Problem, Options]:
    """Check all but `check_batch`'s part. The problem's alignments are the best, for want of addresses."""
    require_tensor("q", q)
    if q.dim() != 3:
        raise refusal("q", shown(q), "[tokens, heads, head size]")
    require_elements("q", q)
    require_tensor("k_cache", k_cache, q.device)
    is_indexed = given.key_indices is not None
    cache = describe_pool(
        k_cache, require_tensor("v_cache", v_cache), None if is_indexed else table, given.cache_format
    )
    _check_query(q, given.q_rest, k_cache, cache)
    for name in ("k_scale", "v_scale"):
        if cache.packed is not None and getattr(given, name) is not None:
            raise error_about(name, "cannot go with a packed_view, whose tokens hold their own scales")

    sizes = Sizes(q.device, q.shape[0], q.shape[1], table.requests, cache)
    options = Options(*[kind.check(name, getattr(given, name), sizes) for name, kind in KINDS.items()])
    if abs(score_factor(options)) > MAX_FACTOR:
        raise refusal("scale * q_scale * k_scale", score_factor(options), "at most 2^64 in size")
    if options.mixed_precision and options.invariant:
        raise error_about("mixed_precision", "cannot go with invariant=True: its rounding follows the batch")
    key_count = None if options.key_indices is None else _check_indexed(options, table)
    masking = describe_masking(
        options.causal and not is_indexed, options.window, options.sink_tokens, table.rule
    )
    # A batch's rule takes the place of causality, so it leaves that switch off.
    options = options._replace(
        causal=masking.causal or table.rule != "none" or is_indexed,
        window=(masking.left, masking.right),
        sink_tokens=masking.sink_tokens,
    )
    problem = Problem(
        device=q.device,
        q_dtype=q.dtype,
        out_dtype=_out_dtype(out, q, cache.value_size),
        q_heads=q.shape[1],
        cache=cache,
        alignment=VECTOR_BYTES,
        out_alignment=VECTOR_BYTES,
        form="token_table" if is_indexed else table.form,
        run=1 if is_indexed else table.run,
        rule=table.rule,
        masking=masking,
        features=features_of(options, sizes),
        key_count=key_count,
    )
    return problem, options


def _check_indexed(options: Options, table: Table) -> int:
    """Returns the count of keys."""
    assert options.key_indices is not None
    needs_positions = {
        "window": options.window[0] < FAR or options.window[1] < FAR,
        "sink_tokens": options.sink_tokens > 0,
        "alibi_slopes": options.alibi_slopes is not None,
        table.rule: table.rule != "none",
    }
    for name, is_given in needs_positions.items():
        if is_given:
            raise error_about(name, "cannot go with key_indices, whose keys have no positions")
    if options.path == "gather":
        raise refusal("path", "'gather'", "'auto' or 'direct' with key_indices, which are read in place")
    limits.check_key_count(options.key_indices.shape[-1])
    return options.key_indices.shape[-1]


def describe_pool(
    k_cache: torch.Tensor, v_cache: torch.Tensor | None, table: Table | None, cache_format: str = ""
) -> Cache:
    """Check a cache that kernels are to address, through `table` if there is one."""
    cache = describe_cache(k_cache, v_cache, cache_format)
    limits.check_pool(cache)
    if table is not None and table.form == "varlen" and cache.layout != "slots":
        raise refusal("k_cache", shown(k_cache), "[tokens, H, D], for a batch made by from_varlen")
    return cache


def check_batch(table: Table, tokens: int, problem: Problem) -> None:
    """The checks that change from batch to batch."""
    limits.check_rows("q", tokens, problem.q_heads, problem.cache.head_size)
    if table.rule == "key_ranges" and table.rule_data is not None and table.rule_data.shape[0] != tokens:
        raise refusal("key_ranges", shown(table.rule_data), f"[{tokens}, 2], a row for each token of q")
    check_table_tensors(table, problem.device)


def check_table_tensors(table: Table, device: torch.device) -> None:
    limits.check_table_sizes(table)
    for name, tensor in named_tensors(table):
        if not tensor.is_cpu and tensor.device != device:
            raise refusal(name, f"on {tensor.device}", f"a tensor on the host, or with the cache on {device}")


def _out_dtype(out: torch.Tensor | None, q: torch.Tensor, value_size: int) -> torch.dtype:
    """Check `out`, if given, and return the result's dtype."""
    accepted = WIDE if q.dtype in FP8 else (q.dtype,) if q.itemsize == 4 else (q.dtype, torch.float32)
    if out is None:
        return accepted[0]
    require_tensor("out", out, q.device)
    shape = (q.shape[0], q.shape[1], value_size)
    if out.shape != shape or out.dtype not in accepted:
        raise refusal("out", shown(out), f"{' or '.join(map(dtype_name, accepted))} of shape {list(shape)}")
    require_elements("out", out)
    return out.dtype


def _check_query(q: torch.Tensor, rest: torch.Tensor | None, k_cache: torch.Tensor, cache: Cache) -> None:
    if rest is not None:
        require_tensor("q[1]", rest, q.device)
        size = cache.head_size - q.shape[2]
        if not 0 < size < cache.head_size:
            raise refusal(
                "q[0]", shown(q), f"some, but not all, of the head size of k_cache, {cache.head_size}"
            )
        if rest.dim() != 3 or rest.shape != (q.shape[0], q.shape[1], size) or rest.dtype != q.dtype:
            accepted = f"{dtype_name(q.dtype)} of shape {[*q.shape[:2], size]}, to go with q[0] and k_cache"
            raise refusal("q[1]", shown(rest), accepted)
        require_elements("q[1]", rest)
    elif q.shape[2] != cache.head_size:
        raise refusal("q", shown(q), f"the head size of k_cache, {cache.head_size}")
    if q.shape[1] == 0 or q.shape[1] % cache.heads:
        if cache.layout == "paged" and cache.page_size <= q.shape[1] and q.shape[1] % cache.page_size == 0:
            found = f"{shown(k_cache)}, whose {cache.heads} heads do not divide q's {q.shape[1]}"
            raise refusal("k_cache", found, "[P, S, H, D]; for [P, H, S, D], pass its .transpose(1, 2)")
        raise refusal("q", shown(q), f"a head count that is a multiple of k_cache's {cache.heads}")
    require_storable("q", q.dtype, cache)


def require_storable(name: str, dtype: torch.dtype, cache: Cache) -> None:
    if cache.packed is not None and dtype not in (torch.bfloat16, torch.float32):
        raise refusal(name, dtype_name(dtype), "bfloat16 or float32, for a packed_view")
    if dtype != cache.dtype and not (dtype in WIDE and cache.dtype in FP8):
        accepted = f"the dtype of k_cache, {dtype_name(cache.dtype)}, or 16 or 32 bits over an FP8 cache"
        raise refusal(name, dtype_name(dtype), accepted)
