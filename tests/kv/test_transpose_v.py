"""The gather path's copy of V for FP8 products, which kv/transpose_v.py describes."""

import itertools
import random

import pytest
import torch

from api_support import assert_same, by_slot, moved, problem_of, running
from case_layouts import LAYOUTS
from case_tables import FORMS
from cases import E4M3, Case, build
from pagefill.kv import on_cpu
from pagefill.runtime.gather_indices import kernels_for
from pagefill.runtime.gather_path import Gatherer, gathered_problem
from pagefill.spec.batch_state import Indices
from pagefill.spec.cache import as_bits
from pagefill.spec.problem import Operands

ORDER = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
UNWRITTEN = 0x7F  # a NaN, which no key holds
RAGGED = Case([(2, 70), (1, 0), (1, 3), (1, 32), (1, 0), (1, 15), (3, 17)], dtype=E4M3, causal=False)
RUNS = RAGGED.but(layout="vectorized", form="token_table", run=16)

with_triton = pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])


def described(call):
    table = call.batch()._table
    return problem_of(call, table), table


def assert_transposed(found, call, slots, starts):
    """Every key that has a slot is in its place. Returns how many there are."""
    pool, keys = as_bits(by_slot(call.k_cache, call.v_cache)[1]), 0
    found, starts = as_bits(found).cpu(), starts.tolist()
    for request, (start, stop) in enumerate(itertools.pairwise(starts)):
        own = slots[start:stop].long()
        key = (own >= 0).nonzero().flatten()
        group, byte = start // 16 + request + key // 16, torch.tensor(ORDER).argsort()[key % 16]
        assert found[group, :, :, byte].equal(pool[own[key]]), f"request {request}"
        keys += len(key)
    return keys


def check_transposed(where, call, capacity=None):
    """Transpose V of a call that is on the host, between two guard groups. Returns the keys checked."""
    problem, table = described(call)
    cache, capacity = problem.cache, table.max_kv_tokens if capacity is None else capacity
    slots, starts = on_cpu.gather_indices(table, cache, capacity, False)
    assert starts[0] == 0 and (starts.diff() >= 0).all()
    groups = capacity // 16 + max(table.requests, 1)
    with running(where) as device:
        shape = groups + 2, cache.heads, cache.value_size, 16
        memory = torch.full(shape, UNWRITTEN, dtype=torch.int8, device=device)
        tensors = moved(call.v_cache, device), slots.to(device), starts.to(device), memory[1:-1].view(E4M3)
        kernels_for(device).transpose_v(problem, *tensors)
    assert (memory[[0, -1]] == UNWRITTEN).all()
    return assert_transposed(memory[1:-1], call, slots, starts)


def check_case(where, case):
    assert check_transposed(where, build(case, "cpu")) == sum(case.kv_lens)


@with_triton
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(where, layout):
    check_case(where, RAGGED.but(layout=layout, value_size=48))


@with_triton
@pytest.mark.parametrize("form", FORMS)
def test_table_forms(where, form):
    layout = "slots" if form in ("varlen", "page_list_full") else "paged"
    check_case(where, RAGGED.but(form=form, layout=layout, page_size=5))


@with_triton
@pytest.mark.parametrize(
    "case",
    [
        RAGGED.but(value_size=8, kv_heads=1),
        RAGGED.but(value_size=72, q_heads=3, kv_heads=3),
        RAGGED.but(value_size=128),
        RAGGED.but(value_size=256, page_size=1),
        RAGGED.but(layout="vectorized", value_size=8, form="page_list"),
        RAGGED.but(layout="vectorized", value_size=136, page_size=48, q_heads=3, kv_heads=3),
        RUNS,
        RUNS.but(run=1),
        RUNS.but(run=24, page_size=48),
        RAGGED.but(requests=[(1, n % 19) for n in range(70)], kv_heads=1),
        RAGGED.but(requests=[(0, 0)], spare_entries=0),
        RAGGED.but(requests=[]),
    ],
)
def test_sizes_and_runs(where, case):
    check_case(where, case)


