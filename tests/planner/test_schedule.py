"""Plans of sound batches cover what is seen, once, and little else."""

import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import triton_support
from pagefill import PagefillError
from pagefill.jit.triton_kernel import Variant
from pagefill.planner.scheduler import Scheduler
from pagefill.spec.masking import describe_masking
from pagefill.spec.table import Table
from plan_cases import CAUSAL, FORMS, RULES, check_case, draw_case
from plans import header, make_plan, records

SCHEDULER = Scheduler(8, 4, 128, 128, 132, 2**40, 1, CAUSAL, True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", FORMS)
def test_random_batches(form, rule):
    for seed in range(4 if rule == "none" else 2):
        check_case(draw_case(random.Random(f"{form} {rule} {seed}"), form, rule))


@pytest.mark.parametrize("rule", RULES)
def test_plans_repeat_word_for_word(rule):
    case = draw_case(random.Random(1), "page_list", rule, [(5, 900), (2, 70)], split=True, tile_keys=32)
    first, second = check_case(case), check_case(case)
    assert records(first) == records(second) and bytes(header(first)) == bytes(header(second))


def test_more_requests_and_records_than_a_program_takes_at_once():
    rng = random.Random(2)
    lengths = [(rng.choice([0, 2, 2, 3]), rng.randint(0, 40)) for _ in range(1100)]
    case = draw_case(rng, "varlen", "none", lengths, group=128, tile_rows=64, workers=5)
    case.tokens += 300
    assert len(records(check_case(case))) > 4096


def unmasked_keys(rule, block, lengths, window=None, sinks=0):
    masking = describe_masking(True, window, sinks, rule)
    shape = {"group": 1, "tile_rows": 64, "tile_keys": 48, "split": False, "masking": masking}
    case = draw_case(random.Random(3), "varlen", rule, [lengths], blocks=[block], **shape)
    record = records(check_case(case))[0]
    return record.unmasked_start * 48, record.unmasked_stop * 48


def test_only_tiles_on_an_edge_need_a_mask():
    assert unmasked_keys("none", None, (8, 1000)) == (0, 960)
    assert unmasked_keys("none", None, (8, 1000), (300, 0), 4) == (720, 960)
    assert unmasked_keys("none", None, (8, 1000), (300, 0), 700) == (0, 960)
    assert unmasked_keys("key_ranges", np.array([[90, 500], [100, 600]]), (2, 1000)) == (144, 480)
    assert unmasked_keys("tree_mask", np.eye(8, dtype=bool), (8, 1000)) == (0, 960)
    assert unmasked_keys("tree_mask", np.eye(8, dtype=bool), (8, 1000), (300, -1)) == (720, 960)
    assert unmasked_keys("mask", np.tri(4, 9000, 8000, dtype=bool), (4, 9000)) == (0, 7968)


def test_a_tree_deeper_than_its_keys():
    masking = describe_masking(False, (1, 0), 0, "tree_mask")
    tree = np.random.default_rng(0).random((40, 40)) < 0.5
    check_case(
        draw_case(random.Random(4), "block_table", "tree_mask", [(40, 19)], blocks=[tree], masking=masking)
    )


def test_a_base_needs_more_than_32_bits():
    start, length = 2**33 + 2**31 + 5, 2**30 - 1
    table = Table("varlen", torch.tensor([0, 1]), starts=torch.tensor([start, start + length]))
    parts = records(make_plan(SCHEDULER, table, 1))
    assert {(record.base, record.seen_stop) for record in parts} == {(start, length)}
    assert sum(record.steps for record in parts) == 2**23


def test_rows_beyond_32_bits_are_refused():
    table = Table("varlen", torch.tensor([0]), starts=torch.tensor([0]))
    with pytest.raises(PagefillError, match="batch"):
        SCHEDULER.prepare(table, 2**29)(table, None)


def test_size_does_not_branch_on_shapes():
    shapes = ShapeEnv()
    tokens, requests, flags = (shapes.create_unbacked_symint() for _ in range(3))
    with FakeTensorMode(shape_env=shapes):
        table = Table("varlen", torch.empty(requests), rule="mask", rule_data=torch.empty(flags))
        assert len(SCHEDULER.size(table, tokens).node.expr.free_symbols) == 3
    assert not shapes.guards


def test_a_scheduler_needs_no_triton():
    program = "import sys, pagefill.planner.scheduler; sys.exit('triton.language' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, env={"PYTHONPATH": ":".join(sys.path)})


def test_an_ordinary_batch_is_one_launch():
    with mock.patch.object(Variant, "__call__") as launch:
        for form in FORMS:
            case = draw_case(random.Random(0), form, "none", [(1, 900), (70, 70)], group=4)
            case.scheduler.prepare(case.table, case.tokens)(case.table, case.packing)
    assert launch.call_count == len(FORMS)


def test_a_few_builds_serve_every_batch():
    launched = set()
    with mock.patch.object(Variant, "__call__", lambda variant, *_: launched.add(variant)):
        for seed in range(48):
            rng = random.Random(seed)
            case = draw_case(rng, FORMS[seed % 4], RULES[seed // 4 % 4], workers=132)
            case.scheduler.prepare(case.table, case.tokens)(case.table, case.packing)
    assert len({variant.function for variant in launched}) == 3
    assert len(launched) <= 8


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_the_fullest_planner_compiles(chip):
    case = draw_case(random.Random(0), "token_table", "tree_mask", [(3, 70), (2, 9)], run=16, workers=132)
    with triton_support.compiled(chip) as built:
        case.scheduler.prepare(case.table, case.tokens)(case.table, case.packing)
    assert {kernel.name for kernel in built} == {"plan_batch", "describe_row_masks", "pack_bits"}
