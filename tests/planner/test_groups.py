"""Plans of batches that share prefixes: each row gets each of its keys once, and the sharing is found."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch

from pagefill.planner.layout import lay_out
from pagefill.planner.plan_format import WHOLE, Listed, row_merge_rows, words
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.masking import describe_masking
from pagefill.spec.table import Table
from plan_cases import bounds
from plans import header, make_plan, merges, records

PAGE = 16


def scheduler(rule="none", **fields):
    masking = describe_masking(True, None, 0, rule)
    return Scheduler(2, 4, 128, 128, 16, 10**6, PAGE, masking, True, True, 4096)._replace(**fields)


def tree_rows(paths):
    """Each path is a list of (name, keys). Equal beginnings of paths have equal pages."""
    pages, rows = {}, []
    for path in paths:
        names = [(*path[: n + 1], i) for n, (_, keys) in enumerate(path) for i in range(keys // PAGE)]
        rows.append([pages.setdefault(name, len(pages)) for name in names])
    return rows


def table_of(rows, q_lens, form="block_table", rule="none"):
    cu_q, kv_lens = torch.tensor(bounds(q_lens)), torch.tensor([len(row) * PAGE for row in rows])
    padded = torch.tensor([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])
    if form == "page_list":
        flat = torch.tensor([page for row in rows for page in row], dtype=torch.int32)
        table = Table(form, cu_q, flat, torch.tensor(bounds(map(len, rows))))
    elif form == "token_table":
        slots = (padded[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)
        table = Table(form, cu_q, slots.flip(0), torch.arange(len(rows)).flip(0), kv_lens, run=PAGE)
    else:
        table = Table(form, cu_q, padded, None, kv_lens)
    if rule == "tree_mask":
        trees = torch.cat([torch.ones(n, n).tril().bool().flatten() for n in q_lens])
        table = table._replace(rule=rule, rule_data=trees)
    return table


def judge(rows, q_lens, form="block_table", rule="none", **fields):
    """Runs the plan on the names of key tiles. Returns its steps in all, and the flagged tokens."""
    planner, table, tokens = scheduler(rule, **fields), table_of(rows, q_lens, form, rule), sum(q_lens)
    plan, group, width = make_plan(planner, table, tokens), planner.group, planner.tile_keys
    head, entries = header(plan), table.entries.flatten().tolist()
    per_entry = table.keys_per_entry(PAGE)

    def tile_name(base, kv_len, tile):
        keys = range(tile * width, min(tile * width + width, kv_len), PAGE)
        return tile, *(entries[base + key // per_entry] * per_entry // PAGE for key in keys)

    results, partials, flagged = {}, {}, set()
    for record in records(plan):
        steps = range(record.first_step, record.first_step + record.steps)
        assert not record.members or record.unmasked_start <= steps[0] <= steps[-1] < record.unmasked_stop
        if record.members:  # requests with no tokens may count too
            listed = plan[head.listed_at + (record.q_start + np.arange(record.q_len)) * words(Listed)]
            assert 0 <= record.members - np.isin(listed, bounds(q_lens)).sum() <= q_lens.count(0)
        for offset in range(min(record.q_len * group - record.first_row, planner.tile_rows)):
            token, q_head = divmod(record.q_start * group + record.first_row + offset, group)
            token = int(plan[head.listed_at + token * words(Listed)]) if record.members else token
            flagged |= {token} if record.flagged else set()
            store, key = (results, (token, q_head))
            if record.partial != WHOLE:
                store, key = partials, record.partial + offset
            assert key not in store
            store[key] = (token, q_head), [tile_name(record.base, record.kv_len, step) for step in steps]
    assert max(partials, default=0) < max(lay_out(planner, table, tokens).partial_rows, 1)
    assert bool(head.partial_rows) == bool(partials)

    for number, merge in enumerate(merges(plan)):
        is_tile = number < head.merges
        most = head.merge_rows if is_tile else row_merge_rows(group, planner.tile_rows)
        for offset in range(min(merge.q_len * group - merge.first_row, most)):
            row = divmod(merge.q_start * group + merge.first_row + offset, group)
            parts = np.arange(merge.first_part, merge.first_part + merge.parts)
            sources = parts * planner.tile_rows if is_tile else plan[head.sources_at + parts]
            found = [partials.pop(source + offset) for source in sources]
            assert row not in results and all(owner == row for owner, _ in found)
            results[row] = row, [name for _, names in found for name in names]
    assert not partials and len(results) == tokens * group

    for row, q_start, q_len in zip(rows, bounds(q_lens), q_lens, strict=False):
        names = [(t, *row[t * width // PAGE :][: width // PAGE]) for t in range(-(-len(row) * PAGE // width))]
        for token in set(range(q_start, q_start + q_len)) - flagged:
            needed = -(-(len(row) * PAGE - (q_start + q_len - 1 - token)) // width)
            for q_head in range(group):
                got = sorted(results[token, q_head][1])
                assert len(got) >= needed and got == names[: len(got)]
    return sum(record.steps for record in records(plan)), flagged


def forks(prefix, count, own=128):
    return [[*prefix, (n, own)] for n in range(count)]


@pytest.mark.parametrize("rule", ["none", "tree_mask"])
@pytest.mark.parametrize("form", ["block_table", "page_list", "token_table"])
def test_a_tree_in_any_order_is_read_once(form, rule):
    paths = [path for n in range(2) for path in forks([("root", 512), (n, 1024)], 4)] + forks([], 2, 1024)
    random.Random(0).shuffle(paths)
    assert judge(tree_rows(paths), [2] * 10, form, rule) == (4 + 2 * 8 + 8 + 2 * 8, set())


@pytest.mark.parametrize(("seed", "group"), list(enumerate([1, 4, 7, 6, 4, 40])))
def test_random_trees(seed, group):
    rng, paths = random.Random(seed), defaultdict(list)
    for b in range(rng.choice([2, 9, 24])):
        parent = paths[rng.randrange(b)] if b else []
        paths[b] = [*parent[: rng.randint(0, 4)], (b, PAGE * rng.randint(3, rng.choice([40, 150, 700])))]
    shape = {
        "group": group,
        "tile_rows": rng.choice([64, 192]),
        "tile_keys": rng.choice([80, 128]),
    }
    q_lens = [rng.choice([0, 1, 1, 4, 9, 40]) for _ in paths]
    judge(tree_rows(paths.values()), q_lens, workers=rng.choice([5, 132]), **shape)


def test_more_requests_and_rows_than_the_planner_takes_at_a_time():
    """The last group's members all come late, and the first request differs from its mates on the way."""
    paths = forks([("a", 1024)], 160) + forks([("b", 512)], 96)
    random.Random(0).shuffle(paths)
    rows = tree_rows(forks([("a", 1024)], 1) + paths + forks([("c", 2560)], 32))
    rows[0][10] = 99_999
    assert judge(rows, [1] * 289) == (5 * 8 + 3 * 4 + 20 + 288 + 9, set())


