"""The Triton backend's builds, compiled for chips that need not be here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import emulator
import pagefill
from api_support import problem_for
from pagefill import PagefillError
from pagefill.backends.triton import chips, require_supported
from pagefill.backends.triton.launch import TritonKernel
from pagefill.jit.triton_kernel import target_of
from pagefill.spec.warm_flags import Layer

CHIPS = ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
PLAIN = Layer(8, 2, 128)
LARGE_PAGES = PLAIN._replace(page_size=2048, layout="vectorized")
BUSY = Layer(
    *(10, 2, 72, 136, "float16", "float8_e5m2"),
    **dict.fromkeys(("window", "softcap", "alibi", "sink_logits"), True),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), "token"),
    page_size=5,
    table="token_table",
    rule="tree_mask",
)


def attend_kernel(layer, chip):
    problem = problem_for(layer)
    return TritonKernel(problem, problem, chips.named(chip), 100).attend.compile(chip)


def matrix_instructions(layer, chip):
    """Of a build that fits the chip, with its assembly."""
    binary = attend_kernel(layer, chip)
    assert binary.metadata.shared <= chips.named(chip).shared_bytes
    text = binary.asm["amdgcn" if chip.startswith("gfx") else "ptx"]
    found = re.findall(r"v_mfma\w+|(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S+", text)
    assert found
    return " ".join(set(found)), text


@pytest.mark.parametrize("chip", CHIPS)
def test_large_vectorized_pages(chip):
    _, text = matrix_instructions(LARGE_PAGES, chip)
    if chip.startswith("gfx"):
        loops = [[each.name for each in loop] for loop in emulator.parse(text).loops()]
        assert not re.search("scratch_|buffer_", str(loops)), "a spill in a loop"
        assert not re.search(r"(global|buffer)_load_[us]?(short|byte)", text), "narrow loads"
    else:
        assert not re.search(r"ld\.global\.[bu](8|16)\b", text), "narrow loads"


@pytest.mark.parametrize(("head_size", "value_size"), [(128, 16), (32, 8)])
def test_narrow_values_are_swizzled_like_keys(head_size, value_size):
    """ptxas 12.8 miscompiles them otherwise; see `describe_build`."""
    binary = attend_kernel(Layer(8, 2, head_size, value_size, invariant=True), "sm_90")
    assert len(set(re.findall(r"swizzlingByteWidth = (\d+)", binary.asm["ttgir"]))) == 1


def test_fp8_weights_are_never_converted_back():
    """ptxas 12.8 miscompiles that; see `round_to_e4m3`."""
    _, text = matrix_instructions(LARGE_PAGES._replace(head_size=256, dtype="float8_e4m3fn"), "sm_90")
    assert "e4m3x2.f32" in text
    assert "f16x2.e4m3x2" not in text


@pytest.mark.parametrize("chip", CHIPS)
def test_fp8_at_head_size_256(chip):
    dtype = "float8_e4m3fnuz" if chip == "gfx942" else "float8_e4m3fn"
    found, text = matrix_instructions(LARGE_PAGES._replace(head_size=256, dtype=dtype), chip)
    if chip.startswith("gfx"):
        assert "; ScratchSize: 0" in text
    assert bool(re.search("fp8|f8f6f4|e4m3", found)) == (chip not in ("gfx90a", "sm_80")), found


@pytest.mark.parametrize("chip", ["gfx942", "sm_89", "sm_90"])
@pytest.mark.parametrize("layer", [BUSY, Layer(16, 1, 576, 512)], ids=["every_option", "latent"])
def test_the_largest_builds_fit(chip, layer):
    matrix_instructions(layer, chip)


@pytest.mark.parametrize("layout", ["linear", "vectorized"])
def test_unmasked_tiles_are_copied_ahead_16_bytes_at_a_time(layout):
    asm = attend_kernel(PLAIN._replace(layout=layout), "sm_90").asm
    loop = asm["ttgir"].split("scf.for")[1].split("scf.yield")[0]
    assert (loop.count("async_copy_global_to_local"), loop.count("ttng.warp_group_dot ")) == (2, 2)
    assert "cp.async.cg" in asm["ptx"] and loop.count("contiguity = 8") == 2


def test_a_build_does_not_depend_on_the_pool_or_the_window():
    problem = problem_for(PLAIN._replace(window=True))
    strides = problem.cache.k_strides._replace(page=2**20 + 8)
    other = problem._replace(
        cache=problem.cache._replace(pages=1, heads=1, k_strides=strides),
        q_heads=4,
        masking=problem.masking._replace(left=4096, sink_tokens=16),
    )
    first, second = (TritonKernel(each, each, chips.named("sm_80"), 100) for each in (problem, other))
    assert first.attend is second.attend


def test_chips_that_are_not_listed():
    assert target_of(chips.named("gfx1201").name).warp_size == 32
    assert chips.named("sm_121").shared_bytes == chips.named("sm_120").shared_bytes
    with pytest.raises(PagefillError, match="chip is 'sm_75'"):
        chips.named("sm_75")


def test_too_large_a_head_is_refused():
    with pytest.raises(PagefillError, match="k_cache is of head size 640"):
        require_supported(problem_for(Layer(1, 1, 640, 64)))


def test_rocm_imports_nothing_of_nvidias():
    script = f"""
import sys, torch
sys.path.insert(0, {str(Path(pagefill.__file__).parent.parent)!r})
from pagefill.jit import recording
from pagefill.spec.warm_flags import Layer
for name in [name for name in sys.modules if name.split(".")[0] in ("cuda", "nvidia")]:
    del sys.modules[name]  # a CUDA build of torch loads some itself
torch.version.hip, torch.cuda.is_available = "7.0", lambda: True
with recording.into(recording.Recording(recording.Gpu("gfx942", 304), False, {{}})):
    print(sys.modules["pagefill"].explain(**Layer(8, 2, 128).example()).backend)
print(*(name for name in sys.modules if name.startswith(("cuda", "nvidia", "pagefill.backends.hopper"))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["triton"]
