"""The arithmetic that only other chips' builds have, in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from cases import E4M3, E4M3_UZ, FP32, Case, check
from conftest import Backend
from plans import merges, noting_plans
from triton_support import backend_on_cpu

SMALL = Case([(20, 200), (3, 2)], padding=1)
CASES = {
    "gfx942": SMALL.but(dtype=E4M3_UZ, layout="vectorized", k_scale="number", v_scale="number"),
    "gfx950": SMALL.but(dtype=E4M3, k_scale="page", v_scale="token", softcap=30.0),
    "gfx90a": SMALL.but(dtype=E4M3, layout="vectorized", form="token_table", v_scale="token"),
    "sm_80": SMALL.but(requests=[(5, 60)], dtype=FP32, rule="mask", softcap=30.0),
}
INTERPRETER = Backend("triton", torch.device("cpu"))


@pytest.mark.parametrize("chip", CASES)
def test_a_chips_own_build(chip):
    with backend_on_cpu(chip):
        check(CASES[chip], INTERPRETER, "direct")


def test_a_tile_that_is_split_into_more_parts_than_the_merge_loads_at_once():
    case = Case([(2, 2500)], q_heads=2, kv_heads=1, head_size=256, sink_logits=True)
    with backend_on_cpu("gfx942", 16), noting_plans() as plans:
        check(case, INTERPRETER, "direct")
    assert max(merge.parts for merge in merges(plans[0])) > 8, "it loads 8 of this width"
