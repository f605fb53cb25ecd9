"""A checked `attention` call, remembered by a signature that is far cheaper to take than the checks are."""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from pagefill.runtime.path_choice import Setting, setting_for
from pagefill.spec import memory
from pagefill.spec.checks import Keywords, Numbers, describe_call
from pagefill.spec.table import Table

MAX_CALLS = 4096
Signature = tuple[object, ...]


class Call(NamedTuple):
    setting: Setting
    numbers: Numbers
    extents: tuple[int, int, int, int, int, int]
    """In bytes: from token to token in q, one token of q, the same two for `out`, all of K, and all of V."""


_calls: dict[Signature, Call] = {}


def checked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: Table, keywords: tuple[Any, ...]
) -> Call:
    """Check a call, or recall that its like has passed. `keywords` are in the order of `Keywords`."""
    signature: Signature | None
    try:
        # No signature shows a tangent.
        signature = _signature(q, k, v, table, keywords) if forward_ad._current_level < 0 else None
        call = _calls.get(signature or ())
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # the checks will say why
        signature = call = None
    if call is None:
        call = _check(q, k, v, table, Keywords._make(keywords))
        if signature is not None:
            if len(_calls) >= MAX_CALLS:
                _calls.clear()
            _calls[signature] = call
    return call


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: Table, given: Keywords) -> Call:
    problem, numbers = describe_call(q, k, v, table, given)
    out, cache = given.out, problem.cache
    if out is None:
        row = cache.value_size * problem.out_dtype.itemsize | problem.out_alignment
        out_alignment, out_extents = row & -row, (0, 0)
    else:
        memory.require_writable("out", out, {})
        out_alignment = memory.alignment(out)
        out_extents = out.stride(0) * out.itemsize, memory.extent(out, 1)
    latent = k.data_ptr() == v.data_ptr() and cache.may_be_latent
    problem = problem._replace(
        alignment=memory.alignment(q, k, v), out_alignment=out_alignment, latent=latent
    )
    extents = (
        q.stride(0) * q.itemsize,
        memory.extent(q, 1),
        *out_extents,
        memory.extent(k),
        memory.extent(v),
    )
    return Call(setting_for(problem, given.backend, given.path, memory.alignment(q)), numbers, extents)


def _signature(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: Table, keywords: tuple[Any, ...]
) -> Signature:
    """All that `_check` depends on. The count of tokens is left out where it can be, since it always changes.

    Types go with values, because 1, 1.0 and True are equal and only some of them are accepted.
    """
    (causal, scale, window, sinks, softcap, sink_logits, slopes, q_scale, k_scale, v_scale, out, return_lse,
     invariant, backend, path) = keywords  # fmt: skip
    tokens, heads, size = q.shape
    k_address, v_address = k.data_ptr(), v.data_ptr()
    if out is not None:
        out_tokens, out_heads, out_size = out.shape
        # Whether strided elements overlap can depend on how many tokens there are.
        length = out_tokens == tokens > 1 and out.is_contiguous() or (out_tokens, tokens)  # noqa: RUF021
        out = (
            length, out_heads, out_size, out.stride(), out.dtype, out.device, out.data_ptr() & 15,
            out.requires_grad and torch.is_grad_enabled(),
        )  # fmt: skip
    return (
        heads, size, tokens > 0, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
        q.data_ptr() & 15, (k_address | v_address) & 15, k_address == v_address,
        (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled(),
        table.form, table.run, table.rule, out, backend, path,
        causal, scale, sinks, softcap, return_lse, invariant,
        type(causal), type(scale), type(sinks), type(softcap), type(return_lse), type(invariant),
        None if window is None else (type(window), *window, type(window[0]), type(window[1])),
        None if sink_logits is None else (type(sink_logits), _operand(sink_logits, q)),
        None if slopes is None else (_operand(slopes, q), table.requests if slopes.dim() == 2 else None),
        None if q_scale is None else (_operand(q_scale, q), getattr(q_scale, "ndim", 0) == 2 and (tokens,)),
        None if k_scale is None else _operand(k_scale, q),
        None if v_scale is None else _operand(v_scale, q),
    )  # fmt: skip


def _operand(value: Any, q: torch.Tensor) -> Signature:
    if not isinstance(value, torch.Tensor):
        return value, type(value)
    number = value.item() if value.is_cpu and not q.is_cpu else None  # it will be read as a number
    gradient = value.requires_grad and torch.is_grad_enabled()
    return value.shape, value.stride(), value.dtype, value.device, value.layout, gradient, number


def require_own_memory(
    call: Call,
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keywords: tuple[Any, ...],
) -> None:
    """Refuse an `out` that shares memory with an input. Addresses change, so no signature covers this."""
    q_step, q_token, out_step, out_token, k_bytes, v_bytes = call.extents
    last = q.shape[0] - 1
    start = out.data_ptr()
    stop = start + last * out_step + out_token
    near = (
        start - last * q_step - q_token < q.data_ptr() < stop
        or start - k_bytes < k.data_ptr() < stop
        or start - v_bytes < v.data_ptr() < stop
    )
    for operand in keywords[_OPERANDS]:
        if operand is not None and isinstance(operand, torch.Tensor):
            near = near or start <= operand.data_ptr() < stop
    if near:
        operands = dict(zip(Keywords._fields[_OPERANDS], keywords[_OPERANDS], strict=True))
        memory.require_writable("out", out, {"q": q, "k_cache": k, "v_cache": v, **operands})


_OPERANDS = slice(Keywords._fields.index("sink_logits"), Keywords._fields.index("out"))
