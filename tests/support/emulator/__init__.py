"""Executes the assembly that Triton makes for gfx90a, gfx942 and gfx950, in NumPy.

It raises `Fault` for an instruction or modifier that it does not know, an access outside the launch's
tensors, LDS or scratch, a register used before its `s_waitcnt`, and a race in LDS. Registers, LDS and scratch
start as NaN. It models neither time nor the hazards that `s_nop` covers. Transcendentals and MFMA sums are
correctly rounded, where a chip's are a little less exact.

| Module       | Job                                                          |
|--------------|--------------------------------------------------------------|
| `assembly`   | reads the text: instructions, loops, and the kernel's needs  |
| `launch`     | arguments, workgroups and barriers                           |
| `wave`       | a wave's registers, and its loads in flight                  |
| `decode`     | from an instruction's name to its function                   |
| `scalar`     | the scalar unit: arithmetic, jumps, calls and waits          |
| `arithmetic` | what each lane computes, as a table                          |
| `vector`     | the vector unit's encodings, flags and moves across lanes    |
| `formats`    | fp16, bf16 and FP8                                           |
| `matrix`     | MFMA                                                         |
| `lds`        | the workgroup's shared memory                                |
| `memory`     | global memory and scratch                                    |

A new instruction is usually a row of `arithmetic.OPERATIONS`.
"""

from emulator import lds, matrix, memory, scalar, vector  # noqa: F401 (each registers its instructions)
from emulator.assembly import Fault, parse
from emulator.launch import Kernel

CHIPS = ("gfx90a", "gfx942", "gfx950")

__all__ = ["CHIPS", "Fault", "Kernel", "parse"]
