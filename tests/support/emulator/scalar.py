"""The scalar unit: one value for the whole wave, and the flag `scc`."""

import operator

from emulator.arithmetic import COMPARISONS
from emulator.assembly import EXEC, VCC, Fault
from emulator.decode import any_of, executes

_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "not": operator.inv,
    "abs": abs,
}
"""These set `scc` if the result is not 0."""

_FLAGLESS = {
    "mov_b32": lambda a: a,
    "mov_b64": lambda a: a,
    "movk_i32": lambda a: _as("i16", a),
    "mul_i32": operator.mul,
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_hi_i32": lambda a, b: a * b >> 32,
    "brev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "sext_i32_i8": lambda a: _as("i8", a),
    "sext_i32_i16": lambda a: _as("i16", a),
    "pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
}
_TYPE = r"([biu](?:32|64))"


def _as(kind, value):
    width = int(kind[1:])
    value &= (1 << width) - 1
    return value - (value >> width - 1 << width) if kind[0] == "i" else value


def _sources(wave, instruction, kind):
    return [_as(kind, wave.scalar(operand)) for operand in instruction.operands[1:]]


def _set(wave, instruction, result):
    wave.set_words(instruction.operands[0].registers, result)


@executes("s_" + any_of(_FLAGLESS))
def flagless(wave, instruction, name):
    kind = "b64" if name.endswith("64") else "i32" if name.endswith("i32") else "b32"
    _set(wave, instruction, _FLAGLESS[name](*_sources(wave, instruction, kind)))


@executes(f"s_{any_of(_LOGIC)}_{_TYPE}")
def logic(wave, instruction, name, kind):
    result = _as(kind, _LOGIC[name](*_sources(wave, instruction, kind)))
    wave.scc = result != 0
    _set(wave, instruction, result)


@executes(f"s_(lshl|lshr|ashr|bfe)_{_TYPE}")
def shift(wave, instruction, name, kind):
    value, how = _sources(wave, instruction, kind)
    distance, width = how % int(kind[1:]), how >> 16 & 127
    result = _as(kind, value << distance if name == "lshl" else value >> distance)
    if name == "bfe":
        result = _as(f"{kind[0]}{width}", result) if width else 0
    wave.scc = result != 0
    _set(wave, instruction, result)


@executes(f"s_(add|sub)([cb]?)_{_TYPE}")
def add(wave, instruction, name, carries, kind):
    a, b = _sources(wave, instruction, kind)
    b += bool(carries and wave.scc)
    result = a + b if name == "add" else a - b
    wave.scc = result != _as(kind, result)
    _set(wave, instruction, result)


@executes("s_(add|mul)k_i32")
def with_immediate(wave, instruction, name):
    target, immediate = instruction.operands
    a, b = _as("i32", wave.scalar(target)), _as("i16", immediate.value)
    if name == "add":
        wave.scc = a + b != _as("i32", a + b)
    _set(wave, instruction, a + b if name == "add" else a * b)


@executes("s_bitset([01])_b32")
def set_bit(wave, instruction, value):
    old, place = (wave.scalar(operand) for operand in instruction.operands)
    _set(wave, instruction, old & ~(1 << place % 32) | int(value) << place % 32)


@executes(f"s_(min|max)_{_TYPE}")
def extreme(wave, instruction, name, kind):
    a, b = _sources(wave, instruction, kind)
    wave.scc = a < b if name == "min" else a > b
    _set(wave, instruction, a if wave.scc else b)


@executes(f"s_cselect_{_TYPE}")
def select(wave, instruction, kind):
    _set(wave, instruction, _sources(wave, instruction, kind)[not wave.scc])


@executes(f"s_cmp(k?)_{any_of(COMPARISONS)}_{_TYPE}")
def compare(wave, instruction, immediate, name, kind):
    a, b = (wave.scalar(operand) for operand in instruction.operands)
    wave.scc = COMPARISONS[name](_as(kind, a), _as(kind[0] + "16" if immediate else kind, b))


@executes("s_bitcmp([01])_b32")
def compare_bit(wave, instruction, value):
    bits, place = (wave.scalar(operand) for operand in instruction.operands)
    wave.scc = bits >> place % 32 & 1 == int(value)


@executes(f"s_{any_of(_LOGIC)}_saveexec_b64")
def save_exec(wave, instruction, name):
    old = wave.pair(EXEC)
    wave.set_words(range(EXEC, EXEC + 2), _LOGIC[name](*_sources(wave, instruction, "b64"), old))
    wave.scc = wave.pair(EXEC) != 0
    _set(wave, instruction, old)


@executes("s_branch")
def jump(wave, instruction):
    wave.pc = wave.program.labels[instruction.operands[0].value]


@executes("s_(get|set|swap)pc_b64")
def jump_by_register(wave, instruction, verb):
    """Calls, returns and long jumps."""
    after = wave.pc
    if verb != "get":
        wave.pc = wave.scalar(instruction.operands[-1])
    if verb != "set":
        _set(wave, instruction, after if verb == "swap" else 0)


@executes("s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def branch(wave, instruction, flag, wanted):
    value = wave.scc if flag == "scc" else wave.pair(VCC if flag == "vcc" else EXEC)
    if bool(value) == (wanted in ("1", "nz")):
        jump(wave, instruction)


@executes("s_waitcnt", ["vmcnt", "lgkmcnt", "expcnt"])
def wait(wave, instruction):
    wave.in_flight.wait(**instruction.modifiers)


@executes("s_setreg_imm32_b32")
def set_mode(wave, instruction):
    field, value = (operand.value for operand in instruction.operands)
    if field != "hwreg(HW_REG_MODE,23,1)":
        raise Fault("unknown hardware register")
    wave.saturates = bool(value)


@executes("s_(?:nop|setprio|barrier|endpgm)")
def nothing(wave, instruction):
    """Time is not modelled, and `launch` sees to barriers and the end."""
