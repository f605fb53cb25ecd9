"""A wave: 64 lanes, their registers, and the loads that have yet to land in those."""

import functools
import re

import numpy as np

from emulator.assembly import EXEC, FIRST_VGPR, LDS_TABLE, REGISTERS, Fault

LANE = np.arange(64)
MASK_32, MASK_64 = 2**32 - 1, 2**64 - 1
POISON = 0x7FC17FC1  # NaN as fp32, fp16 and bf16, and a wild address
FIELDS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}
"""The first bit and the width of each part of a register that an instruction can select."""
_VIEWS = {"u": np.uint32, "i": np.int32, "f": np.float32}


@functools.lru_cache(maxsize=4096)
def lanes_of(mask):
    return (np.uint64(mask & MASK_64) >> LANE.astype(np.uint64) & 1).astype(bool)


def bits_of(values):
    return values.view(np.uint32) if values.dtype == np.float32 else values.astype(np.uint32, copy=False)


class Wave:
    def __init__(self, program, number, memory, lds):
        self.program, self.number, self.memory, self.lds = program, number, memory, lds
        self.sgprs = [POISON] * FIRST_VGPR
        self.vgprs = np.full((REGISTERS, 64), POISON, np.uint32)
        self.scratch = np.full((64, program.descriptor["private_segment_fixed_size"]), 255, np.uint8)
        self.in_flight = InFlight()
        self.pc, self.scc = program.entry, False
        self.saturates = False  # MODE's FP16_OVFL
        self.set_words(range(EXEC, EXEC + 2), MASK_64)
        self.vgprs[FIRST_VGPR] = 64 * number + LANE

    def pair(self, first):
        return self.sgprs[first] | self.sgprs[first + 1] << 32

    def set_words(self, registers, value):
        for place, register in enumerate(registers):
            self.sgprs[register] = value >> 32 * place & MASK_32
        if registers[-1] >= EXEC:
            self.active = lanes_of(self.pair(EXEC))

    def scalar(self, operand, half=False):
        """The bits of a scalar register, a pair of them or a constant."""
        if operand.kind == "scalar":
            first = operand.registers[0]
            return self.sgprs[first] if len(operand.registers) == 1 else self.pair(first)
        if isinstance(operand.value, float):
            return int(
                np.float16(operand.value).view(np.uint16) if half else bits_of(np.float32(operand.value))
            )
        return self._linked(operand.value) if operand.kind == "word" else operand.value

    def _linked(self, text):
        """A half of a symbol's distance from `s_getpc_b64`, which gives 0 here."""
        if found := re.fullmatch(r"(.*)@rel32@(lo\+4|hi\+12)|\((.*)-\.Lpost_getpc\d+\)(&\d+|>>32)", text):
            symbol, half = filter(None, found.groups())
            address = self.memory.lds_table if symbol == LDS_TABLE else self.program.labels[symbol]
            return address & MASK_32 if half[0] in "l&" else address >> 32
        raise Fault(f"unknown operand {text}")

    def read(self, operand, kind="u", field=None, register=0):
        """Each lane's value, as uint32 ("u"), int32 ("i"), uint64 ("q"), fp32 ("f") or fp16 ("h")."""
        if kind == "q":
            if operand.kind != "vector":
                return np.full(64, self.scalar(operand) & MASK_64, np.uint64)
            return self.read(operand) | self.read(operand, register=1).astype(np.uint64) << 32
        if operand.kind == "vector":
            bits = self.vgprs[operand.registers[register]].copy()
        elif operand.kind == "scalar":
            bits = np.full(64, self.sgprs[operand.registers[register]], np.uint32)
        else:
            bits = np.full(64, self.scalar(operand, kind == "h") & MASK_32, np.uint32)
        if field and field != "DWORD":
            first, width = FIELDS[field]
            top = bits << 32 - first - width
            bits = ((top.view(np.int32) if operand.sign_extended else top) >> 32 - width).view(np.uint32)
        values = bits.astype(np.uint16).view(np.float16) if kind == "h" else bits.view(_VIEWS[kind])
        if (operand.absolute or operand.negated) and kind not in "fh":
            raise Fault("a sign modifier on an integer")
        values = abs(values) if operand.absolute else values
        return -values if operand.negated else values

    def write(self, operand, *results, where=None):
        """In the active lanes: a result for each register, or one of 64 bits for a pair."""
        if len(results) == 1 and len(operand.registers) == 2:
            results = results[0], results[0] >> 32
        where = self.active if where is None else self.active & where
        for register, result in zip(operand.registers, results, strict=True):
            np.copyto(self.vgprs[register], bits_of(result), where=where)

    def write_field(self, operand, result, field, keep=True):
        first, width = FIELDS[field]
        mask = np.uint32((1 << width) - 1 << first)
        self.write(operand, bits_of(result) << first & mask | (self.read(operand) & ~mask if keep else 0))

    def write_flags(self, operand, flags):
        """A bit for each lane, which is 0 if the lane is not active."""
        packed = np.packbits(flags & self.active, bitorder="little")
        self.set_words(operand.registers, int.from_bytes(packed.tobytes(), "little"))

    def read_bytes(self, operand):
        """`[lanes, bytes]`"""
        return self.vgprs[operand.registers.start : operand.registers.stop].T.copy().view(np.uint8)

    def write_bytes(self, operand, data, signed=False):
        """From `[active lanes, bytes]`. Fewer than four are extended."""
        size = data.shape[1]
        words = np.ascontiguousarray(data).view(f"{'i' if signed else 'u'}{min(size, 4)}")
        self.vgprs[operand.registers.start : operand.registers.stop, self.active] = words.T


class InFlight:
    """What `s_waitcnt` counts. Loads take effect at once here, so this is what shows a missing wait."""

    MAX_VMCNT = 63

    def __init__(self):
        self.queues = {"vector memory": [], "lds": [], "scalar memory": []}
        self.registers = set()

    def issue(self, queue, registers=()):
        self.queues[queue].append(registers)
        self.registers.update(registers)
        if len(self.queues["vector memory"]) > self.MAX_VMCNT:  # a full counter stalls the wave
            self.wait(vmcnt=self.MAX_VMCNT)

    def wait(self, vmcnt=None, lgkmcnt=None, expcnt=None):
        for queue, left in (("vector memory", vmcnt), ("lds", lgkmcnt)):
            if left is not None:
                self.queues[queue] = self.queues[queue][-left:] if left else []
        if lgkmcnt == 0:  # scalar loads land in any order, so no other count says which have
            self.queues["scalar memory"] = []
        self.registers = set().union(*(each for queue in self.queues.values() for each in queue))

    def require_landed(self, instruction):
        early = self.registers & instruction.registers
        name, (target, *sources) = instruction.name, instruction.operands
        if name.startswith(("ds_read", "ds_bpermute", "ds_swizzle")):
            queue = self.queues["lds"]
        else:
            queue = self.queues["vector memory"] if "_load_" in name and target.kind == "vector" else []
        # A load may overwrite what an earlier one of its queue will, since they land in order.
        overwritten = set(target.registers).intersection(set().union(*queue))
        if early - overwritten.difference(*(source.registers for source in sources)):
            raise Fault("a register is used before its s_waitcnt")
