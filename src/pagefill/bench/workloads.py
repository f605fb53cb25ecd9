"""The workloads that have names."""

import fnmatch
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from pagefill.bench.activations import Activations
from pagefill.bench.serving import draw_batch
from pagefill.bench.setups import FP8, PAGEFILL, Prefixes, Setup, Workload
from pagefill.errors import PagefillError, refusal

_DRAWS = 8
_PAGE_SIZES = (2048, 1024, 528, 256, 128, 64, 32, 16, 8, 4, 2, 1)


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
    "steps": {
        **{
            f"decode-{count}x{keys}k": Setup(((1, keys * 1024),) * count)
            for count, keys in ((1, 1), (1, 8), (1, 128), (8, 2), (32, 2), (256, 1))
        },
        "drafts-8x4": Setup(((4, 8192),) * 8),
        "prompt-64": Setup(((64, 64),)),
        "prompt-512": Setup(((512, 512),)),
        "extend-256": Setup(((256, 4096),)),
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


def _precision() -> Iterator[Workload]:
    """Where mixed precision gains, where it begins to, and what permitting it costs where it cannot."""

    def both(name: str, group: str, setup: Setup) -> Workload:
        variants = {"mixed precision": replace(setup, mixed_precision=True), "bf16": setup}
        return Workload(f"8bit-{name}", group, variants, "bf16", peers=False)

    plain = _PLAIN["core"] | _PLAIN["shapes"]
    for name in "long-128k", "long-256k", "chunk", "fresh", "head-64", "head-256", "mixed", "many-short":
        yield both(name, "precision", plain[name])
    for size in 128, 64:  # each is just long enough
        for new, total in (768, 40960), (1280, 13312), (2048, 10240), (6144, 10240):
            setup = Setup(((new, total),), head_size=size, value_size=size)
            yield both(f"{new}-of-{total}-d{size}", "break-even", setup)
    yield both("beside-decodes", "break-even", Setup((*CHUNK.requests, *[(1, 16384)] * 40)))


def _sweeps() -> Iterator[Workload]:
    sizes = {"contiguous": replace(CHUNK, table="varlen", page_size=1, layout="linear")}
    for layout, unit in (("linear", 1), ("vectorized", 8)):
        for size in (size for size in _PAGE_SIZES if size % unit == 0):
            sizes[f"{layout} {size}"] = replace(CHUNK, page_size=size, layout=layout)
    sizes["token list"] = replace(CHUNK, page_size=1, table="page_list", layout="linear")
    yield Workload("page-sizes", "pages", sizes, "contiguous", peers=False)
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


def _scaling() -> Iterator[Workload]:
    """Each size beside the least. Where time is in proportion to the work, their rates are equal."""

    def times(setup: Setup, factor: int) -> Setup:
        return replace(setup, requests=setup.requests * factor)

    # Decodes and short chunks by turns, so that 4096 of them fit in memory.
    small = Setup(tuple((1 + n % 2 * 4 * n, 256 + 37 * n % 512) for n in range(64)))
    series = {
        "keys": {f"{n}k keys": Setup(((2048, n * 1024),)) for n in (32, 128, 320, 1024)},
        "requests": {f"{64 * n} requests": times(small, n) for n in (1, 4, 16, 64)},
        "many-short": {"usual": MANY_SHORT, "ten times": times(MANY_SHORT, 10)},
        "mixed": {"usual": MIXED, "ten times": times(MIXED, 10)},
    }
    for name, variants in series.items():
        yield Workload(f"scale-{name}", "scale", variants, next(iter(variants)), peers=False, memory=True)


def _over(count: int, new: tuple[int, int], own: tuple[int, int], *levels: tuple[int, int]) -> Setup:
    """`count` requests under a tree, with new tokens and own keys, those included, from these ranges."""
    draw, shared = random.Random(0), sum(keys for _, keys in levels)
    lengths = [(draw.randint(*new), draw.randint(*own)) for _ in range(count)]
    requests = tuple((tokens, shared + max(keys, tokens)) for tokens, keys in lengths)
    return Setup(requests, prefixes=tuple(Prefixes(*level) for level in levels))


def _sharing() -> Iterator[Workload]:
    """Where sharing prefixes gains, where it begins to, and what looking for them costs where it cannot."""

    def both(setup: Setup) -> dict[str, Setup]:
        return {PAGEFILL: setup, "sharing off": replace(setup, share_prefixes=False)}

    trees = {
        "system-prompt": _over(256, (1, 1), (100, 600), (1, 4096)),
        "samples": _over(256, (1, 1), (100, 1000), (16, 8192)),
        "documents": _over(48, (8, 32), (0, 0), (2, 32768)),
        "tree": _over(128, (4, 4), (100, 500), (1, 2048), (8, 8192), (32, 2048)),
    }
    for name, setup in trees.items():
        yield Workload(name, "sharing", {**both(setup), "by hand": replace(setup, by_hand=True)}, "by hand")
    for keys in (512, 1024, 4096):
        for members in (2, 4, 8, 32):
            variants = both(_over(64, (1, 1), (100, 600), (64 // members, keys)))
            yield Workload(f"share-{members}x{keys}", "break-even", variants, "sharing off", peers=False)
    for name, setup in (_PLAIN["core"] | _PLAIN["steps"]).items():
        variants = both(setup)
        if len(setup.requests) > 1 and all(total - new >= 48 for new, total in setup.requests):
            variants["48 shared"] = replace(setup, prefixes=(Prefixes(1, 48),))
        yield Workload(f"unshared-{name}", "unshared", variants, "sharing off", peers=False)


def _latent() -> Iterator[Workload]:
    """DeepSeek's attention, with all its heads and with what tensor parallelism leaves of them."""
    draw = random.Random(0)
    about_5k, about_8k = ([draw.randint(n - 1024, n + 1024) for _ in range(100)] for n in (5120, 8192))

    def workload(name: str, heads: int, requests: Iterable[tuple[int, int]], **changes: Any) -> Workload:
        setup = Setup(tuple(requests), heads, 1, 64, 576, 512, latent=True, q_in_parts=True, **changes)
        return Workload(f"{name}-h{heads}", "latent", {PAGEFILL: setup})

    for heads, count, new in itertools.product((16, 64, 128), (4, 64), (1, 2)):
        yield workload(f"mla-{count}x{new}", heads, ((new, keys) for keys in about_5k[:count]))
    for heads in (16, 128):
        yield workload("sparse-prefill", heads, [(2048, 32768)], top_k=2048)
        yield workload("sparse-decode", heads, ((1, keys) for keys in about_8k), top_k=2048, packed=True)


def _drawn(seed: int) -> Workload:
    return Workload(f"random-{seed}", "random", {PAGEFILL: draw_batch(seed)})


def _real(activations: Activations | None) -> Iterator[Workload]:
    """A model's values beside normal ones of the same shape, since a kernel's speed depends on its scores."""
    tokens, group, size, value_size = activations.geometry if activations else (2048, 4, 128, 128)
    shapes = {"fresh": ((tokens, tokens),) * 8, "chunk": ((tokens // 2, 32768),) * 4}
    for name, requests in shapes.items():
        normal = _sized(Setup(requests, 8 * group, 8), size, value_size)
        variants = {"real": replace(normal, activations=activations), "normal": normal}
        yield Workload(f"real-{name}", "real", variants, "normal")


def _all() -> Iterator[Workload]:
    for group, setups in _PLAIN.items():
        yield from (Workload(name, group, {PAGEFILL: setup}) for name, setup in setups.items())
    yield from _options()
    yield from map(_drawn, range(_DRAWS))
    yield from _real(None)
    yield from _sharing()
    yield from _latent()
    yield from _precision()
    yield from _sweeps()
    yield from _scaling()
    extend = _sized(Setup(((4096, 16384),) * 4, 8, 1, 1, table="page_list"), 256)
    yield Workload("layers", "layers", {PAGEFILL: extend}, peers=False, layers=15)
    yield Workload("builds", "builds", {PAGEFILL: Setup(((64, 256),))}, peers=False, builds=True)


WORKLOADS = {workload.name: workload for workload in _all()}
GROUPS = list(dict.fromkeys(workload.group for workload in WORKLOADS.values()))


def matches(pattern: str, name: str, group: str) -> bool:
    return pattern == group or fnmatch.fnmatchcase(name, pattern)


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that names, groups and shell patterns stand for, in the order given."""
    chosen: dict[str, Workload] = {}
    for pattern in patterns:
        found = {
            name: workload for name, workload in WORKLOADS.items() if matches(pattern, name, workload.group)
        }
        if seed := re.fullmatch(r"random-(0|[1-9][0-9]{0,17})", pattern):
            found = {pattern: _drawn(int(seed[1]))}
        if not found:
            raise refusal(
                "workload", repr(pattern), f"a name that --list shows, or one of {', '.join(GROUPS)}"
            )
        chosen |= found
    return list(chosen.values())


def with_activations(chosen: Sequence[Workload], activations: Activations | None) -> list[Workload]:
    """`chosen`, with its real workloads in the shape and with the values of `activations`."""
    real = {workload.name: workload for workload in _real(activations)}
    wanted = [workload.name for workload in chosen if workload.name in real]
    if wanted and not activations:
        raise PagefillError(f"{wanted[0]} needs --activations, a file that --capture makes")
    if activations and not wanted:
        raise PagefillError("--activations is given, but no workload of the group real")
    return [real.get(workload.name, workload) for workload in chosen]
