"""What the disassembly says of the builds for AMD's chips. These are counts of instructions, not times."""

import collections
import math
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

import triton
import triton.language as tl

import emulator
from api_support import problem_for
from pagefill.backends.triton import chips
from pagefill.backends.triton.launch import TritonKernel
from pagefill.jit.structs import Bytes, Struct
from pagefill.jit.triton_kernel import Variant
from pagefill.jit.triton_language import jit, pointer
from pagefill.spec.cache import dtype_name
from pagefill.spec.warm_flags import Layer

PLAIN = Layer(8, 2, 128)
VECTORIZED = PLAIN._replace(page_size=2048, layout="vectorized")
LAYERS = {"pages_of_16": PLAIN, "vectorized": VECTORIZED, "fp8": VECTORIZED._replace(head_size=256)}
# MFMAs and other instructions in the main loop, as 5dd0233 built it with Triton 3.6.
UNTUNED = {
    ("gfx942", "pages_of_16"): (64, 703),
    ("gfx942", "vectorized"): (64, 622),
    ("gfx942", "fp8"): (24, 494),
    ("gfx950", "pages_of_16"): (32, 547),
    ("gfx950", "vectorized"): (32, 533),
    ("gfx950", "fp8"): (12, 458),
}


def built(chip, name):
    """The kernel's constants, its binary, and how often each instruction stands in the unmasked loop."""
    layer = LAYERS[name]._replace(dtype=dtype_name(chips.named(chip).fp8)) if name == "fp8" else LAYERS[name]
    problem = problem_for(layer)
    attend = TritonKernel(problem, problem, chips.named(chip), 100).attend
    binary = attend.compile(chip)
    loops = (
        collections.Counter(each.name for each in loop)
        for loop in emulator.parse(binary.asm["amdgcn"]).loops()
    )
    unmasked, _ = (loop for loop in loops if any("mfma" in name for name in loop))
    return attend.constants, binary, unmasked


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the counts are Triton 3.6's")
@pytest.mark.parametrize(("chip", "name"), UNTUNED)
def test_the_main_loop_is_tuned(chip, name):
    build, binary, loop = built(chip, name)
    assert emulator.parse(binary.asm["amdgcn"]).occupancy >= 2
    assert 2 * binary.metadata.shared <= chips.named(chip).shared_bytes
    assert not any(re.match("scratch_|v_accvgpr|ds_write_b8", name) for name in loop)

    shapes = [found[0] for name in loop.elements() if (found := re.search(r"\d+x\d+x\d+", name))]
    products = binary.metadata.num_warps * sum(math.prod(map(int, shape.split("x"))) for shape in shapes)
    assert products == build.tile_rows * build.tile_keys * (build.head_size + build.value_size), "taken twice"
    mfmas, others = UNTUNED[chip, name]
    assert (loop.total() - len(shapes)) / len(shapes) <= 0.8 * others / mfmas


@pytest.mark.parametrize(("chip", "instruction"), [("gfx942", "v_cvt_pk"), ("gfx950", "v_cvt_scalef32_pk")])
def test_p_is_rounded_to_fp8_by_the_hardware(chip, instruction):
    assert built(chip, "fp8")[2][f"{instruction}_fp8_f32"] > 0


class Conversion(Struct):
    source: Bytes
    target: Bytes


@jit
def narrow(a: Conversion, B: tl.constexpr):
    index = tl.arange(0, 1024)
    tl.store(pointer(a.target, B, 16) + index, tl.load(pointer(a.source, tl.float32, 16) + index).to(B))


def conversions(*names):
    """What each chip gets, when one process with an empty cache builds for them in turn."""
    for chip in names:
        assembly = Variant(narrow, {"gfx942": tl.float8e4b8, "gfx950": tl.float8e4nv}[chip]).build(chip).asm
        print(*set(re.findall(r"v_cvt\w+fp8_f32", assembly["amdgcn"])))


def test_a_second_chip_gets_its_own_conversions(tmp_path, monkeypatch):
    """Triton alone would convert in software for gfx950, and say nothing."""
    names = "gfx942", "gfx950"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = (
        f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as tests; tests.conversions(*{names})"
    )
    found = subprocess.check_output([sys.executable, "-c", script, *sys.path], text=True).split()
    assert dict(zip(names, found, strict=True)) == {
        "gfx942": "v_cvt_pk_fp8_f32",
        "gfx950": "v_cvt_scalef32_pk_fp8_f32",
    }
