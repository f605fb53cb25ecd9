"""Requests that begin with the same pages. A GPU may read those once for all, which must change no result."""

import random

import pytest
import torch

from case_tables import Shared, bounds_of
from cases import E4M3, FP32, Case, assert_only_nan, build, check, check_call, skip_unless_taken
from pagefill import PagefillError
from serving_support import captured

PREFIX = 1536
on_gpus = pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
"""For the edges of the search, which the CPU never makes."""


def tree(*levels, count=12, q_lens=(1,), others=(), seed=0, **changes):
    """`count` requests under `levels` of (prefixes, keys), shuffled among `others` that share nothing."""
    rng = random.Random(seed)
    order = rng.sample(range(count + len(others)), count + len(others))
    shared, stop = [], 0
    for prefixes, keys in levels:
        stop += keys
        cuts = [n * count // prefixes for n in range(prefixes + 1)]
        shared += [Shared(order[cuts[n] : cuts[n + 1]], stop) for n in range(prefixes)]
    new = [q_lens[n % len(q_lens)] for n in range(count)]
    requests = [(q_len, stop + q_len + rng.choice([0, 1, 15, 130, 300])) for q_len in new] + list(others)
    requests = [request for _, request in sorted(zip(order, requests, strict=True))]
    return Case(requests, shared=shared, **changes)


ONE = tree((1, PREFIX))
DRAFTS = tree((1, PREFIX), q_lens=(4, 1, 7), padding=3)
NESTED = tree(
    (1, 1024), (2, 1024), (4, 528), count=24, q_lens=(1, 1, 3), others=[(90, 400), (0, 9), (1, 700)]
)
SHAPES = {
    "decodes": ONE,
    "drafts": DRAFTS,
    "short_extends": tree((1, PREFIX), count=8, q_lens=(8, 31, 32, 17)),
    "members_too_long_to_share": tree((1, PREFIX), q_lens=(1, 33, 2, 64, 1, 65, 3, 200)),
    "idle_members": tree((1, PREFIX), count=16, q_lens=(1, 0, 2)),
    "nested": NESTED,
    "members_fill_many_tiles": tree((1, 1024), count=67, q_lens=(1, 5)),
    "a_prefix_long_enough_to_split": tree((1, 12_000), count=8, q_lens=(1, 4)),
    "a_prefix_of_no_whole_tiles": tree((1, 1040), (2, 1072)),
    "only_a_template": tree((1, 48)),
    "many_groups": tree((1, 48), (20, 1024), count=120),
    "many_pairs": tree((1, 1024), (16, 512), count=32),
    "one_kv_head": DRAFTS.but(q_heads=7, kv_heads=1),
}
OPTIONS = {
    "tree_mask": {"rule": "tree_mask"},
    "not_causal": {"causal": False},
    "softcap_and_sink_logits": {"softcap": 2.0, "sink_logits": True},
    "q_scale_by_token": {"q_scale": "token", "strided_q": True},
    "fp8_cache": {"cache_dtype": E4M3, "k_scale": "token", "v_scale": "token"},
    "all_fp8": {"dtype": E4M3, "head_size": 128, "q_scale": "token", "k_scale": "head", "v_scale": "head"},
    "all_fp8_into_fp32": {"dtype": E4M3, "head_size": 128, "out_dtype": FP32},
    "latent": {"layout": "latent", "head_size": 576, "value_size": 512, "q_heads": 8, "kv_heads": 1},
    # Under these, members see different keys of the prefix, or weigh them differently.
    "window_inside_the_prefix": {"window": (1200, 0), "sink_tokens": 4},
    "window_that_keeps_its_pages": {"window": (1200, 0), "sink_tokens": 4, "keeps_unseen_entries": True},
    "window_past_the_prefix": {"window": (100, 0), "sink_tokens": 4, "keeps_unseen_entries": True},
    "alibi": {"alibi": "request"},
    "mask": {"rule": "mask", "keeps_unseen_entries": True},
    "key_ranges": {"rule": "key_ranges", "keeps_unseen_entries": True},
}
FORMS = {
    "block_table": {},
    "page_list": {"form": "page_list", "holder": "int64"},
    "token_table": {"form": "token_table", "layout": "slots"},
    "token_runs": {"form": "token_table", "layout": "slots", "run": 16},
}
MEMORY = FORMS | {
    "page_list_with_spare_entries": {"form": "page_list_lens"},
    "token_list": {"form": "page_list_full", "layout": "slots"},
    "large_pages": {"page_size": 528, "layout": "vllm", "holder": "strided"},
    "odd_pages": {"page_size": 5},
    "vectorized": {"layout": "vectorized"},
}


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def entries_of(call, request):
    """A view of the request's row of the table, and how many keys an entry stands for."""
    table, size = call.table, call.case.slots_a_page
    if "req_to_token" in table:
        return table["req_to_token"][int(table["req_indices"][request])], 1
    if "block_table" in table:
        return table["block_table"][request], size
    return table["page_indices"][int(table["kv_indptr"][request]) :], size


def rows_of(case, requests):
    bounds = bounds_of(case.q_lens).tolist()
    return [row for request in requests for row in range(bounds[request], bounds[request + 1])]


@each("form", FORMS)
def test_a_case_holds_the_tree_that_it_describes(form):
    call = build(NESTED.but(**form), "cpu")
    rows = [entries_of(call, request) for request in NESTED.shared[0].members]
    keys = 0, 1023, 1024, 2047, 2048, 2575, 2576
    assert [len({int(row[key // size]) for row, size in rows}) for key in keys] == [1, 1, 2, 2, 4, 4, 24]


@each("case", SHAPES)
def test_shapes(backend, case):
    check(case, backend, "direct")


@pytest.mark.parametrize("head_size", [72, 128])
@pytest.mark.parametrize("count", [24, 96, 288])
@on_gpus
def test_the_merge_at_each_width_of_task(backend, count, head_size):
    check(tree((1, 1024), count=count, head_size=head_size, q_heads=32, kv_heads=4), backend, "direct")


@each("options", OPTIONS)
def test_options(backend, options):
    check(DRAFTS.but(**options), backend, "direct")


@each("memory", MEMORY)
def test_tables_and_layouts(backend, memory):
    check(tree((1, 1056), (2, 1056), q_lens=(1, 3), others=[(70, 90)], **memory), backend, "direct")


@each("form", FORMS)
def test_the_gather_path(backend, form):
    check(DRAFTS.but(**form), backend, "gather")


def test_a_tree_nine_levels_deep(backend):
    """One member leaves at each level, so that even the deepest is worth sharing."""
    order = random.Random(0).sample(range(16), 16)
    shared = [Shared(order[level:], 1024 + 640 * level) for level in range(9)]
    requests = [(2, 1100 + 640 * min(order.index(request), 8)) for request in range(16)]
    check(Case(requests, shared=shared, sink_logits=True, softcap=2.0), backend, "direct")


def test_the_sink_counts_once(backend):
    """It weighs as much as all the keys."""
    call = build(NESTED.but(sink_logits=True, softcap=2.0), backend.device)
    call.options["sink_logits"].fill_(8)
    check_call(call, backend, "direct")


@each("form", FORMS)
@pytest.mark.parametrize(("odd", "key"), [(0, 1200), (5, 1200), (11, 16), (5, 2032)])
@on_gpus
def test_rows_that_differ_in_one_middle_page(backend, form, odd, key):
    """Its keys are made the heaviest, so that the wrong page is far from the right one."""
    rest = [request for request in range(12) if request != odd]
    shared = [Shared(rest, 2048), Shared(range(12), key), Shared(range(12), 2048, key + 16)]
    call = build(tree((1, 2048), **form).but(shared=shared), backend.device)
    (row, size), (other, _) = entries_of(call, odd), entries_of(call, rest[0])
    span = slice(key // size, (key + 16) // size)
    assert int((row[: 2048 // size] != other[: 2048 // size]).sum()) == 16 // size
    call.k_cache[torch.cat([row[span], other[span]])] *= 4
    call.largest_product *= 4
    check_call(call, backend, "direct")


def test_rows_that_differ_in_one_token(backend):
    call = build(ONE.but(**FORMS["token_table"]), backend.device)
    row, _ = entries_of(call, 5)
    call.k_cache[row[1100]] = call.q[5, ::2]  # the heaviest key by far, which it now sees twice
    row[1203] = row[1100]
    call.largest_product *= 2
    check_call(call, backend, "direct")


@each("form", FORMS)
@pytest.mark.parametrize("first", [(1, 1700), (1, 1100), (9, 1540)], ids=str)
@on_gpus
def test_requests_that_end_inside_the_common_pages(backend, form, first):
    """Their tables go on as the others' do, and some have queries among the common keys."""
    inside = [(1, 1535), (1, 1536), (4, 1536), (4, 1538), (20, 1030), (1, 600), (1, 1), (2, 0), (30, 20)]
    case = Case([first, *[(1, 1600), (3, 1800)] * 4, *inside], shared=[Shared(range(18), PREFIX)], **form)
    call = build(case, backend.device)
    if case.form != "page_list":
        common, size = entries_of(call, 2)
        for request in range(18):
            entries_of(call, request)[0][: PREFIX // size] = common[: PREFIX // size].clone()
    check_call(call, backend, "direct")


def test_requests_that_are_the_same_throughout(backend):
    check(Case([(3, 2048)] * 12, shared=[Shared(range(12), 2048)]), backend, "direct")


@each("form", FORMS)
@pytest.mark.parametrize(
    ("requests", "key"),
    [
        ([5], PREFIX),
        ([0], PREFIX),
        ([5], 1200),
        ([0], 1200),
        ([0], 0),
        (range(0, 12, 2), 1200),
        (range(12), 1200),
    ],
    ids=["own", "the_first's_own", "shared", "the_first's_shared", "the_very_first", "half", "all"],
)
@on_gpus
def test_a_bad_entry_harms_only_the_requests_that_hold_it(backend, form, requests, key, monkeypatch):
    monkeypatch.delenv("PAGEFILL_CHECK", raising=False)
    case = DRAFTS.but(requests=[*DRAFTS.requests, (2, 700)], **form)
    for bad in (-1, 2**30):
        call = build(case, backend.device)
        expected = None if backend.name == "cpu" else call.expected()
        for request in requests:
            row, size = entries_of(call, request)
            row[key // size] = bad
        if backend.name == "cpu":
            with pytest.raises(PagefillError, match=f"is {bad}, in request {requests[0]}"):
                call.run(backend, "direct")
        else:
            assert_only_nan(call, backend, expected, rows_of(case, requests))


@pytest.mark.parametrize("name", ["not_causal", "all_fp8"])
@pytest.mark.parametrize("row", [0, 20])
def test_a_nan_query_harms_only_its_own_row(backend, name, row):
    case = DRAFTS.but(**OPTIONS[name])
    skip_unless_taken(case, backend)
    call = build(case, backend.device)
    expected = call.expected()
    call.q[row, 1] = torch.full((case.head_size,), torch.nan).to(call.q)
    assert_only_nan(call, backend, expected, (row, 1))


@each("form", FORMS)
@on_gpus
def test_sharing_can_be_turned_off(backend, form):
    """A GPU adds the shared keys in another order, which is how this sees that it shares at all."""
    case = tree((1, 4096), count=32, **form)
    on, off = (check(case.but(share_prefixes=share), backend, "direct")[1] for share in (True, False))
    assert not torch.equal(on, off)


def test_runs_repeat_bit_for_bit(backend):
    call = build(NESTED, backend.device)
    first, batch = call.run(backend, "direct"), call.batch()
    for _ in range(3):
        assert all(map(torch.equal, call.run(backend, "direct", batch), first))


def test_invariant_bits_are_those_of_a_request_alone(backend):
    call = build(DRAFTS.but(invariant=True), backend.device)
    together = check_call(call, backend, "direct")
    call.table["kv_lens"][1:] = 0
    rows = rows_of(DRAFTS, [0])
    assert all(
        torch.equal(a[rows], b[rows]) for a, b in zip(call.run(backend, "direct"), together, strict=True)
    )


def test_one_graph_replays_batches_that_share_differently(backend):
    cases = [
        tree(count=24),
        tree((1, 2048), count=24, q_lens=(1, 4)),
        tree((3, 1024), count=21, others=[(40, 90)], seed=1),
        tree((1, 48), count=9),
        tree((1, 1024), (2, 1024), count=24, q_lens=(2,), seed=2),
    ]
    # The same pool, rows of q and table, with idle requests at the end.
    call = build(Case([(4, 2400)] * 24, poison=0.5), backend.device)
    replay = captured(lambda: call.run(backend, "direct"), backend.device)
    for case in cases * (1 if backend.name == "cpu" else 2):
        table = build(case.but(requests=[*case.requests, *[(0, 0)] * (24 - len(case.requests))]), "cpu").table
        call.table["block_table"].fill_(-1)[:, : table["block_table"].shape[1]] = table["block_table"]
        for name in ("cu_seqlens_q", "kv_lens"):
            call.table[name].copy_(table[name])
        call.assert_right(*replay())
