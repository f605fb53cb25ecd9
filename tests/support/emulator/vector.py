"""The vector unit: how sources are selected and results placed, flags, and moves across lanes."""

import numpy as np

from emulator.arithmetic import CLAMPED, COMPARISONS, OPERATIONS, fma
from emulator.assembly import Fault
from emulator.decode import any_of, executes
from emulator.formats import from_fp8, to_bf16, to_fp8, to_fp16
from emulator.wave import LANE, lanes_of

_SDWA = ["src0_sel", "src1_sel", "dst_sel", "dst_unused"]  # parts of registers
_DPP_MOVES = ["quad_perm", "row_shl", "row_shr", "row_ror", "row_bcast", "row_mirror", "row_half_mirror"]
_DPP = [*_DPP_MOVES, "row_mask", "bank_mask", "bound_ctrl"]  # the first source from another lane


def _sources(wave, instruction, operands, kinds):
    if not instruction.modifiers:
        return list(map(wave.read, operands, kinds))
    fields = [instruction.modifiers.get(f"src{n}_sel") for n in range(len(kinds))]
    fields = ["WORD_1" if instruction.flag("op_sel", n) else field for n, field in enumerate(fields)]
    return list(map(wave.read, operands, kinds, fields))


def _place(wave, instruction, result, where=None):
    field, rest = instruction.modifiers.get("dst_sel", "DWORD"), instruction.modifiers.get("dst_unused")
    if field == "DWORD":
        wave.write(instruction.operands[0], result, where=where)
    else:
        keep = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[rest]
        wave.write_field(instruction.operands[0], result, field, keep)


def _from_other_lanes(wave, modifiers, values):
    """DPP: the values moved, and which lanes are written. A row is 16 lanes, and a bank 4 of a row."""
    row, place = LANE // 16, LANE % 16
    ((move, by),) = ((key, modifiers[key]) for key in _DPP_MOVES if key in modifiers)
    if move == "row_bcast":
        source, valid = (16 * row - 1, row > 0) if by == 15 else (np.full(64, 31), row > 1)
    else:
        within = {
            "quad_perm": lambda: place // 4 * 4 + np.array(by)[place % 4],
            "row_shl": lambda: place + by,
            "row_shr": lambda: place - by,
            "row_ror": lambda: (place - by) % 16,
            "row_mirror": lambda: place ^ 15,
            "row_half_mirror": lambda: place ^ 7,
        }[move]()
        source, valid = (16 * row + within) % 64, (within >= 0) & (within < 16)
    valid &= wave.active[source]
    enabled = modifiers["row_mask"] >> row & modifiers["bank_mask"] >> place // 4 & 1 == 1
    return np.where(valid, values[source], 0), enabled & (valid | ("bound_ctrl" in modifiers))


@executes("v_" + any_of(OPERATIONS), [*_SDWA, *_DPP, "op_sel", "clamp"])
def operate(wave, instruction, name):
    kinds, function = OPERATIONS[name]
    if "clamp" in instruction.modifiers:
        if name not in CLAMPED:
            raise Fault("unknown modifier clamp")
        function = CLAMPED[name]
    target, *operands = instruction.operands
    sources, where = _sources(wave, instruction, [*operands, target], kinds), None
    if "row_mask" in instruction.modifiers:
        sources[0], where = _from_other_lanes(wave, instruction.modifiers, sources[0])
    _place(wave, instruction, function(*sources), where)


@executes("v_pk_" + any_of(OPERATIONS), ["op_sel", "op_sel_hi", "neg_lo", "neg_hi"])
def operate_on_pairs(wave, instruction, name):
    """Two results at once: in the halves of a register, or in two registers."""
    kinds, function = OPERATIONS[name]
    target, *operands = instruction.operands
    wide = name.endswith("32")

    def source(n, selector, default, negator):
        operand, high = operands[n], instruction.flag(selector, n, default)
        if wide and high and operand.kind == "constant" and operand.value != 0:
            raise Fault("the high word of a constant")
        value = (
            wave.read(operand, kinds[n], register=high)
            if wide
            else wave.read(operand, kinds[n], f"WORD_{high}")
        )
        return -value if instruction.flag(negator, n) else value

    if name == "mov_b32":  # one register from each source
        low, high = (
            wave.read(operand, register=instruction.flag("op_sel", n)) for n, operand in enumerate(operands)
        )
    else:
        low = function(*(source(n, "op_sel", 0, "neg_lo") for n in range(len(kinds))))
        high = function(*(source(n, "op_sel_hi", 1, "neg_hi") for n in range(len(kinds))))
    wave.write(target, *((low, high) if wide else [low | high << 16]))


@executes("v_fma_mix(_f32|lo_f16|hi_f16)", ["op_sel", "op_sel_hi"])
def fma_of_mixed_widths(wave, instruction, result):
    target, *operands = instruction.operands
    kinds = ["h" if instruction.flag("op_sel_hi", n) else "f" for n in range(3)]
    total = fma(*_sources(wave, instruction, operands, kinds))
    if result == "_f32":
        wave.write(target, total)
    else:
        wave.write_field(target, to_fp16(total), "WORD_1" if result == "hi_f16" else "WORD_0")


