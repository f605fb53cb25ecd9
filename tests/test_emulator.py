"""The emulator of AMD's chips, held against plain Triton kernels and against faults planted in their code."""

import functools
import re

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import emulator
from pagefill.backends.triton import chips
from pagefill.jit.triton_kernel import target_of
from pagefill.jit.triton_language import TYPES

COLUMNS, DEPTH = 64, 256


@triton.jit
def matmul(a, b, out, rows, depth, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    row, column = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([64, COLUMNS], tl.float32)
    for first in range(0, depth, STEP):
        inner = first + tl.arange(0, STEP)
        left = tl.load(a + row * depth + inner[None, :], row < rows, 0.0)
        total = tl.dot(left, tl.load(b + inner[:, None] * COLUMNS + column), total, input_precision="ieee")
    tl.store(out + row * COLUMNS + column, total, row < rows)


def operands(dtype, rows=100):
    """Small integers, whose products are exact in every format. The second tile of rows is masked."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-8, 9, shape, generator=generator) for shape in ((rows, DEPTH), (DEPTH, COLUMNS)))
    out = torch.full((rows, COLUMNS), torch.nan)
    return a.to(dtype), b.to(dtype), out, rows, DEPTH, COLUMNS, 128 // dtype.itemsize


@functools.cache
def kernel(chip, dtype, mfma_size=32):
    element = "*" + TYPES[dtype].name
    signature = dict(
        zip(
            matmul.arg_names, [element, element, "*fp32", "i32", "i32", "constexpr", "constexpr"], strict=True
        )
    )
    constants = {"COLUMNS": COLUMNS, "STEP": 128 // dtype.itemsize}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 4)}
    aligned = {at: hints + [["tt.pointer_range", 32]] * (at < (3,)) for at, hints in aligned.items()}
    source = triton.compiler.ASTSource(matmul, signature, constants, aligned)
    return emulator.Kernel.of(triton.compile(source, target_of(chip), {"matrix_instr_nonkdim": mfma_size}))


def is_right(kernel, dtype):
    a, b, out, *_ = arguments = operands(dtype)
    kernel.launch((2,), arguments)
    return torch.equal(out.double(), a.double() @ b.double())


PRODUCTS = [
    (chip, dtype, mfma_size)
    for chip in emulator.CHIPS
    for dtype, sizes in {
        torch.bfloat16: (16, 32),
        chips.named(chip).fp8: (16, 32),
        torch.float16: (32,),
        torch.float32: (16,),
    }.items()
    for mfma_size in sizes
    if dtype
]


@pytest.mark.parametrize(("chip", "dtype", "mfma_size"), PRODUCTS, ids=str)
def test_a_matmul_is_exact(chip, dtype, mfma_size):
    built = kernel(chip, dtype, mfma_size)
    assert f"v_mfma_f32_{mfma_size}x{mfma_size}x" in built.assembly
    assert is_right(built, dtype)


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_only_gfx90a_flushes_subnormal_factors(chip):
    a, b, out, *_ = arguments = operands(torch.float16)
    a *= 2.0**-20
    kernel(chip, torch.float16).launch((2,), arguments)
    assert torch.equal(out.double(), a.double() @ b.double() * (chip != "gfx90a"))


@triton.jit
def maxima(values, out):
    lane = tl.arange(0, 256)
    tl.atomic_max(out + lane % 3, tl.load(values + lane), sem="relaxed")


def test_lanes_that_swap_one_word_lose_no_update():
    source = triton.compiler.ASTSource(maxima, {"values": "*i32", "out": "*i32"})
    built = emulator.Kernel.of(triton.compile(source, target_of("gfx90a")))
    assert "global_atomic_cmpswap" in built.assembly
    values = torch.randint(-999, 999, (256,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    out = torch.full((3,), -1000, dtype=torch.int32)
    built.launch((1,), (values, out))
    assert out.tolist() == [values[first::3].max().item() for first in range(3)]


def planted(chip, pattern, replacement):
    sound = kernel(chip, torch.bfloat16)
    assembly, count = re.subn(pattern, replacement, sound.assembly)
    assert count
    return sound._replace(assembly=assembly)


def one_more(wait):
    return re.sub(r"\d+", lambda count: str(int(count[0]) + 1), wait[0])


PLANTED = {
    "no wait for global loads": (r"vmcnt\(\d+\)", "", "before its s_waitcnt"),
    "a wait for one global load too few": (r"vmcnt\(0\)", "vmcnt(1)", "before its s_waitcnt"),
    "a wait for one LDS read too few": (r"lgkmcnt\([1-9]\)", one_more, "before its s_waitcnt"),
    "no wait for the arguments": (r"lgkmcnt\(0\)", "lgkmcnt(1)", "before its s_waitcnt"),
    "no barriers": ("s_barrier", "s_nop 0", "a race in LDS"),
    "a store beside the output": (
        r"(buffer_store_\w+ .* offen).*",
        r"\1 offset:2048",
        "outside the launch's",
    ),
    "an unknown instruction": ("v_and_b32", "v_nand_b32", "unknown instruction: `v_nand_b32"),
    "an unknown modifier": (r"(v_mfma.*)", r"\1 blgp:1", "unknown modifier blgp"),
    "a spill with no scratch": (
        "s_endpgm",
        "scratch_store_dword off, v0, off\n\ts_endpgm",
        "bytes of scratch",
    ),
}


@pytest.mark.parametrize("chip", emulator.CHIPS)
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_named(chip, fault):
    pattern, replacement, message = PLANTED[fault]
    with pytest.raises(emulator.Fault, match=message):
        is_right(planted(chip, pattern, replacement), torch.bfloat16)


@pytest.mark.parametrize("chip", emulator.CHIPS)
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"(v_mfma\w+ \S+) (\S+) (\S+)", r"\1 \3 \2"), (r"(v_mfma\w+ \S+) \S+", r"\1 v[240:243],")],
    ids=["factors swapped", "a register never written"],
)
def test_wrong_code_gives_wrong_numbers(chip, pattern, replacement):
    if chip != "gfx950":  # its factors take two registers
        replacement = replacement.replace("243", "241")
    assert not is_right(planted(chip, pattern, replacement), torch.bfloat16)


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_too_little_memory_is_named(chip):
    sound = kernel(chip, torch.bfloat16)
    with pytest.raises(emulator.Fault, match="bytes of LDS"):
        is_right(sound._replace(lds_bytes=sound.lds_bytes - 1), torch.bfloat16)
    a, b, *rest = operands(torch.bfloat16)
    with pytest.raises(emulator.Fault, match="outside the launch's tensors"):
        sound.launch((2,), (a, b.flatten()[:-1].clone(), *rest))


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_the_loop_is_found(chip):
    program = emulator.parse(kernel(chip, torch.bfloat16).assembly)
    (loop,) = program.loops()
    assert sum("mfma" in each.name for each in loop) == 64 // (16 if chip == "gfx950" else 8)
