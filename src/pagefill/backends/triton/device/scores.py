"""From Q K^T to scores in base 2: scales, cap and ALiBi. An option that is off leaves no instruction."""

import math
from typing import NamedTuple

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.keys import KeyLocations, load_keys, load_scales
from pagefill.backends.triton.device.row_mask import key_positions, row_positions
from pagefill.backends.triton.device.rows import Item, PackedRows, key_field, load_queries
from pagefill.jit.triton_language import jit, number_at
from pagefill.planner.stages.args import RECORD

LOG2E = tl.constexpr(math.log2(math.e))


class Queries(NamedTuple):
    """What the rows bring to every tile."""

    main: tl.tensor
    rest: tl.tensor
    factor: tl.tensor
    slope: tl.tensor
    position: tl.tensor


@jit
def prepare_queries(a: Args, item: Item, rows: PackedRows, B: tl.constexpr) -> Queries:
    main = load_queries(a, rows, 0, B.main_width, B)
    rest = load_queries(a, rows, B.main_width, B.rest_width, B) if B.rest_width > 0 else main
    attends = item.kv_len > 0  # padding rows have neither scales nor slopes
    factor = tl.full([B.tile_rows], a.score_factor, tl.float32)
    if B.features.q_scale != "number":
        factor *= tl.load(number_at(a.options.q_scale, 0, rows.token, rows.q_head), attends, other=1.0)
    if B.features.k_scale == "head":
        factor *= tl.load(number_at(a.options.k_scale, 0, 0, item.head), attends, other=1.0)
    slope = tl.zeros_like(factor)
    if B.features.alibi:
        request = key_field(item, RECORD.REQUEST)
        slope = (
            tl.load(number_at(a.options.alibi_slopes, 0, request, rows.q_head), attends, other=0.0) * LOG2E
        )
    return Queries(main, rest, factor, slope, row_positions(a, item, rows, B))


@jit
def score(
    a: Args,
    item: Item,
    q: Queries,
    tile: tl.tensor,
    locations: KeyLocations,
    seen: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    """`[rows, keys]`, short of `multiplier`."""
    keys = load_keys(a, item, locations, seen, 0, B.main_width, B)
    s = tl.dot(q.main, tl.trans(keys), input_precision="ieee")
    if B.rest_width > 0:
        rest = load_keys(a, item, locations, seen, B.main_width, B.rest_width, B)
        s = tl.dot(q.rest, tl.trans(rest), s, input_precision="ieee")
    if B.features.k_scale == "token":
        s *= load_scales(a.options.k_scale, item, locations, seen, B)[None, :]
    if B.features.softcap:
        s = tanh(s * q.factor[:, None], B)
    if not B.scales_late:
        s *= a.cap_factor if B.features.softcap else q.factor[:, None]
    if B.features.alibi:
        distance = tl.abs(q.position[:, None] - key_positions(a, item, tile, B)[None, :])
        s = tl.fma(-q.slope[:, None], distance.to(tl.float32), s)
    return s


@jit
def multiplier(a: Args, B: tl.constexpr) -> tl.tensor:
    """A positive factor that scores still lack. The exponential's multiply-add applies it for nothing."""
    return tl.cast(
        (a.cap_factor if B.features.softcap else a.score_factor) if B.scales_late else 1.0, tl.float32
    )


@jit
def tanh(x: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.fast_tanh:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        square = x * x  # near 0 the quotient cancels, so the series takes over
        series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
        quotient = 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)
        y = tl.where(square < 0.09, tl.fma(series * square, x, x), quotient)
    return y
