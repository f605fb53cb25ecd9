"""The forms of an MLA layer: over the latent cache, its chosen slots, or keys projected from it.

SGLang itself writes the cache for the last form, with no scale, so an FP8 cache has none.
"""

import dataclasses
import functools
from typing import Any

import torch

import pagefill
from pagefill import Batch
from pagefill.engines._sglang.layers import Layer, Parts
from pagefill.engines._sglang.steps import Step, bounds


def parts(first: Any, rotary: torch.Tensor | None) -> Any:
    """Queries or keys, as the model passed them."""
    return first if rotary is None or not rotary.shape[-1] else (first, rotary)


class Latent(Layer):
    """`v_cache` is the first channels of `k_cache`, and the others are rotary."""

    def write(self, step: Step, k: Parts, v: torch.Tensor, slots: torch.Tensor) -> None:
        self.store(k, slots)

    def store(self, k: Parts, slots: torch.Tensor) -> None:
        rank = self.value_size
        latent, rotary = k if isinstance(k, tuple) else (k[..., :rank], k[..., rank:])
        if rank == self.q_shape[2]:
            pagefill.write_kv(latent, None, self.k_cache, None, slots)
        else:
            pagefill.write_kv(latent, rotary, self.v_cache, self.k_cache[..., rank:], slots)


@dataclasses.dataclass
class Sparse(Latent):
    """A `k_cache` of bytes is packed, with scales in each token."""

    topk: int = 0

    @functools.cached_property
    def views(self) -> tuple[Any, Any]:
        packed = self.k_cache.dtype == torch.uint8
        return pagefill.packed_view(self.k_cache, "deepseek_v32") if packed else (self.k_cache, self.v_cache)

    def store(self, k: Parts, slots: torch.Tensor) -> None:
        if self.k_cache.dtype == torch.uint8:
            pagefill.write_kv(torch.cat(k, -1) if isinstance(k, tuple) else k, None, *self.views, slots)
        else:
            super().store(k, slots)

    def attend_to(self, q: Parts, batch: Batch, slots: torch.Tensor) -> torch.Tensor:
        q, out = self.queries(q, None)
        found: torch.Tensor = pagefill.attention(
            q, *self.views, batch, key_indices=slots, out=out, **self.options
        )
        return found.flatten(1)


class Projected(Layer):
    """It reads no cache, so `k_cache` and `v_cache` give only shapes."""

    def attend_to(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch, prefix: bool, lse: bool
    ) -> Any:
        """`prefix` says that all these keys come before the queries."""
        options = self.options | {"causal": False} if prefix else self.options
        if not lse:
            return pagefill.attention(q.reshape(self.q_shape), k, v, batch, **options).flatten(1)
        out, sums = pagefill.attention(q.reshape(self.q_shape), k, v, batch, return_lse=True, **options)
        return out, sums.contiguous()  # as SGLang's merge takes them

    def forward(self, step: Step, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, given: Any) -> Any:
        """The keys are one chunk of each prefix, each request's all, or its new ones, as `given` says."""
        prefix = bool(given.attn_attend_prefix_cache)
        which = given.prefix_chunk_idx if prefix else "all" if given.mha_one_shot else "new", len(q)
        if which not in step.unpaged:
            if prefix:
                cu_k = given.prefix_chunk_cu_seq_lens[given.prefix_chunk_idx]
            else:
                cu_k = bounds(given.seq_lens) if given.mha_one_shot else None
            cu_k = None if cu_k is None else cu_k[: len(step.rows) + 1]
            step.unpaged[which] = Batch.from_varlen(step.cu_q(), cu_k)
        return self.attend_to(q, k, v, step.unpaged[which], prefix, bool(given.mha_return_lse))
