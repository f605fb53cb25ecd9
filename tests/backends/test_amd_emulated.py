"""AMD's machine code, executed in the emulator and judged by the reference.

A few cases always run on each chip. The others run under `--emulate CHIP`, as in `make test-amd`.
"""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

import emulation
import emulator
import pagefill
from api_support import assert_same, by_slot
from case_layouts import arrange
from case_tables import Shared
from cases import BF16, E4M3, FP16, FP32, Case, build, check, check_call, draw
from conftest import Backend
from pagefill.backends.triton import chips
from plans import header, noting_plans
from triton_support import backend_on_cpu

TRITON = Backend("triton", torch.device("cpu"))
CHIPS_FP8 = object()  # stands for the format that the chip's engines use

PLAIN = Case([(40, 300), (1, 77), (5, 5)], padding=1, q_heads=4, kv_heads=1, head_size=128)
VECTORIZED = PLAIN.but(layout="vectorized", page_size=2048)
FP8 = PLAIN.but(dtype=CHIPS_FP8, head_size=256, k_scale="number", v_scale="number")
FP8_TOKEN_PAGES = FP8.but(layout="slots", form="page_list_full")
LATENT = Case([(2, 100)], layout="latent", q_heads=16, kv_heads=1, head_size=576, value_size=512)
SHARING = PLAIN.but(
    requests=[(1, 1030), (3, 1100), (1, 1025), (2, 1200), (1, 1040), (1, 1050), (9, 40)],
    shared=[Shared(range(6), 1024)],
)
# Each with its path, and a field of the plan's header that shows it to be what its name says.
CASES = {
    "vectorized": (VECTORIZED.but(requests=[(40, 2200), (1, 77)]), "direct", None),
    "fp8_token_pages": (FP8_TOKEN_PAGES, "direct", None),
    "fp8_token_pages_gathered": (FP8_TOKEN_PAGES, "gather", None),
    "split_keys": (PLAIN.but(requests=[(2, 2500)]), "direct", "merges"),
    "window_and_sinks": (
        PLAIN.but(requests=[(40, 700), (1, 300)], window=(255, 0), sink_tokens=4, sink_logits=True),
        "direct",
        None,
    ),
    "shared_prefix": (SHARING, "direct", "row_merges"),
    "key_indices": (PLAIN.but(requests=[(3, 700), (1, 333)], top_k=200), "direct", None),
    # The other rows of the tile table, and the other ways to load and to round.
    "head_size_64": (PLAIN.but(head_size=64, dtype=FP16, rule="tree_mask"), "direct", None),
    "head_size_256": (PLAIN.but(head_size=256, softcap=30.0), "direct", None),
    "latent": (LATENT, "direct", None),
    "packed_latent_with_key_indices": (LATENT.but(layout="packed", q_split=512, top_k=70), "direct", None),
    "fp8_cache": (PLAIN.but(cache_dtype=CHIPS_FP8, k_scale="token", v_scale="token"), "direct", None),
    "fp32": (PLAIN.but(requests=[(5, 60)], head_size=32, dtype=FP32), "direct", None),
}
# test_amd_builds.py needs the same two builds, and compiling takes longer than executing.
QUICK = {
    "bf16": (VECTORIZED.but(requests=[(3, 600), (2, 2)]), "merges"),
    "fp8": (FP8.but(requests=[(17, 150)], layout="vectorized", page_size=2048), None),
}


def fp8_of(chip):
    return chips.named(chip).fp8 or E4M3


def on_chip(case, chip):
    return case.but(**{name: fp8_of(chip) for name, value in vars(case).items() if value is CHIPS_FP8})


@contextlib.contextmanager
def emulating(chip, interpreted=()):
    with backend_on_cpu(chip), emulation.emulated(chip, interpreted) as ran:
        yield ran


def check_on(chip, case, path, counted, interpreted=()):
    with emulating(chip, interpreted) as ran, noting_plans() as plans:
        check(on_chip(case, chip), TRITON, path)
    assert "attend" in ran and ("copy_lines" in ran) == (path == "gather")
    assert counted is None or getattr(header(plans[0]), counted) > 0


@pytest.fixture
def asked():
    return emulation.asked or pytest.skip("it needs --emulate CHIP")


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_planner(asked, name):
    check_on(asked, *CASES[name])


@pytest.mark.parametrize("chip", emulator.CHIPS)
@pytest.mark.parametrize("name", QUICK)
def test_attention(chip, name):
    """test_schedule.py has the planner built for gfx942. For the others that would take too long."""
    case, counted = QUICK[name]
    check_on(chip, case, "direct", counted, [] if (chip, name) == ("gfx942", "bf16") else ["plan_batch"])


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_what_is_written_is_gathered(chip):
    dtype, slots = fp8_of(chip), torch.tensor([*range(32, 48), 0, 1, 2])
    caches = arrange("vectorized", *torch.zeros(2, 3, 16, 2, 64), dtype, 0.0)
    new = torch.randn(2, len(slots), 2, 64, generator=torch.Generator().manual_seed(0)).to(BF16)
    batch = pagefill.Batch.from_block_table(*map(torch.tensor, ([0, 1], [[2, 0]], [len(slots)])))
    with emulating(chip) as ran:
        pagefill.write_kv(*new, *caches, slots)
        *gathered, _ = pagefill.gather(*caches, batch)
    assert len(ran) > 2
    for given, stored, found in zip(new.to(dtype), by_slot(*caches), gathered, strict=True):
        assert_same(stored.view(torch.int8)[slots].view(dtype), given)
        assert_same(found[: len(slots)], given)


def test_requests_that_meet_inside_a_vector_of_v_are_gathered():
    """Triton 3.6 miscompiles a `while` that ends in a masked store; see `copy_lines`."""
    case = Case([(1, 70), (1, 3), (1, 33)], head_size=32, value_size=24, layout="vectorized", causal=False)
    data = draw(case, "cpu")
    call = build(case, "cpu", data)
    with emulating("gfx942"):
        _, v, _ = pagefill.gather(call.k_cache, call.v_cache, call.batch())
    assert_same(v[: len(data.v)], data.v.to(BF16))


def test_a_nan_reaches_the_result_though_rounding_p_may_lose_it():
    """This NaN's bits carry into the sign in `round_to_bf16`."""
    call = build(VECTORIZED.but(requests=[(2, 70)], padding=0), "cpu")
    with emulating("gfx942", ["plan_batch"]):
        check_call(call, TRITON, "direct")
        call.q.view(torch.int16)[0, 1, 5] = 0x7FFF
        out, lse = call.run(TRITON, "direct")
    assert out[0, 1].isnan().all() and lse.isnan().nonzero().tolist() == [[0, 1]]
