"""The online softmax, in base 2, and O += P V."""

import math
from typing import NamedTuple

import triton.language as tl

from pagefill.backends.gpu import Args
from pagefill.backends.triton.device.keys import KeyLocations, load_scales, load_values
from pagefill.backends.triton.device.rows import Item, PackedRows
from pagefill.backends.triton.device.scores import LOG2E, multiplier
from pagefill.jit.triton_language import jit, number_at
from pagefill.planner.stages.args import RECORD

LN2 = tl.constexpr(math.log(2))
NO_MAX = tl.constexpr(-3e38)
"""Of a row that has seen no key. Being finite, it gives a masked key P = 0 rather than NaN."""
MAX_OFFSET = tl.constexpr(7)
"""The largest element of a tile's narrow P is 2^MAX_OFFSET, near the top of either kind of e4m3."""
MAX_LAG = tl.constexpr(40)
"""How far below the row max a reference may lie, so that the sums stay finite."""


class Softmax(NamedTuple):
    row_max: tl.tensor
    """The highest score so far."""
    reference: tl.tensor
    """The score that has P = 1, in `row_sum` and `out`. It is the row max, unless P is FP8."""
    row_sum: tl.tensor
    out: tl.tensor


@jit
def init_softmax(B: tl.constexpr) -> Softmax:
    row_max = tl.full([B.tile_rows], NO_MAX, tl.float32)
    return Softmax(
        row_max, row_max, tl.zeros_like(row_max), tl.zeros([B.tile_rows, B.value_width], tl.float32)
    )


@jit
def softmax_step(
    a: Args,
    item: Item,
    state: Softmax,
    s: tl.tensor,
    locations: KeyLocations,
    seen: tl.tensor,
    column: tl.tensor,
    B: tl.constexpr,
) -> Softmax:
    """Add a tile with scores `s`. A row that sees none of its keys is left as it was, bit for bit."""
    FP8: tl.constexpr = B.dot_type.primitive_bitwidth == 8
    values = load_values(a, item, locations, seen, column, B)
    factor = multiplier(a, B)
    tile_max = tl.max(s, 1) * factor
    if FP8:  # against the tile's own maximum, weak keys survive beside a strong one far away
        row_max = tl.maximum(state.row_max, tile_max)
        has_keys = tile_max > NO_MAX
        reference = tl.maximum(tile_max, row_max - MAX_LAG) - MAX_OFFSET
        reference = tl.where(has_keys, reference, state.reference)
    else:
        row_max = tl.maximum(state.reference, tile_max)
        reference = row_max
    correction = tl.exp2(state.reference - reference)
    p = exponentiate(s, factor, reference)

    if B.features.v_scale == "token":
        scaled = p * load_scales(a.options.v_scale, item, locations, seen, B)[None, :]
        out = add_scaled(state.out * correction[:, None], scaled, values, B)
    else:
        if FP8:  # so that its rounding cancels, and an element that underflows leaves the denominator too
            p = round_to_e4m3(p) if B.uses_ptxas else p.to(B.dot_type).to(tl.float32)
        rounded = round_to_bf16(p) if B.emulates_bf16 and B.dot_type == tl.bfloat16 else p.to(B.dot_type)
        if B.narrow_sums:  # over a long context the sums would drift
            out = tl.fma(state.out, correction[:, None], tl.dot(rounded, values))
        else:
            out = tl.dot(rounded, values, state.out * correction[:, None], input_precision="ieee")
    row_sum = tl.fma(state.row_sum, correction, tl.sum(p, 1))
    return Softmax(row_max, reference, row_sum, out)


@jit
def exponentiate(s: tl.tensor, factor: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """2^(s * factor - reference).

    The multiply-add is exact and the reference is rounded, so the largest exponent is that rounding error,
    not 0. From 2^23 on it would take P out of range. There both terms are scaled down by a power of two,
    which changes a weight no more than does rounding its score.
    """
    binade = tl.maximum(reference.to(tl.int32, bitcast=True) & 0x7F800000, (127 + 22) << 23)
    shrink = ((127 << 23) - (binade - ((127 + 22) << 23))).to(tl.float32, bitcast=True)
    factor = tl.maximum(factor * shrink, 2.0**-126)  # a masked score times 0 would be NaN
    return tl.exp2(tl.fma(s, factor[:, None], -(reference * shrink)[:, None]))


@jit
def round_to_e4m3(p: tl.tensor) -> tl.tensor:
    """As fp32, by adding and taking away a number whose last bit is worth one step.

    Converting there and back would be shorter. But where the FP8 values also feed a product, ptxas 12.8 reads
    half of them before it has written them.
    """
    binade = (p.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    binade = tl.maximum(binade, 2.0**-6)  # the steps of subnormals are no finer
    return tl.fma(binade, -(2.0**20), tl.fma(binade, 2.0**20, p))


@jit
def round_to_bf16(p: tl.tensor) -> tl.tensor:
    """To the nearest, ties to even. Triton's own takes twice the instructions, to keep every NaN.

    Here a NaN may become a number, since it reaches the result through the row sum.
    """
    bits = p.to(tl.uint32, bitcast=True)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit
def add_scaled(out: tl.tensor, p: tl.tensor, values: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A P that carries V's scales may have any size, so a narrow type gets each row's at its own."""
    if B.dot_type == tl.bfloat16 or B.dot_type == tl.float32:
        out = tl.dot(p.to(B.dot_type), values, out, input_precision="ieee")
    else:
        unit = tl.maximum(tl.max(tl.abs(p), 1), 2.0**-100) * 2.0**-MAX_OFFSET
        rounded = (p * (1 / unit)[:, None]).to(B.dot_type)
        out = tl.fma(tl.dot(rounded, values), unit[:, None], out)
    return out


@jit
def finalize_softmax(
    a: Args, item: Item, rows: PackedRows, state: Softmax, B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output, and lse."""
    reference, row_sum = state.reference, state.row_sum
    norm = tl.full([B.tile_rows], a.value_factor, tl.float32)
    if B.features.v_scale == "head":
        norm *= tl.load(number_at(a.options.v_scale, 0, 0, item.head), item.kv_len > 0, other=1.0)
    if B.features.sink_logits:  # a key with no value, which only the first split has
        first = tl.load(item.record + RECORD.FIRST_STEP) == 0
        sink = tl.load(number_at(a.options.sink_logits, 0, 0, rows.q_head), first, other=-math.inf) * LOG2E
        reference = tl.maximum(reference, sink)
        correction = tl.exp2(state.reference - reference)
        row_sum = tl.fma(row_sum, correction, tl.exp2(sink - reference))
        norm *= correction
    row_sum = tl.where(item.flagged, math.nan, row_sum)
    norm = tl.where(row_sum == 0, 0.0, norm / row_sum)
    return state.out * norm[:, None], (reference + tl.log2(row_sum)) * LN2
