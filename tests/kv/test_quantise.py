"""The two plans of `mixed_precision` take each key once, and its quantised copy stands for those keys."""

import numpy as np
import pytest
import torch

import triton_support
from cases import Case, build, draw
from pagefill.kv import quantise
from pagefill.planner.scheduler import Scheduler
from pagefill.runtime.memo import checked
from pagefill.runtime.mixed_kernel import MixedPlanner
from pagefill.spec.mixed_precision import BLOCK_KEYS, FIRST_KEYS, NEAREST_KEYS, Costs
from pagefill.spec.options import DEFAULTS
from pagefill.spec.problem import Operands
from plans import records

CASE = Case(requests=((1, 5000), (300, 4400), (0, 9), (40, 40), (293, 4300)), q_heads=7, kv_heads=1)


@pytest.fixture(autouse=True)
def low_costs(monkeypatch):
    monkeypatch.setattr("pagefill.spec.mixed_precision.COSTS", Costs(1024, 2048))


def planned(call, near_tile, distant_rows):
    table = call.batch()._table
    problem = checked(call.q, call.k_cache, call.v_cache, table, DEFAULTS, None).setting.problem
    near, distant = (
        Scheduler(1, 7, *tile, 12, problem.cache.pages, problem.cache.page_size, problem.masking, True, True)
        for tile in (near_tile, (distant_rows, BLOCK_KEYS))
    )
    with triton_support.running():
        return problem, table, MixedPlanner(near, distant, problem).prepare(table, len(call.q))(table, None)


@pytest.mark.parametrize(("near_tile", "distant_rows"), [((128, 128), 192), ((128, 80), 128)])
def test_each_key_is_taken_once(near_tile, distant_rows):
    *_, plan = planned(build(CASE, triton_support.DEVICE), near_tile, distant_rows)
    division, near, _ = vars(plan)["_pagefill"]
    parts = np.split(plan.cpu().numpy(), [near.layout.size])
    taken = np.zeros((2, sum(CASE.q_lens) * 7, 5120 + 128), int)
    for counts, part, (rows, keys) in zip(taken, parts, (near_tile, (distant_rows, BLOCK_KEYS)), strict=True):
        for record in records(part):
            first = record.q_start * 7
            own = slice(first + record.first_row, first + min(record.first_row + rows, record.q_len * 7))
            for step in range(record.first_step, record.first_step + record.steps):
                start = (step + record.gap * (step >= record.sink_steps)) * keys
                start += division.first_key * (part is parts[1])
                counts[own, start : start + keys] += 1

    positions = np.concatenate([np.arange(kv - q, kv) for q, kv in CASE.requests]).repeat(7)[:, None]
    key = np.arange(taken.shape[2])
    assert (taken.sum(0) == 1)[key <= positions].all()
    assert not taken[1][(key < FIRST_KEYS) | (key > positions - NEAREST_KEYS)].any()
    is_long = np.repeat([q > 290 for q in CASE.q_lens], np.array(CASE.q_lens) * 7)
    assert (taken[1].sum(1) > 2000).tolist() == is_long.tolist() and not taken[1][~is_long].any()


@pytest.mark.parametrize(("decodes", "quantises"), [(4, True), (5, False)])
def test_beside_a_quarter_of_decodes_nothing_is_distant(decodes, quantises):
    case = CASE.but(requests=((300, 4400), *[(1, 5000)] * decodes))
    *_, plan = planned(build(case, triton_support.DEVICE), (128, 128), 192)
    distant = plan.cpu().numpy()[vars(plan)["_pagefill"].near.layout.size :]
    assert bool(records(distant)) == quantises


@pytest.mark.parametrize("layout", ["padded", "vectorized"])
def test_the_copy_gives_the_scores_and_values(layout):
    case = CASE.but(layout=layout)
    data = draw(case, triton_support.DEVICE)
    data.k[..., 3] *= 50
    data.q[..., 3] /= 50
    data.k += 20
    call = build(case, triton_support.DEVICE, data)
    problem, table, plan = planned(call, (192, 128), 192)
    division, near, _ = vars(plan)["_pagefill"]
    shapes = quantise.shapes(problem, table.requests, len(call.q), division.capacity)
    copy = quantise.Quantised(*(call.q.new_empty(shape, dtype=dtype) for dtype, shape in shapes))
    operands = Operands(call.q, call.k_cache, call.v_cache, call.out, None, DEFAULTS, {}, None)
    with triton_support.backend_on_cpu() if call.q.is_cpu else triton_support.running():
        requests = plan.data_ptr() + 4 * near.layout.requests_at
        quantise.quantise(problem, table, requests, division.first_key, operands, -1, copy, 1)

    k_scale, v_scale = copy.kv_scales[:, 0, :, 0].repeat_interleave(BLOCK_KEYS, 0).split(1, -1)
    order = torch.tensor([0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]).argsort()
    values = copy.v[:, 0][..., order].view(torch.float8_e4m3fn).float().mT.flatten(0, 1) * v_scale
    k, v = (x.bfloat16().float()[:, 0].split(case.kv_lens) for x in (data.k, data.v))
    for b, tokens, rows in (1, slice(1, 301), slice(0, 3200)), (4, slice(341, 634), slice(3200, 6272)):
        keys = slice(FIRST_KEYS, FIRST_KEYS + rows.stop - rows.start)
        scale, offset = copy.q_scales[tokens].split(1, -1)
        scores = copy.q[tokens].float() @ (copy.k[rows, 0] * k_scale[rows]).T * scale + offset
        error = scores + call.q[tokens].float() @ k[b][keys].T
        assert error.abs().max() * case.head_size**-0.5 < 0.1
        assert ((values[rows] - v[b][keys]).abs() <= v[b][keys].abs() / 16 + 1e-4).all()
