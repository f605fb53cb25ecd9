"""Small cases, for Triton's interpreter, of what the shared tests cover only on a GPU."""

import pytest
import torch

from cases import Case, build, check, check_call, draw
from conftest import Backend

pytestmark = pytest.mark.usefixtures("interpreter")

TRITON = Backend("triton", torch.device("cpu"))
SMALL = Case([(6, 40), (3, 9)], q_heads=2, kv_heads=1, head_size=16)


def test_both_sides_of_a_window_and_its_sink_tokens():
    check(SMALL.but(causal=False, window=(4, 2), sink_tokens=3, alibi="request"), TRITON, "direct")


def test_alibi_goes_by_depth_in_a_tree():
    check(SMALL.but(rule="tree_mask", alibi="head"), TRITON, "direct")


def test_more_parts_than_the_merge_loads_at_once():
    """Eight, and it loads four of this width. ALiBi makes each part outweigh those before it."""
    from triton_support import backend_on_cpu

    case = SMALL.but(requests=[(1, 1500)], value_size=512, alibi="head")
    data = draw(case, "cpu")
    data.options["alibi_slopes"].fill_(0.002)
    with backend_on_cpu(multiprocessors=16):
        check(case, TRITON, "direct", data)


@pytest.mark.parametrize("name", ["q", "out"])
def test_rows_past_2_31_elements(name):
    call = build(SMALL, "cpu")
    rows = getattr(call, name)
    spread = torch.empty(len(rows), 2**28, dtype=rows.dtype)  # untouched, so it costs no memory
    setattr(call, name, spread[:, : rows[0].numel()].unflatten(1, rows.shape[1:]).copy_(rows))
    check_call(call, TRITON, "direct")
