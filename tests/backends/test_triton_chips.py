"""The arithmetic that only other chips' builds have, in Triton's interpreter."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from cases import E4M3, E4M3_UZ, FP32, Case, check
from conftest import Backend
from pagefill.backends.triton.device import merge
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
    with (
        backend_on_cpu("gfx942", 16),
        mock.patch.object(merge, "partial_row", wraps=merge.partial_row) as batch,
    ):
        check(case, INTERPRETER, "direct")
    assert batch.call_count > 4, "each of the four rows should take several batches"
