"""`Batch`: the requests of one forward pass, and what its layers share."""

from collections.abc import Sequence
from operator import length_hint
from typing import Self, TypedDict, Unpack

import torch

from pagefill.errors import PagefillError, refusal, require_flag, require_integer
from pagefill.spec.batch_state import BatchState, Stream
from pagefill.spec.memory import needs_operators
from pagefill.spec.table import Integers, Table, as_flags, as_integers


class _Keywords(TypedDict, total=False):
    max_kv_tokens: int | None
    share_prefixes: bool
    mask: torch.Tensor | Sequence[bool] | None
    tree_mask: torch.Tensor | Sequence[bool] | None
    key_ranges: Integers | None


class Batch:
    """Which rows of `q` and which keys belong to each request. Make one a forward pass, for all layers.

    A batch borrows its tensors and does no device work when made; after changing them, make a new one.
    Tables may be int32 or int64, strided, on the host, or Python lists. `cu_seqlens_q` `[B + 1]` starts at 0,
    and lengths count the new tokens too.

    Every constructor takes these keywords, and at most one of the last three, which takes `causal`'s place:

    - `max_kv_tokens`: an upper bound on the sum of the lengths. The gather path needs one on a GPU.
    - `share_prefixes`: whether pages that several requests begin with may be read once for them all.
    - `mask`: flat bool, a row-major `[q_len, kv_len]` block a request; True is visible.
    - `tree_mask`: the same with `[q_len, q_len]` blocks over the new tokens; the prefix is visible.
    - `key_ranges`: int `[T, 2]`; each query sees keys `start <= j < stop` of its request.
    """

    def __init__(self, table: Table, may_be_wrapped: bool = True) -> None:
        """Private: use one of the `from_` constructors."""
        if not isinstance(table, Table):
            raise PagefillError(
                "Batch(...) takes no table: use Batch.from_block_table or another from_ method"
            )
        self._table = table
        self._is_wrapped = may_be_wrapped and needs_operators(*table)
        self._states: dict[Stream, BatchState] = {}

    @classmethod
    def from_block_table(
        cls, cu_seqlens_q: Integers, block_table: Integers, kv_lens: Integers, **keywords: Unpack[_Keywords]
    ) -> Self:
        """vLLM's and FlashAttention's table: `block_table` `[B, max_pages]` and `kv_lens` `[B]`."""
        cu_q, requests = _query_bounds(cu_seqlens_q)
        entries = _by_request("block_table", block_table, cu_q, requests, "max_pages")
        lens = _by_request("kv_lens", kv_lens, cu_q, requests)
        table = Table("block_table", cu_q, entries, None, lens)
        return cls(_with_keywords(table, **keywords) if keywords else table)

    @classmethod
    def from_page_list(
        cls,
        cu_seqlens_q: Integers,
        kv_indptr: Integers,
        page_indices: Integers,
        last_page_lens: Integers | None = None,
        *,
        kv_lens: Integers | None = None,
        **keywords: Unpack[_Keywords],
    ) -> Self:
        """AITER's and FlashInfer's table: request b owns `page_indices[kv_indptr[b]:kv_indptr[b + 1]]`.

        Give `last_page_lens` `[B]`, or `kv_lens` `[B]`, which may leave spare entries in a span, or neither
        for full pages.
        """
        if last_page_lens is not None and kv_lens is not None:
            raise PagefillError("last_page_lens and kv_lens were both given; expected one, or neither")
        cu_q, requests = _query_bounds(cu_seqlens_q)
        table = Table(
            "page_list",
            cu_q,
            as_integers("page_indices", page_indices, ["pages"]),
            _by_request("kv_indptr", kv_indptr, cu_q, requests + 1),
            None if kv_lens is None else _by_request("kv_lens", kv_lens, cu_q, requests),
            None if last_page_lens is None else _by_request("last_page_lens", last_page_lens, cu_q, requests),
        )
        return cls(_with_keywords(table, **keywords))

    @classmethod
    def from_token_table(
        cls,
        cu_seqlens_q: Integers,
        req_to_token: Integers,
        req_indices: Integers,
        kv_lens: Integers,
        page_size: int = 1,
        **keywords: Unpack[_Keywords],
    ) -> Self:
        """SGLang's pool: key j of request b lies in slot `req_to_token[req_indices[b], j]`.

        A slot is `page * S + row`. `page_size` promises aligned runs of that many slots, which load faster.
        """
        cu_q, requests = _query_bounds(cu_seqlens_q)
        table = Table(
            "token_table",
            cu_q,
            as_integers("req_to_token", req_to_token, ["rows", "max_tokens"]),
            _by_request("req_indices", req_indices, cu_q, requests),
            _by_request("kv_lens", kv_lens, cu_q, requests),
            run=require_integer("page_size", page_size, 1),
        )
        return cls(_with_keywords(table, **keywords))

    @classmethod
    def from_varlen(
        cls, cu_seqlens_q: Integers, cu_seqlens_k: Integers | None = None, **keywords: Unpack[_Keywords]
    ) -> Self:
        """No paging: keys lie end to end in `[tokens, H, D]`. Without `cu_seqlens_k`, self-attention."""
        cu_q, requests = _query_bounds(cu_seqlens_q)
        cu_k = cu_q if cu_seqlens_k is None else _by_request("cu_seqlens_k", cu_seqlens_k, cu_q, requests + 1)
        return cls(_with_keywords(Table("varlen", cu_q, starts=cu_k), **keywords))

    def __reduce__(self) -> tuple[type["Batch"], tuple[Table]]:
        """A copy derives its own plans, which two processes must never share."""
        return type(self), (self._table,)

    def __repr__(self) -> str:
        rule = "" if self._table.rule == "none" else f", {self._table.rule}"
        return f"Batch({self._table.requests} requests, {self._table.form}{rule})"


