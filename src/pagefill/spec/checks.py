"""Checks the arguments of `attention`. Nothing here reads a tensor's contents or address."""

from typing import NamedTuple, cast

import torch

from pagefill.errors import refusal, require_choice, require_flag, require_number, require_tensor, shown
from pagefill.spec import limits
from pagefill.spec.batch import Batch
from pagefill.spec.cache import FP8, VECTOR_BYTES, WIDE, Cache, describe_cache, dtype_name, require_elements
from pagefill.spec.masking import describe_masking
from pagefill.spec.problem import Problem
from pagefill.spec.scales import Scale, cache_scale, query_scale
from pagefill.spec.table import Table, named_tensors

BACKENDS = ("hopper", "triton", "cpu")
"""In order of preference."""
PATHS = ("auto", "direct", "gather")


class Keywords(NamedTuple):
    """The keywords of `attention`, as they came."""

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
    out: torch.Tensor | None
    return_lse: bool
    invariant: bool
    backend: str
    path: str


class Numbers(NamedTuple):
    """The keywords that are numbers, with defaults filled in. A scale that is a tensor is None."""

    scale: float
    softcap: float
    q_scale: float | None
    k_scale: float | None
    v_scale: float | None


def is_traced(tensor: object) -> bool:
    """Whether a call must go through the operators, because its tensors may be stand-ins."""
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor


def on_device(scale: Scale | None, like: object) -> Scale | None:
    """A trace cannot read a one-element scale on the host as a number, so it copies it to `like`'s GPU."""
    if not isinstance(scale, torch.Tensor) or not isinstance(like, torch.Tensor):
        return scale
    if scale.is_cpu and not like.is_cpu and scale.numel() == 1:
        return cast(torch.Tensor, torch.ops.pagefill.upload(scale, like.device))
    return scale


def split_scale(scale: Scale | None) -> tuple[torch.Tensor | None, float | None]:
    """A scale as operators take it."""
    return (scale, None) if scale is None or isinstance(scale, torch.Tensor) else (None, float(scale))


def table_of(batch: Batch) -> Table:
    if not isinstance(batch, Batch):
        raise refusal("batch", shown(batch), "a pagefill.Batch")
    return batch._table


def describe_call(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, table: Table, given: Keywords
) -> tuple[Problem, Numbers]:
    """Check all but `check_batch`'s part. The problem's alignments are the best, for want of addresses."""
    require_tensor("q", q)
    if q.dim() != 3:
        raise refusal("q", shown(q), "[tokens, heads, head size]")
    require_elements("q", q)
    require_tensor("k_cache", k_cache, q.device)
    cache = describe_pool(k_cache, require_tensor("v_cache", v_cache), table)
    _check_query(q, cache)
    require_flag("return_lse", given.return_lse)
    require_choice("backend", given.backend, ("auto", *BACKENDS))
    require_choice("path", given.path, PATHS)
    heads = q.shape[1]
    _check_by_head("sink_logits", given.sink_logits, q.device, [(heads,)])
    _check_by_head("alibi_slopes", given.alibi_slopes, q.device, [(heads,), (table.requests, heads)])

    q_scale, q_kind = query_scale(given.q_scale, q)
    k_scale, k_kind = cache_scale("k_scale", given.k_scale, cache, q.device)
    v_scale, v_kind = cache_scale("v_scale", given.v_scale, cache, q.device)
    numbers = Numbers(
        int(cache.head_size) ** -0.5 if given.scale is None else require_number("scale", given.scale),
        check_softcap(given.softcap),
        *(None if isinstance(value, torch.Tensor) else value for value in (q_scale, k_scale, v_scale)),
    )
    factor = numbers.scale
    for number in (numbers.q_scale, numbers.k_scale):
        factor *= 1.0 if number is None else number
    limits.check_factor(factor)

    problem = Problem(
        device=q.device,
        q_dtype=q.dtype,
        out_dtype=out_dtype(given.out, q, cache.value_size),
        q_heads=heads,
        cache=cache,
        alignment=VECTOR_BYTES,
        out_alignment=VECTOR_BYTES,
        form=table.form,
        run=table.run,
        rule=table.rule,
        masking=describe_masking(given.causal, given.window, given.sink_tokens, table.rule),
        capped=numbers.softcap > 0,
        alibi=given.alibi_slopes is not None,
        sink_logits=given.sink_logits is not None,
        q_scale=q_kind,
        k_scale=k_kind,
        v_scale=v_kind,
        positive=factor > 2.0**-100,
        invariant=require_flag("invariant", given.invariant),
    )
    return problem, numbers


def describe_pool(k_cache: torch.Tensor, v_cache: torch.Tensor | None, table: Table | None) -> Cache:
    """Check a cache that kernels are to address, through `table` if there is one."""
    cache = describe_cache(k_cache, v_cache)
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


def check_softcap(softcap: float | None) -> float:
    cap = 0.0 if softcap is None else require_number("softcap", softcap)
    if cap != 0 and not 1 / limits.MAX_SOFTCAP <= cap <= limits.MAX_SOFTCAP:
        raise refusal("softcap", softcap, "a number from 2^-32 to 2^32, or None or 0 for no cap")
    return cap


def out_dtype(out: torch.Tensor | None, q: torch.Tensor, value_size: int) -> torch.dtype:
    """Check `out`, if given, and return the result's dtype."""
    accepted = WIDE if q.dtype in FP8 else (q.dtype,)
    if out is None:
        return accepted[0]
    require_tensor("out", out, q.device)
    shape = (q.shape[0], q.shape[1], value_size)
    if out.shape != shape or out.dtype not in accepted:
        raise refusal("out", shown(out), f"{' or '.join(map(dtype_name, accepted))} of shape {list(shape)}")
    require_elements("out", out)
    return out.dtype


def _check_query(q: torch.Tensor, cache: Cache) -> None:
    if q.shape[2] != cache.head_size:
        raise refusal("q", shown(q), f"the head size of k_cache, {cache.head_size}")
    if q.shape[1] == 0 or q.shape[1] % cache.heads:
        raise refusal("q", shown(q), f"a head count that is a multiple of k_cache's {cache.heads}")
    require_storable("q", q.dtype, cache)


def require_storable(name: str, dtype: torch.dtype, cache: Cache) -> None:
    if dtype != cache.dtype and not (dtype in WIDE and cache.dtype in FP8):
        accepted = f"the dtype of k_cache, {dtype_name(cache.dtype)}, or 16 or 32 bits over an FP8 cache"
        raise refusal(name, dtype_name(dtype), accepted)


def _check_by_head(
    name: str, value: torch.Tensor | None, device: torch.device, shapes: list[tuple[int, ...]]
) -> None:
    if value is None:
        return
    require_tensor(name, value, device)
    if not value.is_floating_point() or not any(len(s) == value.dim() and value.shape == s for s in shapes):
        accepted = " or ".join(str(list(shape)) for shape in shapes)
        raise refusal(name, shown(value), f"a float tensor of shape {accepted}")
