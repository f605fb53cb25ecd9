"""The queue, simulated in steps, keeps 132 workers busy to the end. Run with -s to see the figures."""

import random

import pytest
import torch

from pagefill.planner.scheduler import Scheduler
from pagefill.planner.stages.balance import COST
from pagefill.spec.table import Table
from plan_cases import CAUSAL, bounds
from plans import header, make_plan, makespan, merges, records, row_tiles

_rng = random.Random(0)
# name: ([(new tokens, all tokens)], query heads, KV heads)
BALANCED = {
    "long-128k": ([(8192, 131072)], 4, 1),
    "long-256k": ([(8192, 262144)], 4, 1),
    "fresh": ([(8192, 8192)] * 2, 32, 8),
    "chunk": ([(2048, 32768)], 32, 8),
    "token-pages": ([(2048, 16384)] * 4, 32, 8),
    "hybrid-pages": ([(4096, 40960)], 28, 4),
    "many-short": ([(n, n) for n in (_rng.randint(50, 1000) for _ in range(64))], 32, 8),
    "mixed": ([(2048, 16384)] + [(1, _rng.randint(2048, 16384)) for _ in range(63)], 32, 8),
    "verify": ([(4, 32768)] * 32, 32, 8),
}
# What cutting costs however well it is done: a worker's few extra items, and the merge.
CUTTING = 4 * COST.ITEM + COST.MERGE


def planned(lengths, q_heads, heads, split=True, has_decode_queue=False, rows=128):
    scheduler = Scheduler(heads, q_heads // heads, rows, 128, 132, 2**40, 1, CAUSAL, split, has_decode_queue)
    cu_q, cu_k = (torch.tensor(bounds(side)) for side in zip(*lengths, strict=True))
    plan = make_plan(scheduler, Table("varlen", cu_q, starts=cu_k), int(cu_q[-1]))
    row_tiles(scheduler, plan)
    return plan, *makespan(scheduler, plan)


@pytest.mark.parametrize("name", BALANCED)
def test_plenty_of_work_is_balanced_whole(name):
    plan, finish, mean = planned(*BALANCED[name])
    print(f"{name}: {finish / mean:.3f}")
    assert finish <= 1.04 * mean
    assert not merges(plan)


@pytest.mark.parametrize("split", [True, False])
def test_decodes_run_beside_a_prefill(split):
    plan, finish, mean = planned(*BALANCED["mixed"], split=split, has_decode_queue=True)
    print(f"mixed, with a decode queue: {finish / mean:.3f}")
    listed = records(plan)
    main, side = listed[: -header(plan).decode_records], listed[-header(plan).decode_records :]
    assert {record.q_len for record in main} == {2048}
    assert [record.q_len for record in side] == [1] * 63
    assert [record.steps for record in side] == sorted((record.steps for record in side), reverse=True)
    share = sum(record.steps for record in side) / sum(record.steps for record in listed)
    assert 0.8 * share <= header(plan).decode_workers / 132 <= share
    assert finish <= 1.1 * mean


def test_a_decode_that_needs_cutting_stays_in_the_main_queue():
    lengths, *heads = BALANCED["mixed"]
    plan, finish, mean = planned([*lengths, (1, 500_000)], *heads, has_decode_queue=True)
    assert header(plan).decode_records == 63
    assert sum(record.kv_len == 500_000 for record in records(plan)) > 1
    assert finish <= 1.1 * mean


@pytest.mark.parametrize("name", ["chunk", "many-short", "verify"])
def test_work_of_one_kind_has_no_decode_queue(name):
    plan, _, _ = planned(*BALANCED[name], has_decode_queue=True)
    assert header(plan).decode_records == header(plan).decode_workers == 0


@pytest.mark.parametrize("name", ["fresh", "chunk", "token-pages", "many-short"])
def test_prefills_go_head_by_head(name):
    plan, _, _ = planned(*BALANCED[name])
    assert header(plan).by_head == header(plan).records


@pytest.mark.parametrize("lengths", [[(8192, 8192)], [(300, 16384)] * 8], ids=["fresh", "few-tiles"])
def test_with_many_heads_and_no_groups_a_request_goes_head_by_head(lengths):
    plan, finish, mean = planned(lengths, 128, 128)
    assert header(plan).by_head == header(plan).records
    assert finish <= 1.04 * mean


def test_with_many_heads_a_short_prompt_does_too_though_it_ends_less_evenly():
    plan, finish, mean = planned([(2048, 2048)], 128, 128)
    assert header(plan).by_head == header(plan).records
    assert finish <= (1 + 1 / 8) * mean


@pytest.mark.parametrize("has_decode_queue", [False, True])
def test_requests_of_two_row_tiles_go_head_by_head_only_beside_a_decode_queue(has_decode_queue):
    lengths = [(64, 8192)] * 10 + [(1, 1500)] * 60
    plan, _, _ = planned(lengths, 32, 8, split=False, has_decode_queue=has_decode_queue)
    assert header(plan).by_head == 20 * has_decode_queue


def test_decodes_and_records_that_are_cut_do_not_go_head_by_head():
    assert header(planned(*BALANCED["verify"])[0]).by_head == 0
    plan, finish, mean = planned([(1100, 100_000)], 32, 8)
    assert 0 < header(plan).by_head <= min(n for n, record in enumerate(records(plan)) if record.partial >= 0)
    assert finish <= 1.04 * mean


def test_pieces_fit_gaps_that_are_nearly_equal():
    _, finish, mean = planned(*BALANCED["long-128k"], rows=192)
    assert finish <= 1.03 * mean


def test_a_cache_hit_becomes_one_wave():
    plan, finish, mean = planned([(64, 131072)], 4, 1)
    print(f"cache-hit: {finish / mean:.3f}")
    assert 120 <= len(records(plan)) <= 132
    assert finish <= mean + COST.ITEM + COST.MERGE + 1


def test_whole_records_go_longest_first_and_equals_keep_their_order():
    plan, _, _ = planned([(100, 300), (1, 90_000), (200, 5000), (3, 5000), (70, 70)], 32, 8, split=False)
    order = [(-record.steps, record.q_start, record.first_row) for record in records(plan)]
    assert order == sorted(order)
    assert not merges(plan)


@pytest.mark.parametrize(
    ("heads", "count"), [(1, 70), (1, 106), (1, 133), (1, 200), (8, 14), (8, 20), (40, 5)]
)
def test_a_ragged_last_wave_is_levelled(heads, count):
    _, finish, mean = planned([(1, 262144)] * count, heads, heads)
    assert finish <= 1.06 * mean


@pytest.mark.parametrize("seed", range(16))
def test_serving_mixes(seed):
    rng = random.Random(seed)
    prompts = [int(2 ** rng.uniform(4, 12)) for _ in range(rng.randint(0, 3))]
    lengths = [(new, new + rng.choice([0, int(2 ** rng.uniform(8, 17))])) for new in prompts]
    lengths += [(rng.choice([1, 4]), int(2 ** rng.uniform(8, 17))) for _ in range(rng.choice([1, 16, 200]))]
    heads = rng.choice([1, 2, 4, 8])
    _, finish, mean = planned(lengths, heads * rng.choice([1, 4, 8]), heads)
    assert finish <= 1.05 * mean + CUTTING
