"""`gather`, and the routes to its indices."""

import random
from types import SimpleNamespace

import pytest
import torch

import pagefill
from api_support import assert_same, everywhere, running
from case_layouts import LAYOUTS, arrange
from case_tables import FORMS, HOLDERS
from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, FP32, Case, build, check, draw
from pagefill import Batch, PagefillError
from pagefill.kv import on_cpu
from pagefill.runtime.gather_indices import Indices, kernels_for
from pagefill.runtime.gather_path import copy_rows
from pagefill.spec.cache import describe_cache

SMALL = Case(requests=[(2, 70), (1, 3), (1, 0), (1, 2), (3, 33)], head_size=32, causal=False)
TOKEN_PAGES = SMALL.but(layout="slots", form="page_list_full")


def check_gather(case, device):
    data = draw(case, device)
    call, dtype = build(case, device, data), case.cache_dtype or case.dtype
    latent = case.layout == "latent"
    k, v, starts = pagefill.gather(call.k_cache, None if latent else call.v_cache, call.batch())
    assert (starts.dtype, starts.is_contiguous(), k.is_contiguous()) == (torch.int32, True, True)
    assert starts.diff().tolist() == case.kv_lens
    rows = slice(int(starts[0]), int(starts[-1]))
    assert_same(k[rows], data.k.to(dtype))
    assert v is None if latent else v.is_contiguous()
    if not latent:
        assert_same(v[rows], data.v.to(dtype))


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(where, layout):
    with running(where) as device:
        check_gather(SMALL.but(layout=layout, value_size=24), device)


@everywhere
@pytest.mark.parametrize(("form", "holder"), list(zip(FORMS, [*HOLDERS, "strided"], strict=True)))
def test_table_forms(where, form, holder):
    layout = "slots" if form in ("varlen", "page_list_full") else "paged"
    with running(where) as device:
        check_gather(SMALL.but(form=form, holder=holder, layout=layout, page_size=5), device)


@everywhere
@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": FP32, "head_size": 7, "kv_heads": 1},
        {"dtype": FP32, "layout": "vectorized", "page_size": 4},
        {"cache_dtype": E4M3, "head_size": 72},
        {"cache_dtype": E4M3_UZ, "layout": "vectorized", "head_size": 80, "page_size": 48},
        {"layout": "latent", "head_size": 576, "value_size": 512, "kv_heads": 1},
        {"layout": "vectorized", "form": "token_table", "run": 1},
        {"layout": "vectorized", "form": "token_table", "run": 12},
        {"layout": "vectorized", "requests": [(1, n % 5) for n in range(40)]},
        {"requests": [(0, 0)]},
        {"requests": []},
    ],
    ids=str,
)
def test_sizes_and_dtypes(where, changes):
    with running(where) as device:
        check_gather(SMALL.but(**changes), device)


@everywhere
@pytest.mark.parametrize("wide", [BF16, FP16])
@pytest.mark.parametrize("dtype", [E4M3, E4M3_UZ, E5M2])
def test_widening_is_exact_for_every_byte(where, dtype, wide):
    pool = torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 1, 16)
    with running(where) as device:
        k, starts = pool.to(device), torch.tensor([0, 17], device=device)
        rows, _ = copy_rows(
            describe_cache(k, None), k, None, Indices(torch.arange(17, device=device), starts), wide
        )
    assert_same(rows[:16], pool.float().to(wide))
    assert rows[16].isnan().all()


@everywhere
@pytest.mark.parametrize("layout", ["paged", "vectorized"])
def test_bad_slots_give_nan_and_rows_past_the_end_are_left_alone(where, layout):
    pool = torch.randn(3, 8, 2, 16).bfloat16().float()
    slots = torch.tensor([8, 9, -1, 11, 24, 2**32 + 1, 23, 1, 2, 3])
    with running(where) as device:
        k, v = arrange(layout, pool.to(device), -pool.to(device), BF16, 0.0)
        outs = torch.full((2, 10, 2, 16), 7.0, dtype=BF16, device=device)
        starts = torch.tensor([0, 3, 8], device=device)
        kernels_for(device).gather_rows(describe_cache(k, v), k, v, slots.to(device), starts, *outs)
    wanted = pool.flatten(0, 1)[slots[:8].clamp(0, 23)].bfloat16()
    wanted[[2, 4, 5]] = torch.nan
    assert_same(outs[:, :8], torch.stack([wanted, -wanted]))
    assert (outs[:, 8:] == 7).all()