def test_a_long_prefix_is_both_shared_and_split():
    assert judge(tree_rows(forks([("root", 128 * 90)], 3)), [1] * 3) == (93, set())


@pytest.mark.parametrize("odd_one", [0, 3])
def test_one_page_that_differs_costs_the_others_nothing(odd_one):
    rows = tree_rows(forks([("root", 2048)], 6))
    rows[odd_one][10] = 99_999
    assert judge(rows, [1] * 6) == (16 + 5 + 17, set())


def test_a_request_that_ends_inside_the_common_pages():
    rows = tree_rows(forks([("root", 2048)], 4))
    assert judge([*rows, rows[0][:70]], [1] * 5) == (16 + 4 + 9, set())


def test_a_bad_entry_of_the_leader_harms_it_alone():
    rows = tree_rows(forks([("root", 1024)], 4))
    rows[0][-1] = -5
    assert judge(rows, [1] * 4) == (8 + 4, {0})


def test_a_short_prefix_is_not_shared():
    assert judge(tree_rows(forks([("root", 384)], 8, 640)), [1] * 8) == (8 * 8, set())


def test_groups_that_find_no_room_are_not_shared():
    rows = tree_rows(forks([("a", 1024)], 4) + forks([("b", 1024)], 4))
    assert judge(rows, [1] * 8, max_shared_tokens=15) == (8 + 4 + 4 * 9, set())
