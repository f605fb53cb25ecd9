"""A bad table flags the requests that it concerns, and no others. `make_plan` watches every address."""

import random

import numpy as np
import pytest
import torch

from pagefill.spec.masking import describe_masking
from pagefill.spec.table import Table
from plan_cases import CAUSAL, RULES, check_case, draw_case
from plans import make_plan, records, row_masks

LENGTHS = [(2, 40), (3, 50), (1, 33)]
WRAPS = 2**32  # nothing, if cut to 32 bits
EXTREMES = [-(2**63), 2**63 - 1]


def sound_case(form, rule="none", lengths=LENGTHS, **fields):
    masking = describe_masking(True, None, 0, rule)
    defaults = {"masking": masking, "page_size": 16, "group": 4, "workers": 5, "packed": False, "run": 1}
    return draw_case(random.Random(0), form, rule, lengths, dtype=torch.int64, **defaults | fields)


def check_each(case, tensor, index, values, flagged):
    before = tensor[index].item()
    for value in values:
        tensor[index] = value
        check_case(case, flagged)
    tensor[index] = before


@pytest.mark.parametrize("rule", ["none", "mask"])
@pytest.mark.parametrize(
    ("index", "value"), [(0, 1), (0, -1), (1, 6), (2, WRAPS + 5), (3, 99), (3, -(2**63))]
)
def test_bad_query_bounds_flag_every_row(index, value, rule):
    case = sound_case("block_table", rule, group=24, tile_rows=64)
    case.table.cu_seqlens_q[index] = value
    plan = make_plan(case.scheduler, case.table, 9)
    found = [(r.q_start, r.q_len, r.first_row, r.kv_len, r.steps, r.flagged) for r in records(plan)]
    assert found == [(0, 9, row, 0, 1, 1) for row in range(0, 9 * 24, 64)]
    assert rule == "none" or not any(any(vars(row_mask).values()) for row_mask in row_masks(plan, 9))


@pytest.mark.parametrize("form", ["block_table", "token_table"])
def test_lengths(form):
    case = sound_case(form)
    room = case.table.entries.shape[1] * (16 if form == "block_table" else 1)
    check_each(case, case.table.kv_lens, 1, [-1, room + 1, WRAPS + 50, *EXTREMES], [1])


def test_a_length_of_2_to_the_30():
    table = Table("varlen", torch.tensor([0, 1]), starts=torch.tensor([0, 2**30]))
    scheduler = sound_case("varlen", pages=2**31).scheduler
    assert [record.flagged for record in records(make_plan(scheduler, table, 1))] == [1]


def test_request_indices():
    case = sound_case("token_table")
    check_each(case, case.table.starts, 1, [-1, len(case.table.entries), WRAPS, *EXTREMES], [1])


@pytest.mark.parametrize("form", ["page_list", "varlen"])
def test_spans(form):
    case = sound_case(form)
    starts = case.table.starts
    limit = case.scheduler.pages * 16 if form == "varlen" else len(case.table.entries)
    check_each(case, starts, 0, [-1, starts[1].item() + 1, *EXTREMES], [0])
    check_each(case, starts, 3, [limit + 1, starts[3].item() + WRAPS], [2])
    check_each(case, starts, 1, EXTREMES, [0, 1])


def test_lengths_of_a_page_list():
    case = sound_case("page_list")
    cu_q, starts, lens = case.table.cu_seqlens_q, torch.tensor([0, 3, 7, 10]), torch.tensor([40, 50, 33])
    for request, start in zip(case.requests, [0, 3, 7], strict=True):
        request.base = start
    case.table = Table("page_list", cu_q, torch.arange(10), starts, lens)
    check_each(case, lens, 1, [65], [1])
    case.table = Table("page_list", cu_q, torch.arange(10), starts, last_page_lens=lens % 16)
    check_each(case, case.table.last_page_lens, 1, [0, 17, WRAPS + 2, *EXTREMES], [1])


def test_packing():
    case = sound_case("block_table", packed=True)
    starts = case.packing.starts
    check_each(case, starts, 0, [-1, starts[1].item() - 39, *EXTREMES], [0])
    check_each(case, starts, 3, [starts[2].item() + 32], [2])
    case.packing = case.packing._replace(capacity=starts[2].item() + 32)
    check_case(case, [2])


@pytest.mark.parametrize(("rule", "needed"), [("mask", 263), ("tree_mask", 14), ("key_ranges", 6)])
def test_a_rule_that_is_too_short(rule, needed):
    case = sound_case("varlen", rule)
    for length, flagged in [(needed, []), (needed - 1, [2]), (0, [0, 1, 2])]:
        case.table = case.table._replace(rule_data=case.table.rule_data[:length])
        check_case(case, flagged)


def test_a_bad_length_hides_where_later_blocks_of_a_mask_start():
    case = sound_case("block_table", "mask")
    check_each(case, case.table.kv_lens, 1, [-1, 2**62], [1, 2])


def test_key_ranges_are_clipped_and_do_not_wrap():
    ranges = np.array([EXTREMES, [WRAPS, WRAPS + 9], [-WRAPS + 5, 3]])
    check_case(sound_case("varlen", "key_ranges", [(3, 50)], blocks=[ranges]))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", ["block_table", "page_list", "token_table"])
def test_any_seen_entry_outside_the_pool(form, rule):
    rng = random.Random(f"{form} {rule}")
    masking = describe_masking(True, (400, 9), 20, rule)
    ranges = [np.array(rows) for rows in ([[0, 9]], [[3, 9], [7, 2000], [0, 0], [2100, 2200]], [[0, 9]])]
    blocks = ranges if rule == "key_ranges" else None
    case = sound_case(form, rule, [(1, 9), (4, 2300), (1, 9)], blocks=blocks, masking=masking, page_size=2)
    size = 1 if form == "token_table" else 2
    entries, row = case.table.entries, 1 if form == "block_table" else int(case.table.starts[1])
    entries = entries[row:] if form == "page_list" else entries[row]
    seen = np.flatnonzero(case.requests[1].seen.any(0)) // size
    check_each(case, entries, seen[0], [-1], [1])
    check_each(case, entries, seen[-1], [case.scheduler.pages * 2 // size], [1])
    check_each(case, entries, rng.choice(seen), [WRAPS], [1])


def test_a_bad_entry_far_into_a_long_request():
    case = sound_case("token_table", lengths=[(1, 9), (1, 60_000)], masking=CAUSAL, split=False)
    check_each(case, case.table.entries, (case.table.starts[1], 59_999), [-1], [1])


@pytest.mark.parametrize("run", [2, 12, 300])
def test_broken_runs(run):
    case = sound_case("token_table", lengths=[(1, 9), (1, 3 * run + 1)], run=run)
    entries = case.table.entries[case.table.starts[1]]
    check_each(case, entries, 2 * run - 1, [entries[2 * run - 1].item() + run], [1])
    check_each(case, entries, 3 * run, [entries[3 * run].item() + 1], [1])
    entries[run : 2 * run] += 1
    check_case(case, [1])


@pytest.mark.parametrize("rule", ["none", "mask"])
def test_seen_keys_of_a_run_must_agree_across_unseen_ones(rule):
    masking = describe_masking(True, (3, -1), 2, rule)
    case = sound_case(
        "token_table", rule, [(1, 16)], blocks=[np.ones((1, 16), bool)], masking=masking, run=16
    )
    check_case(case)
    case.table.entries[case.table.starts[0], :2] += 16
    check_case(case, [0])