@everywhere
@pytest.mark.parametrize("end", [-5, 2, 10**12])
def test_a_bad_last_start_harms_no_earlier_request(where, end):
    with running(where) as device:
        k, slots = torch.randn(600, 1, 8, device=device), torch.arange(600, device=device)
        starts = torch.tensor([0, 300, 590, end], device=device)
        rows, _ = copy_rows(describe_cache(k, None), k, None, Indices(slots, starts), FP32)
    assert_same(rows[:590], k[:590])


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS)
def test_both_helpers_agree_on_damaged_tables(where, form):
    case = SMALL.but(
        form=form, holder="int64", layout="slots" if form in ("varlen", "page_list_full") else "paged"
    )
    call, rng = build(case, "cpu"), random.Random(form)
    cache = describe_cache(call.k_cache, call.v_cache)
    for _ in range(8):
        table = call.batch()._table
        table = table._make(field.clone() if isinstance(field, torch.Tensor) else field for field in table)
        for tensor in (table.entries, table.starts, table.kv_lens, table.last_page_lens):
            if tensor is not None and rng.random() < 0.6:
                tensor.view(-1)[rng.randrange(tensor.numel())] = rng.choice(
                    [-1, 0, 17, 2**31, 2**32 + 1, -(2**62)]
                )
        arguments = cache, rng.choice([60, 200]), rng.random() < 0.5
        wanted = on_cpu.gather_indices(table, *arguments)
        with running(where) as device:
            table = table._make(
                field.to(device) if isinstance(field, torch.Tensor) else field for field in table
            )
            found = kernels_for(device).gather_indices(table, *arguments)
        assert [part.tolist() for part in found] == [part.tolist() for part in wanted]


@everywhere
def test_a_request_that_is_bad_or_does_not_fit_takes_one_marked_row(where):
    with running(where) as device:
        entries = torch.arange(16, device=device).view(4, 4)
        table = Batch.from_block_table(
            entries.new_zeros(5), entries, entries.new_tensor([2, 99, 3, 4])
        )._table
        cache = describe_cache(torch.empty(16, 1, 8), None)
        plain, marked = (kernels_for(device).gather_indices(table, cache, 6, mark) for mark in (False, True))
    assert [part.tolist() for part in plain] == [[0, 1, 8, 9, 10, -1], [0, 2, 2, 5, 9]]
    assert [part.tolist() for part in marked] == [[0, 1, -1, 8, 9, 10, -1, -1, -1, -1], [0, 2, 3, 6, 7]]


@everywhere
def test_more_requests_than_one_block_of_the_helper(where):
    lengths = torch.arange(2500) % 3
    with running(where) as device:
        entries = torch.arange(5000, device=device).view(2500, 2)
        table = Batch.from_block_table(entries.new_zeros(2501), entries, lengths.to(device))._table
        cache = describe_cache(torch.empty(5000, 1, 1), None)
        slots, starts = kernels_for(device).gather_indices(table, cache, int(lengths.sum()), False)
    assert starts.diff().tolist() == lengths.tolist()
    assert slots.tolist() == [2 * request + key for request in range(2500) for key in range(request % 3)]


@everywhere
def test_a_pool_past_two_to_the_31_elements(where):
    with running(where) as device:
        memory = torch.empty(
            2**31 + 2**12, dtype=torch.uint8, device=device
        )  # the host maps only what is used
        k = memory.view(E4M3).as_strided((3, 16, 1, 16), (2**30, 16, 16, 1))
        new, slots = torch.randn(16, 1, 16, device=device).to(E4M3), torch.arange(32, 48, device=device)
        pagefill.write_kv(new, None, k, None, slots)
        rows, _, _ = pagefill.gather(k, None, Batch.from_block_table([0, 1], [[2]], [16], max_kv_tokens=16))
    assert_same(k[2], new)
    assert_same(rows[:16], new)


@pytest.mark.parametrize(
    ("changes", "route"),
    [
        ({}, "reuse"),
        ({"form": "page_list", "layout": "paged", "page_size": 1}, "reuse"),
        ({"rule": "key_ranges"}, "reuse"),
        ({"form": "page_list_lens", "spare_entries": 0, "holder": "host"}, "reuse"),
        ({"form": "page_list_lens", "holder": "host"}, "helper"),
        ({"rule": "tree_mask", "requests": [(3, 40), (2, 9)]}, "helper"),
        ({"rule": "mask"}, "helper"),
        ({"form": "page_list", "layout": "paged"}, "helper"),
        ({"form": "block_table"}, "helper"),
        ({"form": "token_table"}, "helper"),
    ],
    ids=str,
)
def test_routes(backend, changes, route):
    case = TOKEN_PAGES.but(head_size=64, **changes)
    assert build(case, backend.device).explain(backend, "gather").gather_route == route
    check(case, backend, "gather")


