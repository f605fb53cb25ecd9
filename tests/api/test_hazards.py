"""Inputs that have broken other attention kernels."""

import math

import pytest
import torch

import pagefill
from api_support import assert_same, everywhere, running
from case_tables import Shared
from cases import BF16, E4M3, FP16, FP32, Case, assert_only_nan, build, check, check_call, draw

PATHS = ("direct", "gather")
# The Hopper kernel finds a row's max in another way for each.
each_head = pytest.mark.parametrize(
    "heads",
    [{}, {"head_size": 128}, {"layout": "latent", "head_size": 576, "value_size": 512}],
    ids=["64", "128", "latent"],
)


@pytest.fixture
def huge(backend):
    """Makes tensors of over 2^31 elements. They are left untouched, which costs a CPU nothing."""
    yield lambda like, *shape: torch.empty(shape, dtype=like.dtype, device=backend.device)
    if backend.device.type == "cuda":
        torch.cuda.empty_cache()  # other workers share the card


@pytest.mark.parametrize(
    "case",
    [Case(), Case(layout="vectorized"), Case(layout="slots", form="token_table")],
    ids=["paged", "vectorized", "slots"],
)
def test_pages_at_the_far_end_of_a_pool_of_over_2_31_elements(backend, huge, case):
    call = build(case, backend.device)
    small = [check_call(call, backend, path)[0] for path in PATHS]

    size = call.k_cache[0].numel()
    skipped = 2**31 // (2 * size) + 1
    pool = huge(call.k_cache, skipped + len(call.k_cache), 2, size)
    for half, name in enumerate(("k_cache", "v_cache")):
        cache = getattr(call, name)
        setattr(call, name, pool[:, half].unflatten(1, cache.shape[1:]))
        getattr(call, name)[skipped:] = cache
    entries = call.table["req_to_token" if case.form == "token_table" else "block_table"]
    entries += skipped * (entries >= 0)

    for path, wanted in zip(PATHS, small, strict=True):
        assert torch.equal(call.run(backend, path)[0], wanted), path


@pytest.mark.parametrize("name", ["q", "out"])
def test_rows_past_2_31_elements(backend, huge, name):
    call = build(Case([(130, 300), (20, 2000)], padding=5), backend.device)
    small = [check_call(call, backend, path)[0] for path in PATHS]
    rows = getattr(call, name)
    spread = huge(rows, len(rows), 2**24)[:, : rows[0].numel()].unflatten(1, rows.shape[1:])
    setattr(call, name, spread.copy_(rows))
    for path, wanted in zip(PATHS, small, strict=True):
        assert torch.equal(call.run(backend, path)[0], wanted), path


