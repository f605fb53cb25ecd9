"""Element types for Triton kernels. FP8 is handled as bytes, so that every format works on every chip."""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl

from pagefill.jit.triton_language import jit


class Format(NamedTuple):
    name: str
    largest: float
    mantissa: int
    bias: int
    nan: int
    """The bits of a NaN, as a signed integer."""
    width: int
    signed_zero: bool


@functools.cache
def format_of(dtype: torch.dtype) -> Format:
    info = torch.finfo(dtype)
    mantissa = {torch.float8_e4m3fnuz: 3}.get(dtype, round(-math.log2(info.eps)))
    unsigned_zero = dtype == torch.float8_e4m3fnuz
    bias, nan = 1 - round(math.log2(info.tiny)), -128 if unsigned_zero else -1
    return Format(info.dtype, info.max, mantissa, bias, nan, info.bits, not unsigned_zero)


@jit
def widen(bits: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    """The int16 bits of the same numbers as FP8 `bits` (int8), in fp16 or bf16. Nothing is rounded."""
    if SOURCE.mantissa == 2:  # e5m2 is the top of fp16
        value = (bits.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        # Laid out as fp16 with the top exponent bit clear, e4m3 is off by a power of two, subnormals too.
        value = ((bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 2.0 ** (15 - SOURCE.bias)
    if TARGET.name == "float16":
        wide = value.to(tl.int16, bitcast=True)
    else:
        wide = (value.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    if SOURCE.mantissa == 3:
        is_nan = (bits & 0x7F) == 0x7F if SOURCE.signed_zero else bits == SOURCE.nan
        wide = tl.where(is_nan, TARGET.nan, wide)
    return wide


@jit
def saturated(value: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """The bits of the finite number in `TARGET` that is nearest to fp32 `value`, ties to even. NaN stays."""
    magnitude = tl.minimum(tl.abs(value), TARGET.largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - TARGET.mantissa
    if DROPPED > 0:
        bits += (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1) - (127 - TARGET.bias << 23)
        bits >>= DROPPED
    if TARGET.bias < 127:
        # Adding a number whose last place is the smallest subnormal leaves their count in the low bits.
        MAGIC: tl.constexpr = 2.0 ** (24 - TARGET.bias - TARGET.mantissa)
        count = (magnitude + MAGIC).to(tl.int32, bitcast=True) & 0x7FFFFF
        bits = tl.where(magnitude < 2.0 ** (1 - TARGET.bias), count, bits)
    negative = value.to(tl.int32, bitcast=True) < 0
    if not TARGET.signed_zero:
        negative &= bits != 0
    bits |= tl.where(negative, -1 << TARGET.width - 1, 0)
    return tl.where(value != value, TARGET.nan, bits)