@pytest.mark.parametrize(
    "changes",
    [
        {"cache_dtype": E4M3, "layout": "vectorized", "k_scale": "token", "v_scale": "page"},
        {"cache_dtype": E5M2, "dtype": FP16, "layout": "latent", "value_size": 16, "k_scale": "head"},
        {"form": "page_list_full", "layout": "slots", "holder": "strided", "causal": True, "window": (5, 0)},
    ],
    ids=str,
)
def test_attention_over_what_the_triton_kernels_gather(changes):
    with running("interpreter") as device:
        check(SMALL.but(**changes), SimpleNamespace(name="cpu", device=device), "gather")


def test_the_reuse_route_runs_no_helper_and_keeps_the_callers_starts(monkeypatch):
    monkeypatch.delattr(on_cpu, "gather_indices")
    k, indptr = torch.randn(9, 1, 8), torch.tensor([2, 4, 5], dtype=torch.int32)
    rows, _, starts = pagefill.gather(k, None, Batch.from_page_list([0, 1, 2], indptr, [-1, -1, 7, 3, 5, -1]))
    assert starts is indptr
    assert_same(rows[2:5], k[[7, 3, 5]])


def test_a_list_far_longer_than_the_bound_is_not_reused():
    k = torch.randn(9, 1, 8)
    batch = Batch.from_page_list([0, 1], [4990, 4993], torch.ones(5000, dtype=torch.int32), max_kv_tokens=3)
    assert pagefill.explain(k[:1], k, k, batch, path="gather").gather_route == "helper"
    assert len(pagefill.gather(k, None, batch)[0]) < 10


@pytest.mark.parametrize("switch", ["PAGEFILL_CHECK_GATHER", "SGLANG_GFX_ASM_CTX_GATHER_CHECK"])
@pytest.mark.parametrize("form", ["page_list_full", "block_table"])
@pytest.mark.parametrize("public", [False, True])
def test_a_table_changed_behind_a_batch_is_caught(backend, monkeypatch, switch, form, public):
    call = build(TOKEN_PAGES.but(form=form, head_size=64), backend.device)
    batch = call.batch()

    def use():
        pagefill.gather(call.k_cache, call.v_cache, batch) if public else call.run(backend, "gather", batch)

    monkeypatch.setenv(switch, "1")
    use()
    use()
    if form == "block_table":
        call.table["block_table"][1, 2] = 0
    else:
        call.table["page_indices"][72] = 0
    with pytest.raises(PagefillError, match=r"request 1, position 2 was slot \d+, .* now gives slot 0"):
        use()
    monkeypatch.delenv(switch)
    use()


def test_a_changed_length_is_caught(backend, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CHECK_GATHER", "1")
    call = build(SMALL.but(head_size=64), backend.device)
    batch = call.batch()
    call.run(backend, "gather", batch)
    call.table["kv_lens"][4] = 30
    with pytest.raises(PagefillError, match=r"request 4, position 30 .* now gives no key"):
        call.run(backend, "gather", batch)


def test_the_cpu_needs_no_bound_and_checks_the_table():
    k = torch.randn(4, 2, 1, 8)
    rows, _, starts = pagefill.gather(k, None, Batch.from_block_table([0, 1], [[3, 1]], [3]))
    assert_same(rows[: starts[-1]], torch.cat([k[3], k[1, :1]]))
    with pytest.raises(PagefillError, match=r"block_table\[0, 1\]"):
        pagefill.gather(k, None, Batch.from_block_table([0, 1], [[3, 4]], [3]))
    with pytest.raises(PagefillError, match="max_kv_tokens"):
        pagefill.gather(k, None, Batch.from_block_table([0, 1], [[3, 1]], [3], max_kv_tokens=2))


def test_a_gpu_needs_a_bound(gpu):
    k, batch = torch.randn(4, 16, 1, 64, device=gpu).bfloat16(), Batch.from_block_table([0, 1], [[3]], [3])
    with pytest.raises(PagefillError, match="max_kv_tokens"):
        pagefill.gather(k, k, batch)
    with pytest.raises(PagefillError, match="max_kv_tokens"):
        pagefill.explain(k[0, :1], k, k, batch, path="gather")
    assert pagefill.explain(k[0, :1], k, k, batch).path == "direct"
