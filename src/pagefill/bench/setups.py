"""How a workload is described: the shape of a call, and the variants of it that race one another."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from pagefill.bench.activations import Activations
from pagefill.spec.cache import dtype_name

FP8 = torch.float8_e4m3fn
PAGEFILL = "pagefill"
_PACKED_BYTES = 656


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1


class Prefixes(NamedTuple):
    """One level of a tree of shared prefixes. The requests are divided evenly among them."""

    number: int
    """A multiple of the level above's."""
    keys: int
    """Of each, beyond the levels above. Only whole pages are shared."""


@dataclass(frozen=True)
class Setup:
    """One attention call over shuffled pages."""

    requests: tuple[tuple[int, int], ...]
    """The new tokens and the total tokens of each."""
    q_heads: int = 32
    kv_heads: int = 8
    page_size: int = 16
    head_size: int = 128
    value_size: int = 128
    latent: bool = False
    """Whether V is a view of K's first columns."""
    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    table: Literal["block_table", "page_list", "varlen"] = "block_table"
    """`varlen` is no paging: pages of one token, in order."""
    window: int | None = None
    """How many keys a query sees, its own included; unless `causal`, to each side."""
    chunk: int | None = None
    """A causal query sees only the keys in its own chunk of this many positions."""
    causal: bool = True
    softcap: float | None = None
    alibi: bool = False
    sink_logits: bool = False
    invariant: bool = False
    mixed_precision: bool = False
    layout: str | None = None
    """`linear` or `vectorized`. None leaves it to the command line, as for `path`."""
    path: str | None = None
    activations: Activations | None = None
    """The values. Without them, they are drawn from a normal distribution."""
    q_in_parts: bool = False
    """Whether q's columns beyond V's size are a second tensor, as a latent model has them."""
    top_k: int | None = None
    """How many keys each token attends to, drawn from those up to itself."""
    packed: bool = False
    """Whether the cache is in DeepSeek V3.2's format, of which `kv_dtype` is the real values'."""
    prefixes: tuple[Prefixes, ...] = ()
    """From the root down. Their keys count in each request's total."""
    share_prefixes: bool = True
    by_hand: bool = False
    """Whether pagefill is called for each level of `prefixes`, and the results merged."""

    @property
    def tree_order(self) -> list[int]:
        """The requests as the tree's leaves. In the batch they are shuffled."""
        return random.Random(0).sample(range(len(self.requests)), len(self.requests))

    def members(self, level: Prefixes) -> list[list[int]]:
        """The requests that begin with each of a level's prefixes."""
        order, number = self.tree_order, level.number
        groups = (order[n * len(order) // number : (n + 1) * len(order) // number] for n in range(number))
        return [group for group in groups if group]

    def whole_pages(self, keys: int) -> int:
        return keys - keys % self.page_size

    @property
    def page_counts(self) -> list[int]:
        return [-(-total // self.page_size) for _, total in self.requests]

    @property
    def new_tokens(self) -> int:
        return sum(new for new, _ in self.requests)

    @property
    def kv_tokens(self) -> int:
        return sum(total for _, total in self.requests)

    @property
    def flops(self) -> int:
        """Of the two products, over visible keys alone."""
        pairs = sum(self._pairs(total) - self._pairs(total - new) for new, total in self.requests)
        if not self.causal:  # the later keys
            pairs += sum(self._pairs(new) - new for new, _ in self.requests)
        return 2 * (self.head_size + self.value_size) * self.q_heads * pairs

    def _pairs(self, tokens: int) -> int:
        """How many keys the first `tokens` queries of a sequence see between them, up to themselves."""
        if self.chunk and tokens > self.chunk:
            return tokens // self.chunk * self._pairs(self.chunk) + self._pairs(tokens % self.chunk)
        growing = min(tokens, self.window or self.top_k or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * growing

    @property
    def bytes(self) -> int:
        """The least traffic: q, the output and each visible key and value, once."""
        # The new ones, and those before them that the first query sees.
        keys = sum(
            new - 1 + self._pairs(total - new + 1) - self._pairs(total - new) for new, total in self.requests
        )
        if self.top_k:  # at most, since tokens may choose alike
            keys = sum(min(new * self.top_k, total) for new, total in self.requests)
        for level in self.prefixes:
            keys -= (len(self.requests) - len(self.members(level))) * self.whole_pages(level.keys)
        key = (self.head_size + (0 if self.latent else self.value_size)) * self.kv_dtype.itemsize
        key = _PACKED_BYTES if self.packed else key
        query = self.head_size * self.q_dtype.itemsize + self.value_size * self.out_dtype.itemsize
        return keys * self.kv_heads * key + self.new_tokens * self.q_heads * query

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if is_fp8(self.q_dtype) else self.q_dtype

    @property
    def wrong_above(self) -> float:
        """Several times the relative error that rounding gives. The speed of a worse result means nothing."""
        return {1: 0.1, 2: 0.02, 4: 1e-3}[1 if self.mixed_precision else self.q_dtype.itemsize]

    def shrunk(self, factor: int) -> "Setup":
        """The same with every length divided by `factor`."""
        requests = tuple((-(-new // factor), -(-total // factor)) for new, total in self.requests)
        window, chunk, top_k = (size and -(-size // factor) for size in (self.window, self.chunk, self.top_k))
        prefixes = tuple(Prefixes(number, keys // factor) for number, keys in self.prefixes)
        return replace(self, requests=requests, window=window, chunk=chunk, top_k=top_k, prefixes=prefixes)

    def __str__(self) -> str:
        size = f"{self.head_size}" + (f"/{self.value_size}" if self.value_size != self.head_size else "")
        count = len(self.requests)
        parts = [
            f"{count} request{'s' * (count > 1)}",
            f"{self.new_tokens} new of {self.kv_tokens} tokens",
            f"{self.q_heads}/{self.kv_heads} heads of {size}",
            "contiguous" if self.table == "varlen" else f"pages of {self.page_size}",
            " over ".join(dict.fromkeys(map(dtype_name, (self.q_dtype, self.kv_dtype)))),
            self.prefixes and "prefixes of " + " then ".join(f"{n} x {keys}" for n, keys in self.prefixes),
            self.packed and "packed in FP8",
            self.top_k and f"the top {self.top_k}",
            self.window and f"a window of {self.window}",
            self.chunk and f"chunks of {self.chunk}",
            not self.causal and "not causal",
            self.softcap and f"a cap of {self.softcap:g}",
            self.alibi and "ALiBi",
            self.sink_logits and "sinks",
            self.activations and f"values from {self.activations.model}",
        ]
        return ", ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Workload:
    """Variants that are raced together."""

    name: str
    group: str
    variants: Mapping[str, Setup]
    """Peers run the first."""
    baseline: str | None = None
    """The variant that ratios are taken to. Without one, they are taken to the fastest peer."""
    peers: bool = True
    layers: int = 0
    """If set, eager passes of this many layers race, each finding its gather indices in another way."""
    builds: bool = False
    """Whether first calls in new processes are timed, rather than warm ones."""
    memory: bool = False
    """Whether each variant's peak memory is measured too."""

    @property
    def setup(self) -> Setup:
        return next(iter(self.variants.values()))

    def shrunk(self, factor: int) -> "Workload":
        return replace(self, variants={label: setup.shrunk(factor) for label, setup in self.variants.items()})
