"""Global memory, which is the launch's tensors, and each lane's scratch."""

import bisect

import numpy as np

from emulator.assembly import Fault
from emulator.decode import executes
from emulator.wave import LANE

PER_LANE = 1 << 23
"""ADD_TID_ENABLE, in a buffer descriptor's last word. On gfx90a, scratch is such a buffer."""
_ACCESS = r"(load|store)_([us]?)(byte|short|dword)(?:x\d)?(_d16_hi)?"
_MODIFIERS = ["offset", "glc", "slc", "sc0", "sc1", "nt"]  # the last five only steer caches
_ATOMICS = {"max": np.maximum, "min": np.minimum, "add": np.add, "and": np.bitwise_and, "or": np.bitwise_or}


class Memory:
    def __init__(self, regions):
        """From arrays of bytes, each of which keeps its address."""
        table = np.zeros(4, np.uint8)
        self.lds_table = table.ctypes.data
        self.regions = {region.ctypes.data: region for region in (*regions, table) if len(region)}
        self.starts = sorted(self.regions)

    def find(self, addresses, size):
        """A region, and `[lanes, size]` indices in it. One instruction must stay inside one region."""
        if len(addresses) == 0:
            return np.zeros(0, np.uint8), np.zeros((0, size), np.int64)
        low, high = int(addresses.min()), int(addresses.max()) + size
        start = self.starts[bisect.bisect_right(self.starts, low) - 1]
        if low < start or high > start + len(self.regions[start]):
            raise Fault("an access outside the launch's tensors")
        return self.regions[start], (addresses - start)[:, None] + np.arange(size)


@executes(r"s_load_dword(?:x\d+)?", ["offset"])
def load_scalars(wave, instruction):
    target, base, offset = instruction.operands
    address = wave.scalar(base) + wave.scalar(offset) + instruction.modifiers.get("offset", 0) & ~3
    region, places = wave.memory.find(np.array([address]), 4 * len(target.registers))
    wave.set_words(target.registers, int.from_bytes(region[places].tobytes(), "little"))
    wave.in_flight.issue("scalar memory", target.registers)


@executes(f"(global|scratch)_{_ACCESS}", _MODIFIERS)
def by_address(wave, instruction, space, verb, *element):
    first, second, base = instruction.operands
    data, address = (first, second) if verb == "load" else (second, first)
    _transfer(wave, space, _addresses(wave, instruction, address, base), wave.active, data, verb, *element)


@executes(f"buffer_{_ACCESS}", [*_MODIFIERS, "offen"])
def by_descriptor(wave, instruction, *access):
    """Lanes past the buffer's end load 0 and store nothing, which is how Triton masks them."""
    data, address, descriptor, shift = instruction.operands
    first = descriptor.registers[0]
    base, (length, flags) = wave.pair(first) % 2**48, wave.sgprs[first + 2 : first + 4]
    offsets = _offsets(wave, instruction, address) % 2**32
    space, lanes = "scratch" if flags & PER_LANE else "global", wave.active & (offsets < length)
    start = base + wave.scalar(shift)  # in scratch, it counts the bytes of all 64 lanes
    _transfer(wave, space, (start // 64 if space == "scratch" else start) + offsets, lanes, data, *access)


@executes("global_atomic_([su]?)(max|min|add|and|or)", ["offset", "sc1"])
def update(wave, instruction, sign, name):
    """Those of 32 bits that return nothing."""
    address, data, base = instruction.operands
    region, places = wave.memory.find(_addresses(wave, instruction, address, base)[wave.active], 4)
    values = wave.read(data, "i" if sign == "s" else "u")[wave.active]
    for place, value in zip(places, values, strict=True):
        region[place] = _ATOMICS[name](region[place].view(values.dtype), value).view(np.uint8)
    wave.in_flight.issue("vector memory")


@executes("global_atomic_cmpswap", ["offset", "glc"])
def compare_and_swap(wave, instruction):
    """On gfx90a, LLVM makes a loop of these from an atomic minimum or maximum."""
    found, address, data, base = instruction.operands
    region, places = wave.memory.find(_addresses(wave, instruction, address, base)[wave.active], 4)
    pairs = wave.read_bytes(data)[wave.active].reshape(-1, 2, 4)
    old = np.zeros(places.shape, np.uint8)
    for lane, (place, (new, expected)) in enumerate(zip(places, pairs, strict=True)):
        old[lane] = region[place]
        if (old[lane] == expected).all():
            region[place] = new
    wave.write_bytes(found, old)
    wave.in_flight.issue("vector memory", found.registers)


def _addresses(wave, instruction, address, base):
    return _offsets(wave, instruction, address) + (0 if base.value == "off" else wave.scalar(base))


def _offsets(wave, instruction, address):
    offset = instruction.modifiers.get("offset", 0)
    if address.value == "off":
        return np.full(64, offset)
    return wave.read(address, "q" if len(address.registers) == 2 else "u").astype(np.int64) + offset


def _transfer(wave, space, addresses, lanes, data, verb, sign, unit, high):
    size = {"byte": 1, "short": 2, "dword": 4 * len(data.registers)}[unit]
    if space == "global":
        region, places = wave.memory.find(addresses[lanes], size)
    else:
        region, places = wave.scratch, (LANE[lanes, None], addresses[lanes, None] + np.arange(size))
        if ((places[1] < 0) | (places[1] >= region.shape[1])).any():
            raise Fault(f"an access outside the {region.shape[1]} bytes of scratch")
    if verb == "store":
        region[places] = wave.read_bytes(data)[lanes, 2 if high else 0 :][:, :size]
    elif high:
        raise Fault("a load into half a register")
    else:
        loaded = np.zeros((64, size), np.uint8)
        loaded[lanes] = region[places]
        wave.write_bytes(data, loaded[wave.active], signed=sign == "s")
    wave.in_flight.issue("vector memory", data.registers if verb == "load" else ())