@everywhere
def test_write_kv_and_merge_reach_rows_past_2_31_elements(where):
    new = torch.randn(3, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with running(where) as device:
        spread = torch.empty(2**31 + 256, dtype=new.dtype, device=device)
        rows, out = (spread.as_strided(new.shape, (2**30, 64, 1), start) for start in (0, 128))
        cache = torch.zeros_like(new, device=device)
        pagefill.write_kv(rows.copy_(new), None, cache, None, [0, 1, 2])
        pagefill.merge([rows, rows], torch.zeros(2, 3, 2, device=device), out=out)
    assert_same(cache, new)
    assert_same(out, new)


@pytest.mark.parametrize("layout", ["paged", "vectorized"])
@pytest.mark.parametrize("causal", [True, False])
def test_what_lies_in_the_tail_of_a_last_page_has_no_effect(backend, path, layout, causal):
    case = Case([(5, 17), (40, 131), (1, 1), (2, 255)], layout=layout, causal=causal)
    clean, _ = check(case.but(poison=0.0), backend, path)
    for poison in (torch.nan, torch.inf, -3e38):
        assert torch.equal(check(case.but(poison=poison), backend, path)[0], clean)


@pytest.mark.parametrize("entry", [-1, 0, 2**31 - 1])
@pytest.mark.parametrize("form", ["block_table", "page_list"])
def test_pages_left_of_the_window_may_be_gone(backend, path, form, entry):
    check(Case([(20, 1500), (1, 777)], form=form, window=(100, 0), unseen_entry=entry), backend, path)


@pytest.mark.parametrize(("form", "name"), [("block_table", "block_table"), ("page_list", "page_indices")])
def test_nothing_past_a_table_of_exactly_the_pages_used_is_read(backend, path, form, name):
    call = build(Case([(9, 48), (30, 48)], form=form, spare_entries=0), backend.device)
    entries = call.table[name]
    memory = torch.cat([entries.flatten(), entries.new_full((64,), 2**31 - 1)])
    call.table[name] = memory[: entries.numel()].view(entries.shape)
    check_call(call, backend, path)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(("q_len", "late"), [(2, 5600), (300, 5600), (2, 5887)])
def test_one_late_key_that_scores_1000_above_the_rest(backend, path, q_len, late, head_size):
    case = Case([(q_len, 6000)], head_size=head_size)
    data = draw(case, backend.device)
    data.q[..., 0], data.k[..., 0] = 32, 0
    data.k[late, :, 0] = 256
    out, _ = check(case, backend, path, data)
    assert torch.equal(out, data.v[late].bfloat16().repeat_interleave(2, 0).expand_as(out))


@each_head
@pytest.mark.parametrize("invariant", [False, True])
def test_a_nan_query_does_not_hide_that_another_overflows(backend, heads, invariant):
    """Rows 0 and 8 lie in one thread's registers. Only row 8 has a score far above the rest."""
    case = Case([(20, 700)], q_heads=1, kv_heads=1, invariant=invariant, **heads)
    data = draw(case, backend.device)
    data.q[..., 0], data.k[..., 0] = 0, 0
    data.q[8, :, 0], data.k[300, :, 0] = 32, 256
    call = build(case, backend.device, data)
    expected = call.expected()
    call.q[0] = torch.nan
    assert_only_nan(call, backend, expected, 0)


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@each_head
@pytest.mark.parametrize("shares", [False, True])
def test_the_weight_of_a_decodes_best_key_is_not_rounded(backend, heads, shares):
    """There are too many requests to split, and the key lies in the middle, with over 99% of the weight."""
    pairs = [Shared((n, n + 1), 768) for n in range(0, 280, 2)]
    case = Case([(1, 800)] * 280, kv_heads=1, out_dtype=FP32, shared=pairs * shares, **heads)
    data = draw(case, backend.device)
    data.q[..., -1], data.k[..., -1] = 2, 0
    data.k[300::800, :, -1] = 7 * case.head_size**0.5
    call = build(case, backend.device, data)
    out, wanted = call.run(backend, "direct")[0], call.reference()
    assert (out - wanted).norm() < 2**-13 * wanted.norm()  # rounding it to bf16 would give about 2^-9


@each_head
@pytest.mark.parametrize("step", [0.02, -0.02, 0.5])
def test_scores_that_climb_or_fall_all_the_way(backend, path, step, heads):
    case = Case([(140, 2000)], **heads)
    data = draw(case, backend.device)
    data.q[..., 0] = 8
    data.k[..., 0] = step * torch.arange(2000, device=backend.device)[:, None]
    check(case, backend, path, data)


@each_head
def test_scores_that_are_all_far_below_zero(backend, path, heads):
    case = Case(**heads)
    data = draw(case, backend.device)
    # Tensor cores truncate at each step of a sum. A wide head has too many to start with the huge term.
    channel = -1 if case.head_size > 256 else 0
    data.q[..., channel], data.k[..., channel] = 512, -1024
    check(case, backend, path, data)


@each_head
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("keys", [1, 300, 3000])
def test_equal_scores_whose_rounding_alone_would_overflow_p(backend, path, heads, keys, invariant):
    case = Case([(min(keys, 70), keys)], invariant=invariant, **heads)
    data = draw(case, backend.device)
    for values in (data.q, data.k, data.v):
        values.fill_(16_640)
    out, lse = build(case, backend.device, data).run(backend, path)
    assert (out == 16_640).all()
    assert (lse / (16_640**2 * case.head_size**0.5) - 1).abs().max() < 1e-5


@pytest.mark.parametrize(("dtype", "size", "scale"), [(FP16, 1e4, None), (BF16, 1e9, None), (E4M3, 80, 1e6)])
def test_huge_scores_give_the_value_of_the_best_key(backend, path, dtype, size, scale):
    case = Case([(70, 900), (1, 3000)], dtype=dtype, scale=scale)
    data = draw(case, backend.device)
    data.q, data.k = data.q.clamp(-4, 4) * size, data.k.clamp(-4, 4) * size
    call = build(case, backend.device, data)
    out, lse = call.run(backend, path)
    assert out.isfinite().all() and lse.isfinite().all()
    # Where two keys are closer than a score's rounding, either may win.
    wanted = call.reference()
    agrees = ((out - wanted).abs() <= 2**-7 * wanted.abs() + 2**-24).all(-1)  # P and `out` are each rounded
    assert agrees.float().mean() > 0.98


def test_factors_that_only_together_are_in_range(backend, path):
    call = build(Case(), backend.device)
    call.options["scale"] = 1.0
    wanted, _ = check_call(call, backend, path)
    call.options |= {"scale": 2.0**-126, "q_scale": 2.0**126}
    assert torch.equal(call.run(backend, path)[0], wanted)


def test_rows_that_overlap_in_memory(backend, path):
    call = build(Case([(4, 300)], q_heads=8, kv_heads=1), backend.device)
    call.q = call.q.flatten(1)[:, : 64 + 7 * 8].contiguous().unfold(1, 64, 8)
    out, _ = call.run(backend, path)
    call.q = call.q.contiguous()
    assert torch.equal(out, check_call(call, backend, path)[0])


def test_softcap_saturates(backend, path):
    case = Case([(40, 500)], softcap=50.0)
    data = draw(case, backend.device)
    data.q[..., 0], data.k[..., 0] = 256, 320 * data.k[..., 0].sign()
    out, _ = check(case, backend, path, data)
    favoured = data.k[:, 0, 0] > 0
    mean = data.v[favoured, 0].bfloat16().float().mean(0)
    torch.testing.assert_close(out[-1, 0].float(), mean, atol=2e-3, rtol=1e-2)


def test_a_window_of_4096_holds_exactly_4096_keys(backend, path):
    case = Case([(3, 5000)], window=(4095, 0))
    data = draw(case, backend.device)
    data.q.zero_()
    _, lse = check(case, backend, path, data)
    assert (lse - math.log(4096)).abs().max() < 0.5 / 4096


def test_both_scales_of_an_fp8_cache_are_applied(backend, path):
    call = build(Case(cache_dtype=E4M3, head_size=128), backend.device)
    call.options |= {"k_scale": 0.25, "v_scale": 0.5}
    check_call(call, backend, path)


def test_gathered_fp8_neither_drifts_nor_loses_weak_keys(backend):
    """test_fp8 judges the direct path, and with `invariant` the gather path must have its bits."""
    case = Case([(4, 128_000)], dtype=E4M3, head_size=128, q_heads=2, kv_heads=1, scale=0.125, invariant=True)
    data = draw(case, backend.device)
    data.q *= 0.25
    data.q[..., 0], data.k[..., 0], data.k[5] = 8, 0, 0
    data.k[5, :, 0] = 10
    data.v[..., :64] = 1
    call = build(case, backend.device, data)
    out, _ = call.run(backend, "gather")
    assert torch.equal(out, call.run(backend, "direct")[0])
    assert (out[..., :64].float() - 1).abs().max() <= 2**-7


def test_nothing_depends_on_earlier_calls_of_equal_shapes(backend, path):
    """Through one batch, as layers that differ in their numbers and strides come."""
    case = Case(window=(200, 0))
    batch = build(case.but(window=None), backend.device).batch()
    for changes in (
        {},
        {"scale": 0.3},
        {"layout": "head_major"},
        {"strided_q": True},
        {"window": (9, 0)},
        {},
    ):
        call = build(case.but(**changes), backend.device)
        assert torch.equal(call.run(backend, path, batch)[0], check_call(call, backend, path)[0]), changes
