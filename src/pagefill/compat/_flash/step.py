"""The usual `flash_attn_with_kvcache` call on a GPU, at little cost to the host: append, plan and attend.

Its checks are remembered by its signature. Whatever is unusual or refused is left to `attend`.
"""

from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.compat._flash.append import check_new, new_tokens
from pagefill.compat._flash.keys import Paged, Rectangular
from pagefill.compat._flash.rotary import Rotary
from pagefill.compat._flash.rows import heads_first, rows_of
from pagefill.compat._shared import is_invariant, window_of
from pagefill.compat._tokens import is_checked
from pagefill.errors import PagefillError
from pagefill.jit.streams import stream_of
from pagefill.runtime import dispatch, memo, signature
from pagefill.runtime.append import Append
from pagefill.runtime.path_choice import Prepared
from pagefill.spec.memory import eager_types
from pagefill.spec.options import DEFAULTS, Options
from pagefill.spec.table import Table

Tensor = torch.Tensor
_PASSED_ON = ("alibi_slopes", "sink_logits")
_View = tuple[tuple[int, ...], tuple[int, ...]]


class _Step(NamedTuple):
    """It holds none of the caller's tensors."""

    checked: memo.Call
    table: Table
    options: Options
    append: Append | None
    q_shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    views: tuple[_View, _View] | None
    """Of a cache without a table, as slots."""
    prepared: list[Prepared]
    """For `attend_once`, after a plain step that appends, whose signature also settles the table's."""


_steps: dict[signature.Signature, _Step | bool] = {}


def run_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Any,
    v: Any,
    lens: Any,
    table: Any,
    rows: Any,
    cu_q: Any,
    numbers: tuple[Any, ...],
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None] | None:
    """The output and perhaps lse; or None, with nothing done. `numbers` are as `_prepare` unpacks them."""
    tensors = {}
    for name, value in keywords.items():
        if value is None:
            continue
        if name in _PASSED_ON:
            tensors[name] = value
        elif not _is_off(name, value):
            return None
    call = q, k_cache, v_cache, k, v, lens, table, rows, cu_q
    types = eager_types(*numbers, *tensors.values(), *call)
    if types is None or not isinstance(q, Tensor) or is_checked(q):
        return None
    stream = stream_of(q.get_device())
    step = stream and signature.recall(_steps, _signature, _prepare, (*call, numbers, tensors, types, stream))
    if stream is None or not isinstance(step, _Step):
        return None

    checked, like, options, append, q_shape, out_shape, views, prepared = step
    if append is not None:
        pages: Any = table if views is None else (like.starts if rows is None else rows)
        if (lens := append(k, v, k_cache, v_cache, pages, lens)) is None:
            return None
    bounds, queries = (like.cu_seqlens_q, q.view(*q_shape)) if cu_q is None else (cu_q, q)
    if views is None:
        like = Table("block_table", bounds, table, None, lens)
    else:
        k_cache, v_cache = k_cache.as_strided(*views[0]), v_cache.as_strided(*views[1])
        like = like._replace(cu_seqlens_q=bounds, starts=like.starts if rows is None else rows, kv_lens=lens)
    if tensors:
        options = options._replace(**tensors)
    if prepared:
        out, lse = dispatch.attend_once(queries, k_cache, v_cache, like, checked, prepared[0], stream), None
    else:
        batch = pagefill.Batch(like, False)
        out, lse = dispatch.attend(queries, k_cache, v_cache, batch, options, None, numbers[-1], call=checked)
        if append is not None and not tensors and lse is None:
            found = dispatch.checked_batch(checked.setting, like, len(queries))
            prepared += [found] if found and found.choice.route is None else []
    return out.view(*out_shape) if cu_q is None else out, None if lse is None else heads_first(lse, q)


def _is_off(name: str, value: Any) -> bool:
    if name == "descales":
        return value[0] is value[1] is value[2] is None
    return name == "attention_chunk" and type(value) is int and value == 0


def _signature(*call: Any) -> Any:
    """It settles `attention`'s own signature too, which is then not worked out."""
    q, k_cache, v_cache, k, v, lens, table, rows, cu_q, numbers, tensors, types, stream = call
    if stream[2] is not None:  # a graph must hold the tables that `_prepare` makes
        return None
    k_at, v_at, has_gradients = k_cache.data_ptr(), v_cache.data_ptr(), torch.is_grad_enabled()
    parts = [stream, types, q.data_ptr() & 15, k_at & 15, v_at & 15, k_at == v_at, *tensors]
    parts += signature.of_values((*numbers, *tensors.values()), types, q)
    if k is None and table is not None:  # only appending needs its width, which some engines change each step
        parts += table.shape[:-1], table.dtype, table.get_device(), table.layout
        table = None
    for x in (q, k_cache, v_cache, k, v, lens, table, rows, cu_q):
        if x is not None:  # which are None is in `types`
            parts += x.shape, x.stride(), x.dtype, x.get_device(), has_gradients and x.requires_grad
    return tuple(parts)


def _prepare(*call: Any) -> _Step | bool:
    """False for a call that is left to `attend`."""
    q, k_cache, v_cache, k, v, lens, table, rows, cu_q, numbers, tensors, *_ = call
    num_splits, scale, causal, window_size, softcap, return_lse = numbers
    tables = [lens, *(x for x in (table, rows, cu_q) if x is not None)]
    if not (
        all(isinstance(x, Tensor) and x.device == q.device for x in (k_cache, *tables))
        and k_cache.dim() == 4
        and (table is None or rows is None)
        and type(window_size) in (tuple, list)
        and not any(isinstance(x, Tensor) for x in (*numbers, *window_size))
    ):
        return False
    try:
        queries = rows_of("q", q, "cu_seqlens_q", cu_q)
        requests = len(queries.bounds) - 1
        keys = (Rectangular if table is None else Paged)(
            k_cache, v_cache, requests, lens, rows if table is None else table
        )
        k_read, v_read, batch = keys.operands(keys.k, keys.v, queries.bounds)
        given = {"causal": causal, "scale": scale, "window": window_of(window_size), "softcap": softcap}
        given["invariant"] = is_invariant(num_splits)
        pagefill.explain(queries.values, k_read, v_read, batch, return_lse=return_lse, **given, **tensors)
        pairs, append = [(q, queries.values), (k_cache, k_read), (v_cache, v_read)], None
        new = new_tokens(k, v, None, Rotary(None, None, False))
        if new is not None:
            check_new(new.k, keys, q.device)
            pairs += [(k, new.k.values), (v, new.v)]
        if not all(x.numel() and x.data_ptr() == view.data_ptr() for x, view in pairs):  # empty, or a copy
            return False
        if new is not None:
            cached = Table("block_table", new.k.bounds, keys.pages(), None, lens)
            append = Append(new.k.values, new.v, k_cache, v_cache, cached)
    except PagefillError:
        return False

    like, views = batch._table._replace(kv_lens=None), None
    if table is not None:
        like = like._replace(entries=None)
    elif like.form == "token_table":
        views = (tuple(k_read.shape), k_read.stride()), (tuple(v_read.shape), v_read.stride())
        like = like._replace(starts=like.starts if rows is None else None)
    else:
        return False
    like = like._replace(cu_seqlens_q=queries.bounds if cu_q is None else None)  # type: ignore[arg-type]
    out_shape = (*q.shape[:-1], v_cache.shape[-1])
    options = DEFAULTS._replace(**given)
    checked = memo.checked(queries.values, k_read, v_read, batch._table, options._replace(**tensors), None)
    return _Step(checked, like, options, append, tuple(queries.values.shape), out_shape, views, [])
