"""Runs a kernel over a grid: a workgroup at a time, and in it a wave at a time from barrier to barrier."""

import itertools
import struct
from typing import NamedTuple

import numpy as np
import torch

from emulator.assembly import Fault, parse
from emulator.decode import decode
from emulator.lds import Lds
from emulator.memory import PER_LANE, Memory
from emulator.wave import MASK_32, POISON, Wave

_PACKING = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_USER_SGPRS = {"private_segment_buffer": 4, "dispatch_ptr": 2, "queue_ptr": 2}  # before the kernarg pointer


class Kernel(NamedTuple):
    assembly: str
    signature: tuple  # Triton's name for each argument's type, in tuples where the arguments are
    warps: int
    lds_bytes: int

    @classmethod
    def of(cls, binary):
        """From what `triton.compile` gives."""
        signature = tuple(binary.src.signature.values())
        return cls(binary.asm["amdgcn"], signature, binary.metadata.num_warps, binary.metadata.shared)

    def launch(self, grid, arguments, storages=()):
        """Every argument is given, constants too. The kernel may reach the memory of the tensors among them,
        and those `storages` whose address is among them."""
        program, grid = parse(self.assembly), (*grid, 1, 1)[:3]
        given = [(kind, value) for kind, value in _leaves(self.signature, arguments) if kind != "constexpr"]
        kernarg = self._pack(program, grid, given)
        memory = Memory([kernarg, *map(_bytes_of, _reachable([value for _, value in given], storages))])
        decoded = [None] * len(program.instructions)
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                lds = Lds(self.lds_bytes)
                waves = [Wave(program, number, memory, lds) for number in range(self.warps)]
                for wave in waves:
                    _start(wave, kernarg.ctypes.data, (x, y, z))
                while waves := [wave for wave in waves if _run(wave, decoded) == "s_barrier"]:
                    lds.barrier()

    def _pack(self, program, grid, given):
        """The kernarg segment. Triton adds two pointers to scratch of its own, which stay 0."""
        packed = bytearray(program.descriptor["kernarg_size"] + 64)  # a wide scalar load may overshoot
        slots = [slot for slot in program.slots if not slot.kind.startswith("hidden_")]
        for slot, (kind, value) in zip(slots[:-2], given, strict=True):
            value = value.data_ptr() if isinstance(value, torch.Tensor) else value
            struct.pack_into("<" + ("Q" if kind[0] == "*" else _PACKING[kind]), packed, slot.offset, value)
        hidden = {"hidden_grid_dims": 3}
        for axis, blocks, threads in zip("xyz", grid, (64 * self.warps, 1, 1), strict=True):
            hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": threads}
        for offset, size, kind in program.slots:
            if kind in hidden:
                packed[offset : offset + size] = hidden[kind].to_bytes(size, "little")
        return np.frombuffer(packed, np.uint8)


def _leaves(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        yield from _leaves(kind, value) if isinstance(kind, tuple) else [(kind, value)]


def _reachable(values, storages):
    yield from (value.untyped_storage() for value in values if isinstance(value, torch.Tensor))
    addresses = [value for value in values if isinstance(value, int)]
    for storage in storages:
        if any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses):
            yield storage


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _start(wave, kernarg, workgroup):
    """Set the registers that the descriptor asks for. The code's prologue loads any preloaded arguments."""
    wanted = wave.program.descriptor
    if wanted.get("user_sgpr_private_segment_buffer"):
        wave.sgprs[:4] = 0, 0, MASK_32, PER_LANE
    first = sum(size * wanted.get(f"user_sgpr_{name}", 0) for name, size in _USER_SGPRS.items())
    wave.set_words(range(first, first + 2), kernarg)
    ids = [
        index
        for axis, index in zip("xyz", workgroup, strict=True)
        if wanted[f"system_sgpr_workgroup_id_{axis}"]
    ]
    scratch_offset = 0 if wanted.get("system_sgpr_private_segment_wavefront_offset") else POISON
    first = wanted["user_sgpr_count"]
    wave.sgprs[first : first + len(ids) + 1] = *ids, scratch_offset


def _run(wave, decoded):
    """Up to a barrier or the end, whose name it returns."""
    instructions, in_flight = wave.program.instructions, wave.in_flight
    while True:
        place = wave.pc
        instruction, wave.pc = instructions[place], place + 1
        try:
            if decoded[place] is None:
                decoded[place] = decode(instruction)
            if not in_flight.registers.isdisjoint(instruction.registers):
                in_flight.require_landed(instruction)
            decoded[place](wave)
        except Exception as error:
            raise Fault(f"{error}: `{instruction.text}`, in wave {wave.number}") from error
        if instruction.name in ("s_barrier", "s_endpgm"):
            return instruction.name