def _query_bounds(cu_seqlens_q: Integers) -> tuple[torch.Tensor, int]:
    bounds = as_integers("cu_seqlens_q", cu_seqlens_q, ["requests + 1"])
    if (count := bounds.shape[0]) == 0:
        raise PagefillError("cu_seqlens_q is empty; expected [requests + 1] values that start at 0")
    return bounds, count - 1


def _by_request(name: str, value: Integers, cu_q: torch.Tensor, *shape: int | str) -> torch.Tensor:
    """One whose length follows from `cu_seqlens_q`, which may be the one at fault if it does not."""
    try:
        return as_integers(name, value, shape)
    except PagefillError as error:
        rows = value.shape[:1] if isinstance(value, torch.Tensor) else (length_hint(value),)
        if rows != (int(shape[0]) + 1,):
            raise
        bounds = "the bounds of the requests, from 0: one value more than their lengths"
        if type(cu_q) is torch.Tensor and cu_q.is_cpu and cu_q[0] != 0:
            raise refusal("cu_seqlens_q[0]", int(cu_q[0]), f"0, since cu_seqlens_q holds {bounds}") from None
        error.args = (f"{error}, since cu_seqlens_q holds {bounds}",)
        raise


def _with_keywords(
    table: Table,
    *,
    max_kv_tokens: int | None = None,
    share_prefixes: bool = True,
    mask: torch.Tensor | Sequence[bool] | None = None,
    tree_mask: torch.Tensor | Sequence[bool] | None = None,
    key_ranges: Integers | None = None,
) -> Table:
    if (mask is not None) + (tree_mask is not None) + (key_ranges is not None) > 1:
        raise PagefillError("More than one of mask, tree_mask and key_ranges was given; expected at most one")
    if max_kv_tokens is not None:
        table = table._replace(max_kv_tokens=require_integer("max_kv_tokens", max_kv_tokens, 0))
    if share_prefixes is not True:
        table = table._replace(share_prefixes=require_flag("share_prefixes", share_prefixes))
    if mask is not None:
        return table._replace(rule="mask", rule_data=as_flags("mask", mask))
    if tree_mask is not None:
        return table._replace(rule="tree_mask", rule_data=as_flags("tree_mask", tree_mask))
    if key_ranges is not None:
        ranges = as_integers("key_ranges", key_ranges, ["tokens", 2])
        return table._replace(rule="key_ranges", rule_data=ranges)
    return table
