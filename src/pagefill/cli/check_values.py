"""The values of AITER's prefill test, and the exact result for them."""

import functools
from dataclasses import dataclass, replace
from typing import cast

import torch

import pagefill
from pagefill import reference

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_FP8 = torch.float8_e4m3fn
SEED = 19378


@dataclass(frozen=True)
class Maths:
    """One request's sizes and options: all that its exact result depends on."""

    device: torch.device
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    fp8: bool = False
    peaked: bool = False
    """Whether FP8 gets the 16-bit cases' values. Over AITER's own, any weights give nearly V's mean."""
    causal: bool = True
    soft_cap: float = 0.0
    window: int = -1
    sink_size: int = 0
    sink_logit: float | None = None

    @property
    def sink_logits(self) -> torch.Tensor | None:
        if self.sink_logit is None:
            return None
        return torch.full((self.q_heads,), self.sink_logit, device=self.device)


def dense_values(maths: Maths) -> list[torch.Tensor]:
    """Dense q, K and V in 16 bits."""
    return _drawn(replace(maths, causal=True, soft_cap=0.0))


@functools.lru_cache(32)
def _drawn(maths: Maths) -> list[torch.Tensor]:
    """Uniform in [0, 1) for AITER's FP8; else normal, stretched to span +-5, or +-10 for q without sinks."""
    generator = torch.Generator().manual_seed(SEED)
    queries, keys = (
        (maths.q_len, maths.q_heads, maths.head_dim),
        (maths.kv_len, maths.kv_heads, maths.head_dim),
    )
    drawn = []
    for shape, reach in ((queries, 5 if maths.sink_size else 10), (keys, 5), (keys, 5)):
        if maths.fp8 and not maths.peaked:
            values = torch.rand(shape, generator=generator)
        else:
            values = torch.randn(shape, generator=generator)
            values = ((values - values.min()) / (values.max() - values.min()) * 2 - 1) * reach
        drawn.append(values.to(maths.device, _DTYPES[maths.dtype]))
    return drawn


def quantised(maths: Maths, block: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """q, K and V in FP8, each with a scale that broadcasts to it."""
    pairs = []
    for values, run in zip(dense_values(maths), (0, block, block), strict=True):
        peaks = values.float().abs()
        if run:
            padded = torch.nn.functional.pad(peaks.amax(2, keepdim=True), (0, 0, 0, 0, 0, -len(values) % run))
            peaks = padded.unflatten(0, (-1, run)).amax(1).repeat_interleave(run, 0)[: len(values)]
        scale = (peaks if run else peaks.max()) / torch.finfo(_FP8).max
        pairs.append(((values.float() / scale).to(_FP8), scale))
    return pairs


@functools.lru_cache(128)
def exact_result(maths: Maths, block: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The reference's out and lse on the 16-bit values or, given a `block`, on what FP8 keeps of them."""
    q, k, v = (
        dense_values(maths) if block is None else (x.float() * scale for x, scale in quantised(maths, block))
    )
    result = reference.attention(
        q,
        k,
        v,
        pagefill.Batch.from_varlen([0, maths.q_len], [0, maths.kv_len]),
        causal=maths.causal,
        softcap=maths.soft_cap or None,
        window=(maths.window, -1),
        sink_tokens=maths.sink_size,
        sink_logits=maths.sink_logits,
        return_lse=True,
    )
    out, lse = cast(tuple[torch.Tensor, torch.Tensor], result)
    return out.float(), lse.float()