@with_triton
@pytest.mark.parametrize("layout", ["paged", "vectorized"])
def test_every_byte_is_moved_as_it_is(where, layout):
    call = build(RAGGED.but(layout=layout), "cpu")
    as_bits(call.v_cache).random_(-128, 128, generator=torch.Generator().manual_seed(0))
    assert check_transposed(where, call) == sum(RAGGED.kv_lens)


@with_triton
@pytest.mark.parametrize("entry", [-1, 0, 10**6, "last"])
def test_a_run_may_be_broken_where_no_query_looks(where, entry):
    """The window begins inside a run, whose earlier entries name no slot, or one of another vector."""
    call = build(RUNS.but(requests=[(2, 70), (1, 40)], causal=True, window=(27, 0)), "cpu")
    entries = call.table["req_to_token"]
    seen = int((entries >= 0).sum())
    entries[entries < 0] = len(call.v_cache) * 16 - 1 if entry == "last" else entry
    assert check_transposed(where, call) == (seen if entry in (-1, 10**6) else 110)


@with_triton
@pytest.mark.parametrize("layout", ["paged", "vectorized"])
@pytest.mark.parametrize(("capacity", "keys"), [(0, 0), (69, 0), (70, 70), (104, 73), (136, 120)])
def test_requests_that_do_not_fit_harm_no_other(where, layout, capacity, keys):
    assert check_transposed(where, build(RAGGED.but(layout=layout), "cpu"), capacity) == keys


@with_triton
@pytest.mark.parametrize(
    "case",
    [
        RAGGED,
        RAGGED.but(layout="vectorized", form="page_list"),
        RAGGED.but(layout="slots", form="page_list_full"),
        RAGGED.but(layout="slots", form="varlen"),
        RUNS,
    ],
    ids=lambda case: case.form,
)
def test_damaged_tables(where, case):
    rng, checked = random.Random(case.form), 0
    for _ in range(6):
        call = build(case.but(holder="int64", kv_heads=1), "cpu")
        for name, tensor in call.table.items():
            if isinstance(tensor, torch.Tensor) and name != "cu_seqlens_q":
                place = tuple(rng.choice((tensor >= 0).nonzero().tolist()))
                tensor[place] = rng.choice([-1, 0, 1, 17, 2**31, 2**32 + 1, -(2**62)])
        checked += check_transposed(where, call, rng.choice([100, 300]))
    assert checked > 200


@with_triton
def test_starts_at_the_end_of_their_range(where):
    """The helper saturates them, after a few requests of 2^30 - 1 keys."""
    call = build(RAGGED.but(requests=[(1, 20)] * 4), "cpu")
    call.table["block_table"] = call.table["block_table"][:, :1].expand(4, 2**26)
    call.table["kv_lens"][1:] = 2**30 - 1
    assert check_transposed(where, call) == 20


@with_triton
def test_a_gatherer_gives_k_by_row_and_v_as_its_problem_says(where):
    call = build(RAGGED.but(value_size=40), "cpu")
    problem, table = described(call)
    slots, starts = on_cpu.gather_indices(table, problem.cache, 137, False)
    with running(where) as device:
        problem, indices = problem._replace(device=device), Indices(slots.to(device), starts.to(device))
        caches = call.k_cache.to(device), call.v_cache.to(device)
        with Gatherer(problem, True, indices)(
            Operands(None, *caches, None, None, None, {}, None)
        ) as operands:
            k, v = operands.k, operands.v
    gathered = gathered_problem(problem, 16, len(k), True)
    assert gathered.v_transposed and gathered.cache.v_strides == (v.stride(0), 0, v.stride(1))
    assert (v.dtype, v.shape[1:], v.is_contiguous()) == (E4M3, (2, 40, 16), True)
    assert_same(k[:137], by_slot(call.k_cache, call.v_cache)[0][slots.long()])
    assert assert_transposed(v, call, slots, starts) == 137
