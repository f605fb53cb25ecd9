"""A checked `attention` call, remembered by its signature."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pagefill.runtime import signature
from pagefill.runtime.path_choice import Setting, setting_for
from pagefill.runtime.signature import Signature
from pagefill.spec import memory
from pagefill.spec.call import describe_call
from pagefill.spec.memory import Types
from pagefill.spec.options import KINDS, Options
from pagefill.spec.packed import require_aligned
from pagefill.spec.table import Table

_LEADING = [kind.leading for kind in KINDS.values()]


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    setting: Setting
    options: Options
    """Checked, and with None in place of each tensor."""
    tensors: dict[str, Callable[[torch.Tensor], torch.Tensor]]
    """By the names of those, what readies each for the kernels."""
    new_out: Callable[[torch.Tensor], torch.Tensor]
    """From `q`."""
    tensor_extents: list[tuple[str, int, int]]
    """Of those, in bytes: from token to token, and one token or the whole."""
    extents: tuple[int, int, int, int, int, int]
    """In bytes: from token to token in q, one token of q, the same two for `out`, all of K, and all of V."""


_calls: dict[Signature, Call] = {}


def checked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: Table,
    given: Options,
    out: torch.Tensor | None,
) -> Call:
    """Check a call, or recall that its like has passed."""
    return recall_call((q, k, v, table, given, out, memory.eager_types(*given, q, k, v, out)))


def _check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: Table,
    given: Options,
    out: torch.Tensor | None,
    _: Types,
) -> Call:
    problem, options = describe_call(q, k, v, table, given, out)
    if out is None:
        row = problem.cache.value_size * problem.out_dtype.itemsize | problem.out_alignment
        out_alignment, out_extents = row & -row, (0, 0)
    else:
        memory.require_writable("out", out, {})
        out_alignment, out_extents = memory.alignment(out), memory.token_extents(out)
    latent = memory.start_together(k, v) and problem.cache.may_be_latent
    queries = (q,) if given.q_rest is None else (q, given.q_rest)
    if problem.cache.packed is not None:
        require_aligned(k)
    problem = problem._replace(
        alignment=memory.alignment(*queries, *(k, v) * (problem.cache.packed is None)),
        out_alignment=out_alignment,
        latent=latent,
    )
    setting = (Setting if q.is_meta else setting_for)(
        problem, options.backend, options.path, memory.alignment(*queries)
    )
    kinds: Any = {name: KINDS[name] for name in KINDS if isinstance(getattr(options, name), torch.Tensor)}
    return Call(
        setting,
        options._replace(**dict.fromkeys(kinds)),  # type: ignore[arg-type]
        {name: kind.for_kernels for name, kind in kinds.items()},
        _out_maker(q, problem.cache.value_size, problem.out_dtype),
        [(name, *_extents(getattr(options, name), kind.leading)) for name, kind in kinds.items()],
        (*memory.token_extents(q), *out_extents, memory.extent(k), memory.extent(v)),
    )


def _extents(tensor: torch.Tensor, leading: str | None) -> tuple[int, int]:
    return (
        memory.token_extents(tensor)
        if leading == "tokens" and tensor.dim() > 1
        else (0, memory.extent(tensor))
    )


def _out_maker(q: torch.Tensor, size: int, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    heads = q.shape[1]
    if (q.shape[2], q.dtype, q.stride()) == (size, dtype, (heads * size, size, 1)):
        return torch.empty_like  # which takes half the time
    return lambda q: q.new_empty(q.shape[0], heads, size, dtype=dtype)


def _signature(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: Table,
    given: Options,
    out: torch.Tensor | None,
    types: Types,
) -> Signature:
    """The count of tokens is left out where it can be, since it always changes."""
    tokens, heads, size = q.shape
    k_address, v_address = k.data_ptr(), v.data_ptr()
    of_out, has_gradients = None, torch.is_grad_enabled()
    if out is not None:
        out_tokens, out_heads, out_size = out.shape
        # Whether strided elements overlap can depend on how many tokens there are.
        length = out_tokens == tokens > 1 and out.is_contiguous() or (out_tokens, tokens)  # noqa: RUF021
        of_out = (
            length, out_heads, out_size, out.stride(), out.dtype, out.device, out.data_ptr() & 15,
            has_gradients and out.requires_grad,
        )  # fmt: skip
    return (
        heads, size, tokens > 0, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
        q.data_ptr() & 15, (k_address | v_address) & 15, k_address == v_address,
        has_gradients and (q.requires_grad or k.requires_grad or v.requires_grad),
        table.form, table.run, table.rule, of_out, types,
        given if types.plain >= len(given)
        else signature.of_values(given, types, q, _leading_count, table),
    )  # fmt: skip


def _leading_count(option: int, q: torch.Tensor, table: Table) -> int:
    return 0 if _LEADING[option] is None else q.shape[0] if _LEADING[option] == "tokens" else table.requests


recall_call = functools.partial(signature.recall, _calls, _signature, _check)
"""`checked`, of a tuple of its arguments and then the types of `*given, q, k, v, out`."""


def require_own_memory(
    call: Call,
    last: int,
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    given: Options,
) -> None:
    """Refuse an `out` that shares memory with an input. Addresses change, so no signature covers this.

    `last` is the index of the last token.
    """
    q_step, q_token, out_step, out_token, k_bytes, v_bytes = call.extents
    start = out.data_ptr()
    stop = start + last * out_step + out_token
    near = (
        start - last * q_step - q_token < q.data_ptr() < stop
        or start - k_bytes < k.data_ptr() < stop
        or start - v_bytes < v.data_ptr() < stop
    )
    for name, step, token in call.tensor_extents:
        near = near or start - last * step - token < getattr(given, name).data_ptr() < stop
    if near:
        others = {"q": q, "q[1]": given.q_rest, "k_cache": k, "v_cache": v, **given._asdict()}
        memory.require_writable("out", out, others)
