"""What is timed: the shapes of each workload, and the variants of it that race one another."""

import fnmatch
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from pagefill.cache import dtype_name
from pagefill.errors import refusal

FP8 = torch.float8_e4m3fn
PAGEFILL = "pagefill"


@dataclass(frozen=True)
class Setup:
    """One causal attention call over shuffled pages."""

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
    table: Literal["block_table", "page_list"] = "block_table"
    window: int | None = None
    """How many keys a query sees, its own included."""
    invariant: bool = False
    layout: str | None = None
    """`linear` or `vectorized`. None leaves it to the command line, as for `path`."""
    path: str | None = None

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
        return 2 * (self.head_size + self.value_size) * self.q_heads * pairs

    def _pairs(self, tokens: int) -> int:
        """How many keys the first `tokens` queries of a sequence see between them."""
        growing = min(tokens, self.window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * growing

    @property
    def bytes(self) -> int:
        """The least traffic: q, the output and each visible key and value, once."""
        keys = sum(min(total, new + (self.window or total) - 1) for new, total in self.requests)
        key = (self.head_size + (0 if self.latent else self.value_size)) * self.kv_dtype.itemsize
        query = self.head_size * self.q_dtype.itemsize + self.value_size * self.out_dtype.itemsize
        return keys * self.kv_heads * key + self.new_tokens * self.q_heads * query

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q_dtype == FP8 else self.q_dtype

    @property
    def wrong_above(self) -> float:
        """Several times the relative error that rounding gives. The speed of a worse result means nothing."""
        return {1: 0.1, 2: 0.02, 4: 1e-3}[self.q_dtype.itemsize]

    def shrunk(self, factor: int) -> "Setup":
        """The same with every length divided by `factor`."""
        requests = tuple((-(-new // factor), -(-total // factor)) for new, total in self.requests)
        return replace(self, requests=requests, window=self.window and -(-self.window // factor))

    def __str__(self) -> str:
        size = f"{self.head_size}" + (f"/{self.value_size}" if self.value_size != self.head_size else "")
        count = len(self.requests)
        return (
            f"{count} request{'s' * (count > 1)}, {self.new_tokens} new of {self.kv_tokens} tokens, "
            f"{self.q_heads}/{self.kv_heads} heads of {size}, pages of {self.page_size}, "
            f"{dtype_name(self.kv_dtype)}"
        )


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
    """If set, whole forward passes of this many layers are timed, rather than one call."""

    @property
    def setup(self) -> Setup:
        return next(iter(self.variants.values()))

    def shrunk(self, factor: int) -> "Workload":
        return replace(self, variants={label: setup.shrunk(factor) for label, setup in self.variants.items()})


def _sized(setup: Setup, head_size: int, value_size: int | None = None) -> Setup:
    return replace(setup, head_size=head_size, value_size=value_size or head_size)


def _in_fp8(setup: Setup) -> Setup:
    return replace(setup, q_dtype=FP8, kv_dtype=FP8)


_lengths = random.Random(0)
LONG = Setup(((8192, 131072),), 4, 1, 2048)
CHUNK = Setup(((2048, 32768),))
MANY_SHORT = Setup(tuple((n, n) for n in (_lengths.randint(50, 1000) for _ in range(64))))
MIXED = Setup(((2048, 16384), *((1, _lengths.randint(2048, 16384)) for _ in range(63))))
VERIFY = Setup(((4, 32768),) * 32)
DECODE = Setup(tuple((1, _lengths.randint(2048, 16384)) for _ in range(64)))

# Workloads of one variant, by group.
_PLAIN = {
    "core": {
        "long-128k": LONG,
        "long-256k": Setup(((8192, 262144),), 4, 1, 2048),
        "fresh": Setup(((8192, 8192),) * 2),
        "chunk": CHUNK,
        "token-pages": Setup(((2048, 16384),) * 4, page_size=1),
        "hybrid-pages": Setup(((4096, 40960),), 28, 4, 528),
        "many-short": MANY_SHORT,
        "mixed": MIXED,
        "verify": VERIFY,
        "cache-hit": Setup(((64, 131072),), 4, 1),
    },
    "shapes": {
        "head-64": _sized(CHUNK, 64),
        "head-192-128": _sized(Setup(((4096, 32768),), 16, 16), 192, 128),
        "head-256": _sized(Setup(((4096, 32768),), 16, 2), 256),
        "head-576-512": _sized(Setup(((1024, 16384),), 16, 1, 64, latent=True), 576, 512),
        "decode": DECODE,
    },
    "cpu": {
        f"cpu-{name}{suffix}": replace(setup, q_dtype=dtype, kv_dtype=dtype)
        for name, setup in {
            "long": Setup(((512, 8192),), 4, 1, 2048),
            "fresh": Setup(((1024, 1024),) * 2, 8, 2),
            "mixed": Setup(((256, 2048), *((1, 512 + 100 * n) for n in range(15))), 8, 2),
        }.items()
        for suffix, dtype in (("", torch.float32), ("-bf16", torch.bfloat16))
    },
}


def _options() -> Iterator[Workload]:
    """Each option beside the same call without it."""
    for size in (128, 256):
        plain = _sized(LONG, size)
        fp8 = {f"fp8 {layout}": replace(_in_fp8(plain), layout=layout) for layout in ("linear", "vectorized")}
        yield Workload(f"fp8-{size}", "options", {**fp8, "bf16": plain}, "bf16")
    for name, plain in (("long", LONG), ("verify", VERIFY)):
        variants = {"fp8 cache": replace(plain, kv_dtype=FP8), "bf16": plain}
        yield Workload(f"kv8-{name}", "options", variants, "bf16")
    yield Workload("window", "options", {"window 4096": replace(LONG, window=4096), "full": LONG}, "full")
    for name, plain in (("long", LONG), ("mixed", MIXED)):
        variants = {"invariant": replace(plain, invariant=True), "default": plain}
        yield Workload(f"invariant-{name}", "options", variants, "default", peers=False)


def _sweeps() -> Iterator[Workload]:
    sizes = {f"pages of {size}": replace(CHUNK, page_size=size) for size in (2048, 528, 64, 16, 8, 4, 2, 1)}
    yield Workload("page-sizes", "pages", sizes, "pages of 2048", peers=False)
    caches = {
        "tokens": replace(CHUNK, page_size=1, table="page_list"),
        "kv8": replace(CHUNK, kv_dtype=FP8),
        "fp8": _in_fp8(CHUNK),
    }
    for name, setup in caches.items():
        for new in (16, 64, 128, 256, 512, 1024, 4096):
            requests = ((new, 16384),) * 4
            paths = {path: replace(setup, requests=requests, path=path) for path in ("gather", "direct")}
            yield Workload(f"paths-{name}-{new}", "paths", paths, "direct", peers=False)


def _all() -> Iterator[Workload]:
    for group, setups in _PLAIN.items():
        yield from (Workload(name, group, {PAGEFILL: setup}) for name, setup in setups.items())
    yield from _options()
    yield from _sweeps()
    extend = _sized(Setup(((4096, 16384),) * 4, 8, 1, 1, table="page_list"), 256)
    yield Workload("layers", "layers", {PAGEFILL: extend}, peers=False, layers=15)


WORKLOADS = {workload.name: workload for workload in _all()}
GROUPS = list(dict.fromkeys(workload.group for workload in WORKLOADS.values()))


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that names, groups and shell patterns stand for, in the order given."""
    chosen: dict[str, Workload] = {}
    for pattern in patterns:
        found = {
            name: workload
            for name, workload in WORKLOADS.items()
            if pattern == workload.group or fnmatch.fnmatchcase(name, pattern)
        }
        if not found:
            raise refusal(
                "workload", repr(pattern), f"a name that --list shows, or one of {', '.join(GROUPS)}"
            )
        chosen |= found
    return list(chosen.values())
