"""Caches whose tokens hold quantised values, their scales and plain values side by side, as bytes."""

from typing import NamedTuple

import torch

from pagefill.errors import refusal, require_choice, require_tensor, shown


class PackedFormat(NamedTuple):
    """A token is `quantised` e4m3 values, an fp32 scale for each `block` of them, and `plain` bf16 values.

    K is all the values, and V the quantised ones.
    """

    quantised: int
    block: int
    plain: int

    @property
    def plain_at(self) -> int:
        return self.quantised + 4 * (self.quantised // self.block)

    @property
    def nbytes(self) -> int:
        return self.plain_at + 2 * self.plain


FORMATS = {"deepseek_v32": PackedFormat(512, 128, 64)}


class Packed(NamedTuple):
    """K or V of a packed cache. Only pagefill's calls look inside."""

    data: torch.Tensor
    format: str
    side: str


def packed_view(cache: torch.Tensor, format: str) -> tuple[Packed, Packed]:
    """A `(k_cache, v_cache)` pair for `attention`, `write_kv` and `gather`. Nothing is copied.

    Args:
        cache: uint8 `[P, S, 1, bytes]`, `[P, S, bytes]` or `[slots, 1, bytes]`.
        format: "deepseek_v32", whose 656 bytes are 512 e4m3 values, an fp32 scale for each 128 of them, and
            64 bf16 values. K is all 576, and V the first 512.
    """
    nbytes = FORMATS[require_choice("format", format, FORMATS)].nbytes
    require_tensor("cache", cache)
    has_one_head = cache.dim() == 3 or (cache.dim() == 4 and cache.shape[2] == 1)
    if cache.dtype != torch.uint8 or not has_one_head or cache.shape[-1] != nbytes or cache.shape[1] == 0:
        accepted = f"uint8 [P, S, 1, {nbytes}], [P, S, {nbytes}] or [slots, 1, {nbytes}]"
        raise refusal("cache", shown(cache), accepted)
    if cache.stride(-1) != 1 or any(cache.shape[axis] > 1 and cache.stride(axis) % 16 for axis in (0, 1)):
        raise refusal(
            "cache", f"strided {list(cache.stride())}", "adjacent bytes, and tokens a multiple of 16 apart"
        )
    data = cache.unsqueeze(2) if cache.dim() == 3 and cache.shape[1] != 1 else cache
    return Packed(data, format, "k"), Packed(data, format, "v")


def unpacked(k_cache: Packed, v_cache: object, may_lack_v: bool = False) -> tuple[torch.Tensor, str]:
    """The bytes and the format of a pair."""
    if k_cache.side != "k":
        raise refusal("k_cache", "the second of a packed_view", "the first")
    is_pair = isinstance(v_cache, Packed) and v_cache.side == "v" and v_cache.data is k_cache.data
    if not (is_pair or (may_lack_v and v_cache is None)):
        found = "from another packed_view, or its first" if isinstance(v_cache, Packed) else shown(v_cache)
        raise refusal("v_cache", found, "the second of the packed_view that k_cache is from")
    return k_cache.data, k_cache.format


def require_aligned(data: torch.Tensor) -> None:
    if data.data_ptr() % 16:
        raise refusal("k_cache", "a packed_view of bytes that start off a multiple of 16", "aligned ones")
