"""MFMA: a wave's lanes together hold A, B and C, and take `A B^T + C`."""

import functools

import numpy as np

from emulator.assembly import Fault
from emulator.decode import executes
from emulator.formats import from_bf16, from_fp8
from emulator.wave import LANE


@executes(r"v_mfma_f32_(16|32)x\1x(\d+)_?(f32|f16|bf16|fp8_fp8|f8f6f4)(?:_1k)?")
def multiply(wave, instruction, size, depth, kind):
    target, a, b, addend = instruction.operands
    if not wave.active.all():
        raise Fault("MFMA in a wave with inactive lanes")
    size = int(size)
    a, b = (_factor(wave, operand, kind, size, int(depth)) for operand in (a, b))
    c = wave.read_bytes(addend).view(np.float32).T if addend.kind == "vector" else wave.read(addend, "f")
    result = (a @ b.T).take(_result_layout(size)) + c
    wave.vgprs[target.registers.start : target.registers.stop] = result.astype(np.float32).view(np.uint32)


def _factor(wave, operand, kind, size, depth):
    """`[size, depth]`. Lane l holds row `l % size`, and of that the `l // size`th run of elements."""
    data, chip = wave.read_bytes(operand), wave.program.chip
    if kind == "bf16":
        values = from_bf16(data.view(np.uint16))
    elif kind in ("f16", "f32"):
        values = data.view(np.float16 if kind == "f16" else np.float32)
    else:
        values = from_fp8(data, chip)  # f8f6f4 takes other formats only with modifiers
    if chip == "gfx90a" and kind != "f32":  # its 16-bit products flush subnormal inputs
        values = np.where(abs(values) < np.finfo(values.dtype).tiny, 0, values)
    return values.reshape(64 // size, size, -1).swapaxes(0, 1).astype(np.float64).reshape(size, depth)


@functools.cache
def _result_layout(size):
    """`[registers, lanes]` of flat indices. A lane holds one column, in runs of four rows."""
    register = np.arange(size * size // 64)[:, None]
    row = register // 4 * 8 + LANE // size * 4 + register % 4
    return row * size + LANE % size
