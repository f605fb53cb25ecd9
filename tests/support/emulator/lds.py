"""LDS: the memory that a workgroup's waves share."""

import re

import numpy as np

from emulator.assembly import Fault
from emulator.decode import executes
from emulator.wave import LANE

_OFFSETS = ["offset", "offset0", "offset1"]


class Lds:
    """Waves take turns here, so a race would not show in the data. Each byte notes who has touched it."""

    def __init__(self, size):
        self.data = np.full(size, 255, np.uint8)
        self.readers, self.writers = np.zeros((2, size), np.uint16)  # a bit for each wave

    def barrier(self):
        self.readers[:] = self.writers[:] = 0

    def read(self, wave, places):
        writers = self.writers.take(self._inside(places))
        if writers.any() and ((writers != 0) & (writers >> wave & 1 == 0)).any():
            raise Fault("a race in LDS: another wave wrote this since the last barrier")
        self.readers[places] |= 1 << wave
        return self.data.take(places)

    def write(self, wave, places, data):
        """Waves that hold copies of a value may all write it."""
        others = (self.readers.take(self._inside(places)) | self.writers.take(places)) & ~np.uint16(1 << wave)
        if others.any() and ((others != 0) & (self.data.take(places) != data)).any():
            raise Fault("a race in LDS: another wave used this since the last barrier")
        self.data[places] = data
        self.writers[places] |= 1 << wave

    def _inside(self, places):
        if places.max(initial=-1) >= len(self.data):
            raise Fault(f"an access outside the {len(self.data)} bytes of LDS")
        return places


def _places(wave, instruction, address, twice, size):
    """`[active lanes, bytes]`. The instructions that go to two places count their offsets in elements."""
    offsets = [instruction.modifiers.get("offset", 0)]
    if twice:
        step = size * (64 if twice == "2st64" else 1)
        offsets = [instruction.modifiers.get(name, 0) * step for name in ("offset0", "offset1")]
    starts = wave.read(address)[wave.active, None] + np.array(offsets, np.uint32)  # wraps at 32 bits
    return (starts[:, :, None] + np.arange(size)).reshape(len(starts), size * len(offsets))


@executes(r"ds_read(2|2st64)?_([bui])(\d+)(?:_tr_b(8|16))?", _OFFSETS)
def read(wave, instruction, twice, kind, width, transposed):
    target, address = instruction.operands
    data = wave.lds.read(wave.number, _places(wave, instruction, address, twice, int(width) // 8))
    if transposed:  # 16 lanes read a matrix of 16 columns row by row, and each gets a column
        elements = data.view(f"u{int(transposed) // 8}")
        data = elements.reshape(4, -1, 16).swapaxes(1, 2).reshape(64, -1).copy().view(np.uint8)
    wave.write_bytes(target, data, signed=kind == "i")
    wave.in_flight.issue("lds", target.registers)


@executes(r"ds_write(2|2st64)?_b(\d+)(_d16_hi)?", _OFFSETS)
def write(wave, instruction, twice, width, high):
    address, *sources = instruction.operands
    first, size = 2 if high else 0, int(width) // 8
    data = np.hstack([wave.read_bytes(source)[wave.active, first : first + size] for source in sources])
    wave.lds.write(wave.number, _places(wave, instruction, address, twice, size), data)
    wave.in_flight.issue("lds")


@executes("ds_bpermute_b32", ["offset"])
def permute(wave, instruction):
    lane = (wave.read(instruction.operands[1]) + instruction.modifiers.get("offset", 0)) // 4 % 64
    _take_from(wave, instruction, lane)


@executes("ds_swizzle_b32", ["offset"])
def swizzle(wave, instruction):
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", instruction.modifiers["offset"])
    if not swap:
        raise Fault("unknown swizzle")
    _take_from(wave, instruction, LANE ^ int(swap[1]))


def _take_from(wave, instruction, lane):
    """These go through LDS's crossbar, but not its memory."""
    target, *_, source = instruction.operands
    wave.write(target, np.where(wave.active[lane], wave.read(source)[lane], 0))
    wave.in_flight.issue("lds", target.registers)
