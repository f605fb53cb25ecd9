"""Every form of table, however it is held, and batches of every shape."""

import random

import pytest
import torch

from case_tables import HOLDERS
from cases import Case, build, check, check_call

FORMS = {
    "block_table": Case(),
    "page_list": Case(form="page_list"),
    "page_list_lens": Case(form="page_list_lens"),
    "token_list": Case(form="page_list_full", layout="slots"),
    "token_table": Case(form="token_table", layout="slots"),
    "varlen": Case(form="varlen", layout="slots"),
}
each_form = pytest.mark.parametrize("case", FORMS.values(), ids=FORMS)

BATCHES = {
    "decodes": [(1, length) for length in (1, 2, 15, 16, 17, 127, 128, 129, 1000)],
    "tile_edges": [(length, length) for length in (31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257)],
    "long_prefill_among_decodes": [(1, 90), (2100, 2300), (1, 700), (1, 5)],
    "no_queries_in_some": [(0, 0), (0, 50), (9, 70), (0, 300), (0, 0), (3, 3), (0, 1)],
    "no_keys_in_some": [(4, 0), (9, 70), (200, 0)],
    "more_queries_than_keys": [(10, 3), (300, 20), (2, 1), (140, 139)],
    "no_keys_at_all": [(3, 0), (1, 0)],
}


@each_form
@pytest.mark.parametrize("holder", HOLDERS)
def test_forms(backend, path, case, holder):
    check(case.but(holder=holder), backend, path)


def test_a_page_list_of_full_pages(backend, path):
    check(Case([(40, 160), (0, 0), (1, 16)], form="page_list_full"), backend, path)


@pytest.mark.parametrize(
    ("layout", "run"), [("slots", 16), ("slots", 5), ("paged", 1), ("paged", 64), ("vectorized", 16)]
)
def test_token_tables_with_runs_or_over_pages(backend, path, layout, run):
    check(Case(form="token_table", layout=layout, run=run), backend, path)


def test_self_attention(backend, path):
    call = build(FORMS["varlen"].but(requests=[(140, 140), (0, 0), (7, 7)]), backend.device)
    del call.table["cu_seqlens_k"]
    check_call(call, backend, path)


def test_keys_that_start_late_in_a_varlen_cache(backend, path):
    call = build(FORMS["varlen"], backend.device)
    call.k_cache, call.v_cache = call.k_cache.roll(3, 0), call.v_cache.roll(3, 0)
    call.table["cu_seqlens_k"] += 3
    check_call(call, backend, path)


def test_shared_and_repeated_pages(backend, path):
    call = build(Case([(20, 160), (5, 100), (30, 150)]), backend.device)
    pages = call.table["block_table"]
    pages[1, :6] = pages[0, :6]
    pages[2, :9] = pages[0, 3]
    check_call(call, backend, path)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("requests", BATCHES.values(), ids=BATCHES)
def test_ragged_batches(backend, path, requests, causal):
    check(Case(requests, causal=causal), backend, path)


@each_form
def test_empty_requests_and_padding_rows(backend, path, case):
    out, lse = check(case.but(requests=[(0, 0), (5, 0), (0, 9), (7, 40), (0, 0)], padding=150), backend, path)
    for blind in (slice(5), slice(12, None)):
        assert (out[blind] == 0).all()
        assert (lse[blind] == -torch.inf).all()


@each_form
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("requests", [[], [(0, 30)]], ids=["no_requests", "no_queries"])
def test_empty_batches(backend, path, case, requests, padding):
    out, _ = check(case.but(requests=requests, padding=padding), backend, path)
    assert out.shape == (padding, 4, 64)


def test_hundreds_of_short_requests(backend, path):
    rng = random.Random(0)
    check(Case([(rng.randint(0, 6), rng.randint(0, 40)) for _ in range(400)]), backend, path)
