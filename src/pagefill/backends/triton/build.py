"""A build: everything that shapes the kernels' code, and nothing that varies by batch."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pagefill.backends.triton.chips import Chip
from pagefill.backends.triton.tiling import Tiling
from pagefill.jit.triton_language import TYPES
from pagefill.kv.addressing import power_of_two
from pagefill.kv.elements import Format, format_of
from pagefill.planner.plan_format import row_merge_rows
from pagefill.spec.cache import VECTOR_BYTES
from pagefill.spec.problem import Problem
from pagefill.spec.table import Form, Rule


class Build(NamedTuple):
    """The kernels see it as the constant `B`."""

    q_type: tl.dtype
    """As loaded: int8 for a format of FP8 that the chip does not know."""
    kv_type: tl.dtype
    out_type: tl.dtype
    dot_type: tl.dtype
    """Of both products' operands."""
    kv_format: Format
    wide_format: Format
    """What int8 is widened to."""

    head_size: int
    main_width: int
    rest_width: int
    """Q K^T is taken in two parts, each a power of two wide, so that 192 does not cost 256. This may be 0."""
    value_size: int
    value_width: int
    slices: int
    """The programs that share a row tile, each with `value_width` columns of V."""
    group: int

    form: Form
    vectorized: bool
    page_size: int
    grain: int
    """Aligned runs of this many keys lie one row apart, and so share a look-up. It divides `tile_keys`."""
    packed_channels: int
    """Those of a packed cache that are quantised; 0 for another cache."""
    scale_block: int
    vector: int
    """The cache's elements in 16 bytes."""
    index_type: tl.dtype
    """Holds a page's stride, and any offset inside a page or a run."""
    alignment: int
    out_alignment: int

    rule: Rule
    causal: bool
    features: Any
    scales_late: bool
    """Whether the scores' factor is one positive number that the exponential's multiply-add can apply."""
    fast_tanh: bool
    narrow_sums: bool
    """Whether the matrix units add with fewer bits than fp32, as NVIDIA's do for FP8."""
    uses_ptxas: bool
    """Whether it is for one of NVIDIA's chips, whose assembler has faults that the code must avoid."""
    emulates_bf16: bool
    """Whether the chip lacks an instruction that rounds to bf16."""

    tile_rows: int
    tile_keys: int
    edge_stages: int


class MergeBuild(NamedTuple):
    """The part of a build that the merge depends on. Many builds share it."""

    out_type: tl.dtype
    out_alignment: int
    value_size: int
    value_width: int
    group: int
    tile_rows: int
    row_merge_rows: int

    @classmethod
    def of(cls, build: Build) -> "MergeBuild":
        width = power_of_two(build.value_width * build.slices)
        rows = build.group, build.tile_rows, row_merge_rows(build.group, build.tile_rows)
        return cls(build.out_type, build.out_alignment, build.value_size, width, *rows)


def describe_build(problem: Problem, chip: Chip, tiling: Tiling) -> Build:
    cache, q_dtype, features = problem.cache, problem.q_dtype, problem.features
    dot_dtype = q_dtype if q_dtype.itemsize > 1 or q_dtype == chip.fp8 else torch.float16
    least = 32 if dot_dtype.itemsize == 1 else 16
    main_width, rest_width = _widths(cache.head_size, least)
    nvidia = chip.family != "amd"
    narrow_sums = nvidia and dot_dtype.itemsize == 1
    # Where a tile's P V is made beside the output, the two must share the registers.
    apart = narrow_sums or (features.v_scale == "token" and dot_dtype in (torch.float16, chip.fp8))
    # V's tile takes K's place in shared memory. If it is swizzled more narrowly, ptxas 12.8 makes its wgmma
    # descriptors from a register that it has yet to write. Rows of 64 elements or more are swizzled alike.
    narrowest = min(main_width, 64) if chip.family == "hopper" and dot_dtype.itemsize == 2 else least
    widest = 128 if apart else 512 if tiling.mfma_size == 16 else 256  # a wave then has only 16 rows
    value_width = min(max(power_of_two(cache.value_size), narrowest), widest)
    numbers = features.q_scale == "number" and features.k_scale != "head"

    def loaded(dtype: torch.dtype) -> tl.dtype:
        return TYPES[dtype] if dtype.itemsize > 1 or dtype == chip.fp8 else tl.int8

    return Build(
        q_type=loaded(q_dtype),
        kv_type=loaded(cache.dtype),
        out_type=TYPES[problem.out_dtype],
        dot_type=TYPES[dot_dtype],
        kv_format=format_of(cache.dtype),
        wide_format=format_of(torch.bfloat16 if dot_dtype == torch.bfloat16 else torch.float16),
        head_size=cache.head_size,
        main_width=main_width,
        rest_width=rest_width,
        value_size=cache.value_size,
        value_width=value_width,
        slices=-(-cache.value_size // value_width),
        group=problem.group,
        form=problem.form,
        vectorized=cache.layout == "vectorized",
        page_size=cache.page_size,
        grain=math.gcd(problem.adjacent_keys, tiling.tile_keys),
        packed_channels=cache.packed.quantised if cache.packed else 0,
        scale_block=cache.packed.block if cache.packed else 1,
        vector=VECTOR_BYTES // cache.dtype.itemsize,
        index_type=tl.int64 if _reach(problem, tiling) >= 2**31 else tl.uint32,
        alignment=problem.alignment,
        out_alignment=problem.out_alignment,
        rule=problem.rule,
        causal=problem.masking.causal,
        features=features,
        scales_late=not features.alibi and (features.softcap or (numbers and not features.any_sign)),
        fast_tanh=features.softcap and nvidia and q_dtype != torch.float32,
        narrow_sums=narrow_sums,
        uses_ptxas=nvidia,
        emulates_bf16=chip.name in ("gfx90a", "gfx942"),
        tile_rows=tiling.tile_rows,
        tile_keys=tiling.tile_keys,
        edge_stages=tiling.edge_stages,
    )


def _widths(head_size: int, least: int) -> tuple[int, int]:
    whole = max(power_of_two(head_size), least)
    half = whole // 2
    rest = max(power_of_two(head_size - half), least)
    return (half, rest) if half >= 64 and rest < half else (whole, 0)


def _reach(problem: Problem, tiling: Tiling) -> int:
    cache = problem.cache
    pages = tiling.tile_keys if cache.page_size == 1 else 1
    return max(
        max(each.page * pages, each.row * cache.page_size) for each in (cache.k_strides, cache.v_strides)
    )
