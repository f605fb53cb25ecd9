"""Reads a KV cache's layout from the rank and strides of its tensors."""

from typing import Literal, NamedTuple

import torch

from pagefill.errors import PagefillError, refusal, require_tensor, shown
from pagefill.spec.packed import FORMATS, PackedFormat

Layout = Literal["slots", "paged", "vectorized"]

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
WIDE = (torch.bfloat16, torch.float16, torch.float32)
VECTOR_BYTES = 16

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SHAPES = "[slots, H, D], [P, S, H, D], or the vectorized pair K [P, H, D/x, S, x] and V [P, H, S/x, Dv, x]"


class Strides(NamedTuple):
    """In elements. Inside one page and head of the vectorized layout all is dense, and `row` is 0."""

    page: int
    row: int
    head: int


class Cache(NamedTuple):
    """A cache's geometry. `[slots, H, D]` is `slots` pages of one token.

    With x = 16 bytes of elements, the vectorized layout keeps channel d of row s of a page and head at
    `(d // x * S + s) * x + d % x` in K, and at `(s // x * Dv + d) * x + s % x` in V.
    """

    layout: Layout
    dtype: torch.dtype
    pages: int
    page_size: int
    heads: int
    head_size: int
    value_size: int
    k_strides: Strides
    v_strides: Strides
    packed: PackedFormat | None = None
    """If tokens are bytes of this format. The dtype is then that of its quantised values."""

    @property
    def order(self) -> str:
        """The layout, as build keys and `pagefill warm` name it."""
        formats = (name for name, packed in FORMATS.items() if packed == self.packed)
        return next(formats, "vectorized" if self.layout == "vectorized" else "linear")

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    @property
    def may_be_latent(self) -> bool:
        """Whether V is the leading channels of K if the two start at one address."""
        same_rows = self.layout != "vectorized" and self.k_strides == self.v_strides
        return same_rows and self.value_size <= self.head_size


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as signed integers, which can be moved whatever the number format."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def require_elements(name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor unless it holds a type that attention is done in, with adjacent last-axis elements."""
    if tensor.dtype == torch.uint8:
        raise refusal(name, "uint8", f"a float type; for FP8 bytes pass {name}.view(torch.float8_e4m3fn)")
    if tensor.dtype not in WIDE + FP8:
        raise refusal(name, dtype_name(tensor.dtype), f"one of {', '.join(map(dtype_name, WIDE + FP8))}")
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise refusal(name, f"strided {list(tensor.stride())}", "a stride of 1 on the last axis")


def describe_cache(k_cache: torch.Tensor, v_cache: torch.Tensor | None, cache_format: str = "") -> Cache:
    """Check the pair and return its geometry. Without `v_cache`, V is described as K itself."""
    k = require_tensor("k_cache", k_cache)
    if cache_format:
        return _packed(k, FORMATS[cache_format])
    if k.dim() not in (3, 4, 5):
        raise refusal("k_cache", shown(k), _SHAPES)
    require_elements("k_cache", k)
    if v_cache is None:
        v = k
    else:
        v = require_tensor("v_cache", v_cache, k.device)
        if v.dim() != k.dim() or v.dtype != k.dtype:
            raise refusal("v_cache", shown(v), f"the rank and dtype of k_cache, {shown(k)}")
        require_elements("v_cache", v)
    cache = _vectorized(k, v_cache) if k.dim() == 5 else _linear(k, v)
    if 0 in (cache.page_size, cache.heads, cache.head_size):
        raise refusal("k_cache", shown(k), "a page size, head count and head size of at least 1")
    if cache.value_size == 0:
        raise refusal("v_cache", shown(v), "a head size of at least 1")
    return cache


def _linear(k: torch.Tensor, v: torch.Tensor) -> Cache:
    if v.shape[:-1] != k.shape[:-1]:
        raise refusal("v_cache", shown(v), f"the shape of k_cache, {list(k.shape)}, up to the last axis")
    paged = k.dim() == 4
    k_strides, v_strides = (Strides(t.stride(0), t.stride(1) if paged else 0, t.stride(-2)) for t in (k, v))
    pages, page_size, heads = k.shape[0], k.shape[1] if paged else 1, k.shape[-2]
    layout: Layout = "paged" if paged else "slots"
    return Cache(layout, k.dtype, pages, page_size, heads, k.shape[-1], v.shape[-1], k_strides, v_strides)


def _packed(data: torch.Tensor, packed: PackedFormat) -> Cache:
    """`packed_view` has checked it."""
    cache = _linear(data, data)
    strides = Strides(*(step if step % VECTOR_BYTES == 0 else 0 for step in cache.k_strides))  # of lone rows
    sizes = packed.quantised + packed.plain, packed.quantised
    return Cache(
        cache.layout, torch.float8_e4m3fn, cache.pages, cache.page_size, 1, *sizes, strides, strides, packed
    )


def _vectorized(k: torch.Tensor, v: torch.Tensor | None) -> Cache:
    if v is None:
        raise PagefillError("v_cache is None, but V of a vectorized cache is no view of K; expected a tensor")
    pages, heads, vectors, page_size, x = k.shape
    wanted = VECTOR_BYTES // k.element_size()
    if x != wanted or page_size % x:
        raise refusal("k_cache", shown(k), f"[P, H, D/x, S, x] with x = {wanted} and S a multiple of x")
    if v.shape != (pages, heads, page_size // x, v.shape[3], x):
        raise refusal("v_cache", shown(v), f"[{pages}, {heads}, {page_size // x}, Dv, {x}], to match k_cache")
    _require_dense_heads("k_cache", k, 2)
    _require_dense_heads("v_cache", v, 2)
    k_strides, v_strides = (Strides(t.stride(0), 0, t.stride(1)) for t in (k, v))
    return Cache(
        "vectorized", k.dtype, pages, page_size, heads, vectors * x, v.shape[3], k_strides, v_strides
    )


def _require_dense_heads(name: str, tensor: torch.Tensor, first_axis: int) -> None:
    dense = 1
    for axis in reversed(range(first_axis, tensor.dim())):
        if tensor.shape[axis] > 1 and tensor.stride(axis) != dense and tensor.numel() > 0:
            accepted = f"dense axes from axis {first_axis} on, as the vectorized layout has"
            raise refusal(name, f"strided {list(tensor.stride())}", accepted)
        dense *= tensor.shape[axis]


def vectorized_view(k_cache: torch.Tensor, v_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """K `[P, H, D/x, S, x]` and V `[P, H, S/x, Dv, x]` over the same bytes, with x = 16 bytes of elements.

    For a cache whose bytes are already shuffled but which is typed `[P, S, H, D]`, as vLLM's is on ROCm.
    Nothing is copied or moved.
    """
    cache = describe_cache(k_cache, require_tensor("v_cache", v_cache))
    x = VECTOR_BYTES // k_cache.element_size()
    pages, size, heads = cache.pages, cache.page_size, cache.heads
    if cache.layout != "paged" or size % x or cache.head_size % x:
        raise refusal("k_cache", shown(k_cache), f"[P, S, H, D] with S and D multiples of {x}")
    _require_dense_heads("k_cache", k_cache, 1)
    _require_dense_heads("v_cache", v_cache, 1)
    return (
        k_cache.view(pages, heads, cache.head_size // x, size, x),
        v_cache.view(pages, heads, size // x, cache.value_size, x),
    )
