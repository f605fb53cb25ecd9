"""What each lane computes, for the instructions that take values and give one."""

import operator

import numpy as np

from emulator.formats import to_bf16, to_fp16
from emulator.wave import LANE

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


def fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)


def _exact(function):
    return lambda a: function(a.astype(np.float64)).astype(np.float32)


def _to_integer(dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.nan_to_num(a.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def _low(bits, width):
    """Signed, if `bits` is."""
    return bits << 32 - width >> 32 - width


def _extract(bits, first, width):
    width = (width & 31).astype(bits.dtype)
    return np.where(width == 0, 0, _low(bits >> (first & 31).astype(bits.dtype), width))


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 take a byte, 8 to 11 spread a half's sign, 12 gives 0, and any higher 255."""
    choices = np.zeros((64, 14), np.uint8)
    choices[:, :8] = np.stack([low, high], 1).view(np.uint8)
    choices[:, 8:12], choices[:, 13] = (choices[:, 1:8:2] >> 7) * 255, 255
    return choices[LANE.repeat(4), np.minimum(selectors.view(np.uint8), 13)].view(np.uint32)


def _bits_below_lane(first):
    return lambda mask, start: start + sum((mask >> n & 1) * (first + n < LANE) for n in range(32))


# The sources' kinds, as `Wave.read` names them, and the function. A missing last source is the target.
OPERATIONS = {
    "mov_b32": ("u", np.copy),
    "mov_b64": ("q", np.copy),
    "accvgpr_read_b32": ("u", np.copy),
    "accvgpr_write_b32": ("u", np.copy),
    "accvgpr_mov_b32": ("u", np.copy),
    # Bits
    "not_b32": ("u", operator.inv),
    "and_b32": ("uu", operator.and_),
    "or_b32": ("uu", operator.or_),
    "xor_b32": ("uu", operator.xor),
    "xnor_b32": ("uu", lambda a, b: ~(a ^ b)),
    "or3_b32": ("uuu", lambda a, b, c: a | b | c),
    "and_or_b32": ("uuu", lambda a, b, c: a & b | c),
    "bfi_b32": ("uuu", lambda a, b, c: a & b | ~a & c),
    "bfe_u32": ("uuu", _extract),
    "bfe_i32": ("iuu", _extract),
    "bfrev_b32": ("u", lambda a: sum((a >> n & 1) << 31 - n for n in range(32))),
    "perm_b32": ("uuu", _permute_bytes),
    "mbcnt_lo_u32_b32": ("uu", _bits_below_lane(0)),
    "mbcnt_hi_u32_b32": ("uu", _bits_below_lane(32)),
    # Shifts
    "lshlrev_b16": ("uu", lambda a, b: _low(b << (a & 15), 16)),
    "lshrrev_b16": ("uu", lambda a, b: _low(b, 16) >> (a & 15)),
    "ashrrev_i16": ("ii", lambda a, b: _low(b, 16) >> (a & 15) & 0xFFFF),
    "lshlrev_b32": ("uu", lambda a, b: b << (a & 31)),
    "lshrrev_b32": ("uu", lambda a, b: b >> (a & 31)),
    "ashrrev_i32": ("ii", lambda a, b: b >> (a & 31)),
    "lshlrev_b64": ("uq", lambda a, b: b << (a & 63)),
    "lshrrev_b64": ("uq", lambda a, b: b >> (a & 63)),
    "ashrrev_i64": ("iq", lambda a, b: b.view(np.int64) >> (a & 63)),
    "alignbit_b32": ("uuu", lambda a, b, c: (a.astype(np.uint64) << 32 | b) >> (c & 31)),
    "lshl_or_b32": ("uuu", lambda a, b, c: a << (b & 31) | c),
    "lshl_add_u32": ("uuu", lambda a, b, c: (a << (b & 31)) + c),
    "lshl_add_u64": ("quq", lambda a, b, c: (a << (b & 7)) + c),
    "add_lshl_u32": ("uuu", lambda a, b, c: (a + b) << (c & 31)),
    # Integers
    "add_u16": ("uu", lambda a, b: _low(a + b, 16)),
    "sub_u16": ("uu", lambda a, b: _low(a - b, 16)),
    "mul_lo_u16": ("uu", lambda a, b: _low(a * b, 16)),
    "mad_legacy_u16": ("uuu", lambda a, b, c: _low(a * b + c, 16)),
    "add_u32": ("uu", operator.add),
    "sub_u32": ("uu", operator.sub),
    "subrev_u32": ("uu", lambda a, b: b - a),
    "add3_u32": ("uuu", lambda a, b, c: a + b + c),
    "xad_u32": ("uuu", lambda a, b, c: (a ^ b) + c),
    "mul_lo_u32": ("uu", operator.mul),
    "mul_hi_u32": ("uu", lambda a, b: a.astype(np.uint64) * b >> 32),
    "mul_hi_i32": ("ii", lambda a, b: a.astype(np.int64) * b >> 32),
    "mul_u32_u24": ("uu", lambda a, b: _low(a, 24) * _low(b, 24)),
    "mul_i32_i24": ("ii", lambda a, b: _low(a, 24) * _low(b, 24)),
    "mul_hi_u32_u24": ("uu", lambda a, b: _low(a, 24).astype(np.uint64) * _low(b, 24) >> 32),
    "mul_hi_i32_i24": ("ii", lambda a, b: _low(a, 24).astype(np.int64) * _low(b, 24) >> 32),
    "mad_u32_u24": ("uuu", lambda a, b, c: _low(a, 24) * _low(b, 24) + c),
    "mad_i32_i24": ("iii", lambda a, b, c: _low(a, 24) * _low(b, 24) + c),
    "min_u32": ("uu", np.minimum),
    "min_i32": ("ii", np.minimum),
    "max_u32": ("uu", np.maximum),
    "max_i32": ("ii", np.maximum),
    "min3_u32": ("uuu", lambda *sources: np.minimum.reduce(sources)),
    "min3_i32": ("iii", lambda *sources: np.minimum.reduce(sources)),
    "max3_u32": ("uuu", lambda *sources: np.maximum.reduce(sources)),
    "max3_i32": ("iii", lambda *sources: np.maximum.reduce(sources)),
    "med3_i32": ("iii", lambda *sources: np.sort(sources, 0)[1]),
    # Floating point
    "add_f32": ("ff", operator.add),
    "sub_f32": ("ff", operator.sub),
    "subrev_f32": ("ff", lambda a, b: b - a),
    "mul_f32": ("ff", operator.mul),
    "mul_f16": ("hh", lambda a, b: to_fp16(a * b)),
    "fma_f32": ("fff", fma),
    "fmac_f32": ("fff", fma),
    "fmaak_f32": ("fff", fma),
    "fmamk_f32": ("fff", fma),
    "madmk_f32": ("fff", lambda a, b, c: a * b + c),
    "min_f32": ("ff", np.fmin),
    "max_f32": ("ff", np.fmax),
    "max3_f32": ("fff", lambda a, b, c: np.fmax(np.fmax(a, b), c)),
    "ldexp_f32": ("fi", np.ldexp),
    "trunc_f32": ("f", np.trunc),
    "rndne_f32": ("f", np.rint),
    "exp_f32": ("f", _exact(lambda a: np.where(a < -126, 0, np.exp2(a)))),  # never subnormal
    "log_f32": ("f", _exact(np.log2)),
    "rcp_f32": ("f", np.reciprocal),
    "rcp_iflag_f32": ("f", np.reciprocal),
    # The last step of a division takes the quotient whole, so the steps before it do not count.
    "div_fmas_f32": ("fff", fma),
    "div_fixup_f32": ("fff", lambda _, divisor, dividend: dividend / divisor),
    # Conversions
    "cvt_f32_u32": ("u", np.float32),
    "cvt_f32_ubyte0": ("u", lambda a: np.float32(a & 255)),
    "cvt_f32_i32": ("i", np.float32),
    "cvt_f32_f16": ("h", np.float32),
    "cvt_f32_bf16": ("u", lambda a: a << 16),
    "cvt_u32_f32": ("f", _to_integer(np.uint32)),
    "cvt_i32_f32": ("f", _to_integer(np.int32)),
    "cvt_f16_f32": ("f", to_fp16),
    "cvt_pk_f16_f32": ("ff", lambda a, b: to_fp16(a) | to_fp16(b) << 16),
    "cvt_pk_bf16_f32": ("ff", lambda a, b: to_bf16(a) | to_bf16(b) << 16),
    "pack_b32_f16": ("hh", lambda a, b: to_fp16(a) | to_fp16(b) << 16),
}

CLAMPED = {"sub_u32": lambda a, b: a - np.minimum(a, b)}
"""What some become with the modifier `clamp`."""
