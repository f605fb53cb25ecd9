"""The running softmax, in base 2, and its product with V."""

import math
from typing import NamedTuple

import triton.language as tl

from pagefill.backends.triton.device.args import Args, number_at, pointer
from pagefill.backends.triton.device.keys import Places, load_scales, load_values
from pagefill.backends.triton.device.rows import Item, Packed
from pagefill.backends.triton.device.scores import LOG2E, multiplier
from pagefill.jit.triton_language import inline
from pagefill.planner.stages.words import PART, RECORD

LN2 = tl.constexpr(math.log(2))
NO_PEAK = tl.constexpr(-3e38)
"""Of a row that has seen no key. Being finite, it gives a masked key weight 0 rather than NaN."""
LIFT = tl.constexpr(7)
"""A tile's largest narrow weight is 2^LIFT, near the top of either kind of e4m3."""
DEPTH = tl.constexpr(40)
"""How far below the peak a reference may lie, so that the sums stay finite."""


class Softmax(NamedTuple):
    peak: tl.tensor
    """The highest score so far."""
    reference: tl.tensor
    """The score that has weight 1, in `total` and `out`."""
    total: tl.tensor
    out: tl.tensor


@inline
def open_softmax(B: tl.constexpr) -> Softmax:
    peak = tl.full([B.tile_rows], NO_PEAK, tl.float32)
    return Softmax(peak, peak, tl.zeros_like(peak), tl.zeros([B.tile_rows, B.value_width], tl.float32))


@inline
def absorb(
    a: Args,
    item: Item,
    state: Softmax,
    s: tl.tensor,
    places: Places,
    seen: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> Softmax:
    """Add a tile with scores `s`. A row that sees none of its keys is left as it was, bit for bit."""
    FP8: tl.constexpr = B.dot_type.primitive_bitwidth == 8
    values = load_values(a, item, places, seen, column, B)
    factor = multiplier(a, B)
    top = tl.max(s, 1) * factor
    if FP8:  # against the tile's own maximum, weak keys survive beside a strong one far away
        peak = tl.maximum(state.peak, top)
        reference = tl.where(top > NO_PEAK, tl.maximum(top, peak - DEPTH) - LIFT, state.reference)
    else:
        peak = tl.maximum(state.reference, top)
        reference = peak
    shrink = tl.exp2(state.reference - reference)
    weights = tl.exp2(tl.fma(s, factor, -reference[:, None]))

    if B.v_scale == "token":
        scaled = weights * load_scales(a.v_scale, item, places, seen, B)[None, :]
        out = add_scaled(state.out * shrink[:, None], scaled, values, B)
    else:
        if FP8:  # so that their rounding cancels, and one that underflows leaves the denominator too
            weights = round_to_e4m3(weights)
        rounded = weights.to(B.dot_type)
        if B.narrow_sums:  # over a long context they would drift
            out = tl.fma(state.out, shrink[:, None], tl.dot(rounded, values))
        else:
            out = tl.dot(rounded, values, state.out * shrink[:, None], input_precision="ieee")
    return Softmax(peak, reference, tl.fma(state.total, shrink, tl.sum(weights, 1)), out)


@inline
def round_to_e4m3(weights: tl.tensor) -> tl.tensor:
    """As fp32, by adding and taking away a number whose last bit is worth one step.

    Converting there and back would be shorter. But where the FP8 values also feed a product, ptxas 12.8 reads
    half of them before it has written them.
    """
    binade = (weights.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    binade = tl.maximum(binade, 2.0**-6)  # the steps of subnormals are no finer
    return tl.fma(binade, -(2.0**20), tl.fma(binade, 2.0**20, weights))


@inline
def add_scaled(out: tl.tensor, weights: tl.tensor, values: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Weights that carry V's scales may have any size, so a narrow type gets each row's at its own."""
    if B.dot_type == tl.bfloat16 or B.dot_type == tl.float32:
        out = tl.dot(weights.to(B.dot_type), values, out, input_precision="ieee")
    else:
        unit = tl.maximum(tl.max(tl.abs(weights), 1), 2.0**-100) * 2.0**-LIFT
        out = tl.fma(tl.dot((weights * (1 / unit)[:, None]).to(B.dot_type), values), unit[:, None], out)
    return out


@inline
def close_softmax(
    a: Args, item: Item, rows: Packed, state: Softmax, B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output, and lse."""
    reference, total = state.reference, state.total
    norm = tl.full([B.tile_rows], a.value_factor, tl.float32)
    if B.v_scale == "head":
        norm *= tl.load(number_at(a.v_scale, 0, item.head), item.kv_len > 0, other=1.0)
    if B.sink_logits:  # a key with no value, which only the first part has
        first = tl.load(item.record + RECORD.FIRST_STEP) == 0
        sink = tl.load(pointer(a.sink_logits, tl.float32, 4) + rows.q_head, first, other=-math.inf) * LOG2E
        reference = tl.maximum(reference, sink)
        shrink = tl.exp2(state.reference - reference)
        total, norm = tl.fma(total, shrink, tl.exp2(sink - reference)), norm * shrink
    total = tl.where(tl.load(item.record + RECORD.PART) == PART.FLAGGED, math.nan, total)
    norm = tl.where(total == 0, 0.0, norm / total)
    return state.out * norm[:, None], (reference + tl.log2(total)) * LN2
