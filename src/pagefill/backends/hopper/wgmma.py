"""Writes wgmma.cuh. Inline PTX must spell out every register, so each width needs a function of its own."""

from collections.abc import Iterable

import torch

_OPERANDS = {
    torch.bfloat16: "k16.f32.bf16.bf16",
    torch.float16: "k16.f32.f16.f16",
    torch.float8_e4m3fn: "k32.f32.e4m3.e4m3",
    torch.int8: "k32.s32.s8.s8",
}


def header(dtype: torch.dtype, widths: Iterable[int]) -> str:
    """`wgmma<TRANSPOSED>(d, a, b, accumulate)` for each width: D = A B, or D += A B if `accumulate`.

    D is 64 rows by the width. A is four registers or a descriptor, and B a descriptor. With int8
    there are the functions for e4m3 too, which P V takes.
    """
    functions = [
        _function(operands, width, a_in_registers)
        for operands in ([dtype, torch.float8_e4m3fn] if dtype == torch.int8 else [dtype])
        for width in sorted(set(widths))
        for a_in_registers in (True, False)
    ]
    return "\n".join(['#pragma once\n#include "basics.cuh"', *functions])


def _function(dtype: torch.dtype, width: int, a_in_registers: bool) -> str:
    count = width // 2
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    a = _registers(count, 4) if a_in_registers else f"%{count}"
    a_type = "const u32*" if a_in_registers else "u64"
    b = count + len(a_inputs)
    d_type, d_class, signs = ("u32", "r", "") if dtype == torch.int8 else ("float", "f", ", 1, 1")
    transposes = "" if dtype.itemsize == 1 else f", %{b + 2}" if a_in_registers else f", 0, %{b + 2}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}{_OPERANDS[dtype]}"
    outputs = ", ".join(f'"+{d_class}"(d[{i}])' for i in range(count))
    return f"""
template <bool TRANSPOSED>
DEVICE void wgmma({d_type} (&d)[{count}], {a_type} a, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %{b + 1}, 0;"
               "{instruction} {_registers(0, count)}, {a}, %{b}, p{signs}{transposes};}}"
               : {outputs}
               : {", ".join(a_inputs)}, "l"(b), "r"(u32(accumulate)), "n"(int(TRANSPOSED)));
}}"""


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
