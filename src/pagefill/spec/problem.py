"""A checked `attention` call, as backends receive it: what layers have in common, and what each brings."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from pagefill.spec.cache import Cache
from pagefill.spec.masking import Masking
from pagefill.spec.options import Options
from pagefill.spec.table import Form, Rule


class Problem(NamedTuple):
    """All that the host knows of a call apart from addresses, numbers and the count of new tokens."""

    device: torch.device
    q_dtype: torch.dtype
    out_dtype: torch.dtype
    q_heads: int
    cache: Cache
    alignment: int
    """The largest power of two, up to 16, that divides the address of every row of q, K and V."""
    out_alignment: int
    form: Form
    run: int
    rule: Rule
    masking: Masking
    features: Any
    """A `Features`: what the options make of the code."""
    key_count: int | None = None
    """Of each token, with `key_indices`. The form is then "token_table", whatever the batch's."""
    latent: bool = False
    """Whether V is the leading channels of K, so that one copy serves both."""
    v_transposed: bool = False
    """Whether the gather path has transposed V for FP8 products, as kv/transpose_v.py describes."""

    @property
    def group(self) -> int:
        """Query heads a KV head."""
        return self.q_heads // self.cache.heads

    @property
    def adjacent_keys(self) -> int:
        """Aligned runs of this many keys lie one row apart; 0 if all of a request's do."""
        page_size = self.cache.page_size
        if self.form == "token_table":
            return self.run if page_size == 1 else math.gcd(self.run, page_size)
        return 0 if self.form == "varlen" else page_size


class Operands(NamedTuple):
    """One layer's tensors and numbers, checked and on the problem's device."""

    q: torch.Tensor
    """`[T, Hq, D]`"""
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    """`[T, Hq, Dv]`. Every row is written."""
    lse: torch.Tensor | None
    """Contiguous fp32 `[T, Hq]`, if wanted. Every row is written; padding rows as rows that see no key."""
    options: Options
    """Checked, and with None in place of each tensor."""
    tensors: dict[str, torch.Tensor]
    """The options that are tensors, in the dtypes that kernels read. Each broadcasts to its kind's shape."""
    like: Hashable
    """Equal for operands that differ only in their addresses and their count of tokens."""


class Packing(NamedTuple):
    """Where the gather path has put each request's keys: key j of request b is row `starts[b] + j`."""

    starts: torch.Tensor
    """`[B + 1]`, int32 or int64, with any stride."""
    capacity: int
    """A request that ends past this row was not gathered. The gathered K and V may have more rows."""
