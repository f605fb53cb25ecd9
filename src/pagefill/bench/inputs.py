"""Seeded tensors for a setup, and the error of an output over them."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

import pagefill
from pagefill import reference
from pagefill.bench import sparse
from pagefill.bench.setups import Setup, is_fp8
from pagefill.bench.tables import page_runs, rows_of, tables
from pagefill.errors import refusal
from pagefill.spec.cache import VECTOR_BYTES

FP8_SCALE = 1 / 32
"""Real value = stored value * this. Puts normal values well inside the range of e4m3."""

_SPARE_PAGES = 3
_SAMPLED_REQUESTS = 8
_SAMPLED_ROWS = 48
_FLUSHES = 3
"""A copy is read again only after traffic of about this many times the L2 cache's size."""
_MAX_COPIES = 256
_MAX_COPIED_BYTES = 2**33


@dataclass(frozen=True, eq=False)
class Inputs:
    """What every contender is given. Tables are int32, on the device."""

    setup: Setup
    q: torch.Tensor
    """`[T, Hq, D]`"""
    k: torch.Tensor
    """`[P, S, H, D]`, whatever the setup's layout."""
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor
    kv_lens: torch.Tensor
    block_table: torch.Tensor
    kv_indptr: torch.Tensor
    """With the next two, the same table as a page list."""
    page_indices: torch.Tensor
    last_page_lens: torch.Tensor

    @functools.cached_property
    def caches(self) -> tuple[Any, Any]:
        """K and V in the setup's layout."""
        if self.setup.packed:
            return pagefill.packed_view(self.packed, "deepseek_v32")
        if self.setup.layout == "vectorized":
            return vectorized(self.k, self.v)
        return (self.k[:, 0], self.v[:, 0]) if self._token_list else (self.k, self.v)

    @functools.cached_property
    def packed(self) -> torch.Tensor:
        return sparse.pack(self.k)

    @functools.cached_property
    def queries(self) -> Any:
        """q as `attention` is given it."""
        if not self.setup.q_in_parts:
            return self.q
        return tuple(part.contiguous() for part in self.q.tensor_split([self.setup.value_size], -1))

    @functools.cached_property
    def key_indices(self) -> torch.Tensor:
        """`[T, top_k]`"""
        setup, generator = self.setup, torch.Generator(self.q.device).manual_seed(0)
        choose = functools.partial(sparse.chosen_slots, top_k=setup.top_k or 0, generator=generator)
        return torch.cat([choose(self.slots(b), new) for b, (new, _) in enumerate(setup.requests)])

    def by_token(self) -> "Inputs":
        """Sparse attention with no indices: each token is a request, over pages of one key."""
        counts = (self.key_indices >= 0).sum(1).tolist()
        setup = replace(self.setup, requests=tuple((1, n) for n in counts), page_size=1, top_k=None)
        k, v = (cache.flatten(0, 1)[:, None] for cache in (self.k, self.v))
        pages = [row[:count] for row, count in zip(self.key_indices, counts, strict=True)]
        return Inputs(setup, self.q, k, v, **tables(setup, pages))

    @property
    def _token_list(self) -> bool:
        """Whether the pool is `[slots, H, D]`: SGLang's list of slots, or no paging at all."""
        return self.setup.table != "block_table" and self.setup.page_size == 1

    @property
    def window(self) -> tuple[int, int]:
        """The reach to the left and right, where -1 is no bound."""
        size = self.setup.window
        return (size - 1, 0 if self.setup.causal else size - 1) if size else (-1, -1)

    @property
    def longest(self) -> dict[str, int]:
        """By the keywords of most peers."""
        new, totals = zip(*self.setup.requests, strict=True)
        return {"max_seqlen_q": max(new), "max_seqlen_k": max(totals)}

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The keywords of `attention` that the result depends on."""
        setup = self.setup
        options: dict[str, Any] = {} if setup.causal else {"causal": False}
        if setup.window:
            options["window"] = self.window
        if setup.top_k:
            options["key_indices"] = self.key_indices
        if setup.softcap:
            options["softcap"] = setup.softcap
        if setup.alibi:
            options["alibi_slopes"] = torch.logspace(-0.5, -8, setup.q_heads, 2, device=self.q.device)
        if setup.sink_logits:  # large enough to count beside thousands of keys, and exact in bf16
            options["sink_logits"] = 10.0 - torch.arange(setup.q_heads, device=self.q.device) % 8
        if is_fp8(setup.q_dtype):
            options["q_scale"] = FP8_SCALE
        if is_fp8(setup.kv_dtype):
            options["k_scale"] = options["v_scale"] = FP8_SCALE
        return options

    @functools.cached_property
    def _batch_keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {"max_kv_tokens": self.setup.kv_tokens}
        if chunk := self.setup.chunk:
            positions = torch.cat([torch.arange(total - new, total) for new, total in self.setup.requests])
            ranges = torch.stack([positions // chunk * chunk, positions + 1], 1)
            keywords["key_ranges"] = ranges.to(self.q.device, torch.int32)
        return keywords

    def batch(self, share_prefixes: bool = True) -> pagefill.Batch:
        """A new batch, which has derived nothing yet."""
        cu_q, keywords = self.cu_seqlens_q, self._batch_keywords
        if not share_prefixes and self.setup.table != "varlen":
            keywords = {**keywords, "share_prefixes": False}
        if self.setup.table == "block_table":
            return pagefill.Batch.from_block_table(cu_q, self.block_table, self.kv_lens, **keywords)
        if self.setup.table == "varlen":
            return pagefill.Batch.from_varlen(cu_q, self.kv_indptr, **keywords)
        last = None if self._token_list else self.last_page_lens
        return pagefill.Batch.from_page_list(cu_q, self.kv_indptr, self.page_indices, last, **keywords)

    @property
    def nbytes(self) -> int:
        """Of q and the pool."""
        return self.q.nbytes + self.k.nbytes + (0 if self.setup.latent else self.v.nbytes)

    def copies(self, layers: int) -> list["Inputs"]:
        """These and copies of q and the pool, which layers read by turns, so that none stays in L2."""
        wanted = max(-(-_FLUSHES * l2_bytes(self.q.device) // self.setup.bytes), 1)
        # Turns stay even from one step to the next.
        count = next(n for n in itertools.count(wanted) if layers % n == 0 or n % layers == 0)
        return [
            self,
            *(self._copy() for _ in range(min(count, _MAX_COPIES, _MAX_COPIED_BYTES // self.nbytes) - 1)),
        ]

    def _copy(self) -> "Inputs":
        k = self.k.clone()
        v = k[..., : self.setup.value_size] if self.setup.latent else self.v.clone()
        return replace(self, q=self.q.clone(), k=k, v=v)

    def blank_output(self) -> torch.Tensor:
        """NaN, so that a row left unwritten shows in the error."""
        shape = (*self.q.shape[:2], self.setup.value_size)
        return torch.full(shape, torch.nan, dtype=self.setup.out_dtype, device=self.q.device)

    def slots(self, request: int) -> torch.Tensor:
        """Where each of a request's keys lies in `k.flatten(0, 1)`."""
        size = self.setup.page_size
        positions = torch.arange(self.setup.requests[request][1], device=self.q.device)
        return self.block_table[request, positions // size].long() * size + positions % size

    def new_slots(self) -> torch.Tensor:
        """Those of the new tokens."""
        return torch.cat([self.slots(b)[-new:] for b, (new, _) in enumerate(self.setup.requests)])

    def error(self, out: torch.Tensor) -> float:
        """The relative error against float64, over sampled rows, of the worst sampled request."""
        rows, counts, expected = self._sample
        pairs = zip(out[rows].double().split(counts), expected.split(counts), strict=True)
        return torch.stack([(found - want).norm() / want.norm() for found, want in pairs]).max().item()

    @functools.cached_property
    def _sample(self) -> tuple[torch.Tensor, list[int], torch.Tensor]:
        """Rows of q, how many of them each request has, and the reference's output for them."""
        spans = list(itertools.pairwise(self.cu_seqlens_q.tolist()))
        spread = (spans[n * (len(spans) - 1) // (_SAMPLED_REQUESTS - 1)] for n in range(_SAMPLED_REQUESTS))
        chosen = {*spread, max(spans, key=lambda span: span[1] - span[0])}
        samples = [torch.linspace(start, end - 1, _SAMPLED_ROWS).long().unique() for start, end in chosen]
        rows = torch.cat(samples).to(self.q.device)
        dense = self.by_token() if self.setup.top_k else self
        expected = reference.attention(self.q, dense.k, dense.v, dense.batch(), rows=rows, **dense.options)
        return rows, [len(sample) for sample in samples], cast(torch.Tensor, expected)


def l2_bytes(device: torch.device) -> int:
    """0 on the CPU, where nothing is rotated."""
    return int(torch.cuda.get_device_properties(device).L2_cache_size) if device.type == "cuda" else 0


def vectorized(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of a `[P, S, H, D]` pair in the vectorized layout."""
    x = VECTOR_BYTES // k.element_size()
    if k.shape[1] % x:
        raise refusal("The page size", k.shape[1], f"a multiple of {x} in the vectorized layout")
    return (
        k.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4).contiguous(),
        v.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2).contiguous(),
    )


def make_inputs(setup: Setup, device: torch.device) -> Inputs:
    """Values in shuffled pages. Setups that differ only in dtype or options get the same values."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        if is_fp8(dtype):
            return normal(torch.bfloat16, *shape).div_(FP8_SCALE).to(dtype)
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    runs = page_runs(setup)
    pool = (sum(count for _, count in runs) + _SPARE_PAGES, setup.page_size, setup.kv_heads)
    pages = torch.randperm(pool[0], device=device, generator=generator)[_SPARE_PAGES:].int()
    if setup.table == "varlen":
        pages = torch.arange(len(pages), dtype=torch.int32, device=device)
    q = normal(setup.q_dtype, setup.new_tokens, setup.q_heads, setup.head_size)
    k = normal(setup.kv_dtype, *pool, setup.head_size)
    if setup.packed:
        sparse.round_for_packing(k)
    v = k[..., : setup.value_size] if setup.latent else normal(setup.kv_dtype, *pool, setup.value_size)
    inputs = Inputs(setup, q, k, v, **tables(setup, rows_of(setup, pages, runs)))
    if setup.activations:
        for request, rows in enumerate(q.split([new for new, _ in setup.requests])):
            slots = inputs.slots(request)
            queries, keys, values = setup.activations.request(len(rows), len(slots), setup.kv_heads, device)
            rows.copy_(queries)
            k.flatten(0, 1)[slots], v.flatten(0, 1)[slots] = keys, values
    return inputs
