"""Writes wgmma.cuh. Inline PTX must spell out every register, so each width needs a function of its own."""

from collections.abc import Iterable

import torch

_OPERANDS = {
    torch.bfloat16: "k16.f32.bf16.bf16",
    torch.float16: "k16.f32.f16.f16",
    torch.float8_e4m3fn: "k32.f32.e4m3.e4m3",
}


def header(dtype: torch.dtype, widths: Iterable[int]) -> str:
    """`multiply<TRANSPOSED>(d, a, b, adds)` for each width: D = A B, or D += A B if `adds`.

    D is 64 rows by the width. A is four registers or a descriptor, and B a descriptor.
    """
    functions = [_multiply(dtype, width, held) for width in sorted(set(widths)) for held in (True, False)]
    return "\n".join(['#pragma once\n#include "basics.cuh"', *functions])


def _multiply(dtype: torch.dtype, width: int, held: bool) -> str:
    count = width // 2
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if held else ['"l"(a)']
    a = _registers(count, 4) if held else f"%{count}"
    b = count + len(a_inputs)
    transposes = "" if dtype.itemsize == 1 else f", %{b + 2}" if held else f", 0, %{b + 2}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}{_OPERANDS[dtype]}"
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""
template <bool TRANSPOSED>
DEVICE void multiply(float (&d)[{count}], {"const u32*" if held else "u64"} a, u64 b, bool adds) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %{b + 1}, 0;"
               "{instruction} {_registers(0, count)}, {a}, %{b}, p, 1, 1{transposes};}}"
               : {outputs}
               : {", ".join(a_inputs)}, "l"(b), "r"(u32(adds)), "n"(int(TRANSPOSED)));
}}"""


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
