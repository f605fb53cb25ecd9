"""How a layer's K, V and scales lie in the one tensor that vLLM gives it. This needs no vLLM."""

from typing import NamedTuple

import torch

import pagefill

BY_TOKEN = "fp8_per_token_head"
E4M3_NAMES = ("fp8", "fp8_e4m3")
CACHE_NAMES = ("auto", "float16", "bfloat16", *E4M3_NAMES, "fp8_e5m2", BY_TOKEN)
"""The values of --kv-cache-dtype that are accepted."""

SCALE_BYTES = 16
"""What follows each row where scales go by token. Two fp32 need 8, but TMA needs rows at multiples of 16."""


class CacheFormat(NamedTuple):
    heads: int
    head_size: int
    fp8: torch.dtype | None
    """What the bytes of an FP8 cache hold."""
    by_token: bool
    shuffled: bool

    @classmethod
    def named(cls, name: str, heads: int, head_size: int, e4m3: torch.dtype, shuffled: bool) -> "CacheFormat":
        fp8 = torch.float8_e5m2 if name == "fp8_e5m2" else e4m3 if name.startswith("fp8") else None
        return cls(heads, head_size, fp8, name == BY_TOKEN, shuffled)

    def empty(self, pages: int, page_size: int, value_size: int, dtype: torch.dtype) -> torch.Tensor:
        """A meta tensor like the one that vLLM gives a layer of a model in `dtype`, in its default layout."""
        dtype, row = dtype if self.fp8 is None else torch.uint8, self.head_size + value_size
        if self.shuffled:
            halves = torch.empty(2, pages, page_size, self.heads * row // 2, dtype=dtype, device="meta")
            return halves.transpose(0, 1)
        shape = pages, page_size, self.heads, row + SCALE_BYTES * self.by_token
        return torch.empty(shape, dtype=dtype, device="meta").transpose(1, 2)

    def views(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
        """K, V and any scales by token, from `[P, H, S, row]` or the shuffled `[P, 2, S, H * D]`."""
        if self.fp8 is not None:
            kv_cache = kv_cache.view(self.fp8)
        if self.shuffled:
            return *pagefill.vectorized_view(*kv_cache.unflatten(-1, (self.heads, -1)).unbind(1)), {}
        rows, scales = kv_cache.transpose(1, 2), {}
        if self.by_token:
            rows, tail = rows[..., :-SCALE_BYTES], rows[..., -SCALE_BYTES:].view(torch.float32)
            scales = {"k_scale": tail[..., 0], "v_scale": tail[..., 1]}
        return rows[..., : self.head_size], rows[..., self.head_size :], scales