@executes("v_bitop3_b(16|32)", ["bitop3"])
def truth_table(wave, instruction, width):
    target, *operands = instruction.operands
    a, b, c = map(wave.read, operands)
    result = np.zeros(64, np.uint32)
    for row in range(8):
        if instruction.modifiers["bitop3"] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    wave.write(target, result & (1 << int(width)) - 1)


@executes(f"v_cmp_(n??){any_of(COMPARISONS)}_([uif])(16|32|64)", _SDWA)
def compare(wave, instruction, negated, name, kind, width):
    target, *operands = instruction.operands
    read_as = {"f16": "h", "u64": "q", "i64": "q"}.get(kind + width, kind)
    a, b = (x.astype(f"{kind}{int(width) // 8}") for x in _sources(wave, instruction, operands, 2 * read_as))
    wave.write_flags(target, COMPARISONS[name](a, b) ^ bool(negated))


@executes("v_cmp_class_f32")
def classify(wave, instruction):
    """The mask has a bit for each kind of NaN, then for each class from -inf to inf."""
    target, value, mask = instruction.operands
    value = wave.read(value, "f")
    size = np.searchsorted([0, np.finfo(np.float32).tiny, np.inf], abs(value), "right") - (value == 0)
    place = np.where(
        np.isnan(value), value.view(np.uint32) >> 22 & 1, np.where(np.signbit(value), 5 - size, 6 + size)
    )
    wave.write_flags(target, wave.read(mask) >> place & 1 == 1)


@executes("v_cndmask_b32", _SDWA)
def select(wave, instruction):
    _, *operands, mask = instruction.operands
    if_clear, if_set = _sources(wave, instruction, operands, "ff")  # either may have a sign modifier
    _place(wave, instruction, np.where(lanes_of(wave.scalar(mask)), if_set, if_clear))


@executes("v_(add|sub)[cb]?(rev)?_co_u32", _SDWA)
def add_with_carry(wave, instruction, name, swapped):
    _, carry_out, *operands = instruction.operands
    a, b = (x.astype(np.int64) for x in _sources(wave, instruction, operands, "uu")[:: -1 if swapped else 1])
    b += lanes_of(wave.scalar(operands[2])) if len(operands) == 3 else 0
    result = a + b if name == "add" else a - b
    _place(wave, instruction, result)
    wave.write_flags(carry_out, result >> 32 != 0)


@executes("v_mad_([ui])64_[ui]32")
def multiply_wide(wave, instruction, kind):
    target, carry_out, a, b, addend = instruction.operands
    product = (wave.read(a, kind).astype(kind + "8") * wave.read(b, kind)).view(np.uint64)
    result = product + wave.read(addend, "q")
    wave.write(target, result)
    wave.write_flags(carry_out, result < product)  # LLVM never reads the signed one's


@executes("v_div_scale_f32")
def scale_for_division(wave, instruction):
    """No scale is needed; see `div_fixup_f32`."""
    target, scaled, value, *_ = instruction.operands
    wave.write(target, wave.read(value, "f"))
    wave.set_words(scaled.registers, 0)


@executes("v_cvt_(scalef32_)?pk_fp8_f32", ["op_sel"])
def narrow_to_fp8(wave, instruction, scaled):
    target, *operands = _without_scale(instruction, scaled)
    low, high = (to_fp8(wave.read(each, "f"), wave.program.chip, wave.saturates) for each in operands)
    wave.write_field(target, low | high << 8, f"WORD_{instruction.modifiers.get('op_sel', [0])[-1]}")


@executes("v_cvt_(scalef32_)?pk_(f32|f16|bf16)_fp8", ["op_sel", "src0_sel"])
def widen_fp8(wave, instruction, scaled, wide):
    target, *operands = _without_scale(instruction, scaled)
    (bits,) = _sources(wave, instruction, operands, "u")
    low, high = (from_fp8(bits >> first & 255, wave.program.chip) for first in (0, 8))
    narrow = to_fp16 if wide == "f16" else to_bf16
    wave.write(target, *((low, high) if wide == "f32" else [narrow(low) | narrow(high) << 16]))


def _without_scale(instruction, scaled):
    if scaled and instruction.operands[-1].value != 1.0:
        raise Fault("a scale other than 1")
    return instruction.operands[:-1] if scaled else instruction.operands


@executes("v_read(?:first)?lane_b32")
def read_lane(wave, instruction):
    target, source, *lane = instruction.operands
    lane = wave.scalar(*lane) % 64 if lane else wave.active.argmax()
    wave.set_words(target.registers, int(wave.read(source)[lane]))


@executes("v_writelane_b32")
def write_lane(wave, instruction):
    target, source, lane = instruction.operands
    wave.vgprs[target.registers[0], wave.scalar(lane) % 64] = wave.read(source)[0]


@executes("v_permlane(16|32)_swap_b32")
def swap_lanes(wave, instruction, size):
    """The odd groups of lanes of the first register change places with the even groups of the second."""
    first, second = instruction.operands
    a, b, other, odd = wave.read(first), wave.read(second), LANE ^ int(size), LANE & int(size) != 0
    wave.write(first, b[other], where=odd)
    wave.write(second, a[other], where=~odd)
