"""An MLA layer's call over its latent cache, and all its calls on meta tensors. This needs no vLLM."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill import Batch, env
from pagefill.engines._startup import Deployment
from pagefill.engines._vllm.cache import E4M3_NAMES
from pagefill.errors import require_choice
from pagefill.spec.packed import FORMATS

PACKED = "fp8_ds_mla"
CACHE_NAMES = ("auto", "float16", "bfloat16", *E4M3_NAMES, PACKED)
PAGE_SIZE = 64
"""Unless --block-size says otherwise. The sparse models' indexer takes no other."""

_TOKENS, _PAGES = 32, 64
Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Latent(NamedTuple):
    """One rank's share of a layer."""

    heads: int
    rank: int
    """The latent vector's size, which is V's. K has the rotary channels too."""
    rotary: int
    prefill_sizes: tuple[int, int]
    """The head sizes of K and V, once a prompt's latent vectors are projected."""
    dtype: torch.dtype
    cache_name: str
    e4m3: torch.dtype
    page_size: int
    topk: int
    """The keys that an indexer gives each token; 0 for a dense layer."""
    invariant: bool
    non_causal: bool = False
    """Whether a block of drafts may see itself whole."""

    @property
    def fp8_queries(self) -> bool:
        return env.fp8_queries() and self.cache_name in E4M3_NAMES

    def views(self, cache: torch.Tensor) -> tuple[Any, Any]:
        """K and V, from `[P, S, row]` or `[slots, row]`."""
        if self.cache_name == PACKED:
            return pagefill.packed_view(cache.unsqueeze(-2), "deepseek_v32")
        k = cache.unsqueeze(-2)
        return k, k[..., : self.rank]

    def attend(self, q: Query, k: Any, v: Any, batch: Batch, scales: Any, **options: Any) -> torch.Tensor:
        """`scales` has `_q_scale` and `_k_scale`, as vLLM's layer does."""
        if self.cache_name in E4M3_NAMES:
            options["k_scale"] = options["v_scale"] = scales._k_scale
        if isinstance(q, tuple):
            q = q if self.rotary else q[0]
        elif q.itemsize == 1:
            options["q_scale"] = scales._q_scale
            options["out"] = q.new_empty(len(q), self.heads, self.rank, dtype=self.dtype)
        out: torch.Tensor = pagefill.attention(q, k, v, batch, invariant=self.invariant, **options)
        return out

    def calls(self) -> Iterator[Callable[[], object]]:
        def meta(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device="meta")

        def integers(*shape: int) -> torch.Tensor:
            return meta(*shape, dtype=torch.int32)

        row, stored = self.rank + self.rotary, self.e4m3 if self.cache_name in E4M3_NAMES else self.dtype
        whole = meta(_TOKENS, self.heads, row, dtype=stored if self.fp8_queries else self.dtype)
        parts = meta(_TOKENS, self.heads, self.rank), meta(_TOKENS, self.heads, self.rotary)
        if self.cache_name == PACKED:
            row, stored = FORMATS["deepseek_v32"].nbytes, torch.uint8
        cache, scales = meta(_PAGES, self.page_size, row, dtype=stored), _Scales(meta(dtype=torch.float32))
        k, v = self.views(cache.flatten(0, 1) if self.topk else cache)

        def decode(q: Query, causal: bool) -> object:
            if self.topk:
                indices = integers(_TOKENS, self.topk)
                return self.attend(q, k, v, Batch.from_varlen(integers(2)), scales, key_indices=indices)
            batch = Batch.from_block_table(integers(2), integers(1, _PAGES), integers(1))
            return self.attend(q, k, v, batch, scales, causal=causal)

        k_shape, v_shape = ((_TOKENS, self.heads, size) for size in self.prefill_sizes)

        def prefill(causal: bool, dtype: torch.dtype) -> object:
            q, k, v, out = meta(*k_shape), meta(*k_shape), meta(*v_shape), meta(*v_shape, dtype=dtype)
            batch = Batch.from_varlen(integers(2))
            return pagefill.attention(q, k, v, batch, causal=causal, out=out, invariant=self.invariant)

        def merge() -> object:
            part, lse = meta(*v_shape, dtype=torch.float32), meta(*v_shape[:2], dtype=torch.float32)
            return pagefill.merge([part] * 2, [lse] * 2, out=meta(*v_shape))

        queries: list[Query] = [whole] if self.fp8_queries else [parts, whole]  # some models join the parts
        for q in queries:
            for causal in {True, not self.non_causal}:
                yield functools.partial(decode, q, causal)
        yield from (functools.partial(prefill, causal, self.dtype) for causal in (True, False))
        if not self.topk:  # the parts of a prompt over a cached prefix
            yield from (functools.partial(prefill, causal, torch.float32) for causal in (True, False))
            yield merge


def joined_keys(projected: torch.Tensor, rotary: torch.Tensor) -> torch.Tensor:
    """`[T, H, *]` and `[T, 1, *]` as whole keys. torch copies by elements, so they are made wide ones."""
    parts = projected, rotary.expand(*projected.shape[:2], -1)
    steps = (n for part in parts for n in (part.storage_offset(), part.shape[2], *part.stride()[:2]))
    wide = torch.complex128 if math.gcd(*steps) * projected.itemsize % 16 == 0 else projected.dtype
    return torch.cat([part.view(wide) for part in parts], -1).view(projected.dtype)


class _Scales:
    def __init__(self, scale: torch.Tensor) -> None:
        self._q_scale = self._k_scale = scale


def latent_of(deployment: Deployment, cache_name: str, invariant: bool) -> Latent:
    """A config's first two kinds of layer are the projected form and the latent one."""
    projected, latent, *_ = deployment.layers(page_size=PAGE_SIZE)
    text = deployment.config.get("text_config") or deployment.config
    return Latent(
        heads=latent.q_heads,
        rank=latent.value_size,
        rotary=latent.head_size - latent.value_size,
        prefill_sizes=(projected.head_size, projected.value_size or projected.head_size),
        dtype=getattr(torch, latent.dtype),
        cache_name=require_choice("--kv-cache-dtype", cache_name, CACHE_NAMES),
        e4m3=deployment.e4m3,
        page_size=latent.page_size,
        topk=text.get("index_topk") or 0,
        invariant=invariant,
    )
