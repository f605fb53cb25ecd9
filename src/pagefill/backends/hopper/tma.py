"""TMA loads: when a cache allows them, and the tensor maps that describe it.

A TMA box is a run of adjacent keys of one head. A map's first four axes walk one box in the order of its
tile (tiles.cuh). The fifth is a plain offset into the cache, so one map serves any page, head and stride
order.
"""

import math
from typing import NamedTuple

from pagefill.backends.hopper.tiling import Tiling, round_up
from pagefill.jit.driver import MapShape
from pagefill.spec.cache import VECTOR_BYTES, Strides
from pagefill.spec.problem import Problem


class _Axis(NamedTuple):
    size: int
    box_size: int
    stride: int
    """In bytes."""


class TensorMap(NamedTuple):
    shape: MapShape
    steps: tuple[int, ...]
    """Along the axis of offsets: from page to page, from box to box within a page, and from head to head."""


class TmaLoads(NamedTuple):
    keys: int
    """In one TMA box."""
    k: TensorMap
    v: TensorMap
    """Unused if V comes with K's tile, or is transposed, in plain runs of bytes."""


def choose_tma_loads(problem: Problem, tiling: Tiling) -> TmaLoads | None:
    """The largest TMA boxes that never straddle a page, or None if rows must come by cp.async."""
    cache, size = problem.cache, problem.cache.dtype.itemsize
    keys = math.gcd(problem.adjacent_keys, tiling.tile_keys)
    grain = VECTOR_BYTES // size if cache.layout == "vectorized" else 8
    if keys % grain or problem.alignment < VECTOR_BYTES or cache.pages == 0 or cache.packed:
        return None
    k_bytes, v_bytes, width = cache.head_size * size, cache.value_size * size, tiling.value_width
    if cache.layout == "vectorized":
        depth = round_up(cache.head_size, 32 // problem.q_dtype.itemsize)
        k_axes = [
            _Axis(128, 128, 1),
            _Axis(k_bytes // 16, depth * size // 16, cache.page_size * 16),
            _Axis(keys // 8, keys // 8, 128),
        ]
        v_axes = [
            _Axis(128, 128, 1),
            _Axis(cache.value_size // 8, width // 8, 128),
            _Axis(keys // grain, keys // grain, cache.value_size * 16),
        ]
        k = _with_offset_axis(problem, cache.k_strides, [*k_axes, _Axis(1, 1, 128)], 16, keys)
        v = _with_offset_axis(problem, cache.v_strides, [*v_axes, _Axis(1, 1, 128)], v_bytes, keys)
    else:
        k = _linear_map(problem, cache.k_strides, k_bytes, k_bytes, keys)
        unmapped = problem.v_transposed or tiling.latent
        v = k if unmapped else _linear_map(problem, cache.v_strides, v_bytes, width * size, keys)
    return TmaLoads(keys, k, v) if k and v else None


def _linear_map(
    problem: Problem, strides: Strides, row_bytes: int, tile_bytes: int, keys: int
) -> TensorMap | None:
    cache = problem.cache
    pitch = (strides.page if cache.page_size == 1 else strides.row) * cache.dtype.itemsize
    # A box is clipped only at the end of an axis, so only a row of one slab can stop short of a whole one.
    if row_bytes % (128 if row_bytes > 128 else 16) or pitch == 0 or pitch % 16:
        return None
    axes = [
        _Axis(min(row_bytes, 128), 128, 1),  # the bytes of a slab
        _Axis(8, 8, pitch),  # the rows of an octet
        _Axis(-(-row_bytes // 128), -(-tile_bytes // 128), 128),  # slabs
        _Axis(keys // 8, keys // 8, 8 * pitch),  # octets
    ]
    return _with_offset_axis(problem, strides, axes, pitch, keys)


def _with_offset_axis(
    problem: Problem, strides: Strides, axes: list[_Axis], key_pitch: int, keys: int
) -> TensorMap | None:
    """Add the fifth axis to a box's four. Keys lie `key_pitch` apart."""
    cache, size = problem.cache, problem.cache.dtype.itemsize
    moves = [
        (cache.pages - 1, strides.page * size),
        ((cache.page_size - 1) // keys, keys * key_pitch),
        (cache.heads - 1, strides.head * size),
    ]
    common = math.gcd(2**20, *(stride for count, stride in moves if count))
    offsets = sum(count * stride for count, stride in moves) // common + 1
    if common < 16 or offsets > 2**31 or any(axis.stride >= 2**40 for axis in axes):
        return None
    sizes, box, byte_strides = zip(*axes, _Axis(offsets, 1, common), strict=True)
    shape = MapShape(sizes, byte_strides[1:], box, swizzled=cache.layout != "vectorized")
    return TensorMap(shape, tuple(stride // common if count else 0 for count, stride in moves))
