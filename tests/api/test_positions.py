"""`Batch.positions` and `Batch.slots`."""

import pickle

import pytest
import torch

import pagefill
from api_support import by_slot, everywhere, running
from case_tables import FORMS, HOLDERS
from cases import Case, build, draw
from compat_support import no_waiting
from pagefill import Batch, PagefillError

REQUESTS = [(40, 70), (0, 9), (1, 33), (19, 19), (0, 0), (5, 3)]
TABLE = [[5, 2], [3, 1], [4, 6]]


def places(batch, tokens, page_size=4):
    return batch.positions(tokens, page_size).tolist(), batch.slots(tokens, page_size).tolist()


def blocks(device, cu_q=(0, 2, 3, 5), table=TABLE, lens=(5, 2, 8), **keywords):
    return Batch.from_block_table(*(torch.tensor(x, device=device) for x in (cu_q, table, lens)), **keywords)


@everywhere
@pytest.mark.parametrize(("form", "holder"), list(zip(FORMS, HOLDERS[:3] * 2, strict=True)))
def test_each_token_finds_its_position_and_its_own_key(where, form, holder):
    layout = "slots" if form in ("varlen", "page_list_full") else "paged"
    case = Case(REQUESTS, padding=3, form=form, holder=holder, layout=layout)
    with running(where) as device:
        call = build(case, device)
        positions, slots = places(call.batch(), len(call.q), case.slots_a_page)
    wanted = [max(p, -1) for new, total in REQUESTS for p in range(total - new, total)]
    assert positions == wanted + [-1] * 3
    assert [slot == -1 for slot in slots] == [position == -1 for position in positions]
    keys = draw(case, device).k.to("cpu", case.dtype).split(case.kv_lens)
    newest = [own[max(len(own) - new, 0) :] for own, new in zip(keys, case.q_lens, strict=True)]
    assert torch.equal(
        by_slot(call.k_cache, call.v_cache)[0][[s for s in slots if s >= 0]], torch.cat(newest)
    )


@everywhere
def test_many_requests(where):
    with running(where) as device:
        bounds = torch.arange(301, device=device)
        found = places(Batch.from_varlen(bounds, bounds * 3), 300)
    assert found == ([2] * 300, list(range(2, 900, 3)))


@everywhere
def test_under_a_tree_mask_positions_go_by_depth_and_slots_by_index(where):
    tree = [1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 0, 1, 1] + [1, 0, 0, 1]  # noqa: RUF005
    with running(where) as device:
        mask = torch.tensor(tree, dtype=torch.bool, device=device)
        whole, short = (places(blocks(device, [0, 4, 4, 6], tree_mask=m), 6) for m in (mask, mask[:-1]))
    assert whole == ([1, 2, 2, 3, 6, 6], [21, 22, 23, 8, 26, 27])
    assert short == ([1, 2, 2, 3, -1, -1], [21, 22, 23, 8, -1, -1])


@everywhere
@pytest.mark.parametrize(
    ("fault", "positions", "slots"),
    [
        ({}, [3, 4, 1, 6, 7], [23, 8, 13, 26, 27]),
        ({"lens": [9, -1, 8]}, [-1, -1, -1, 6, 7], [-1, -1, -1, 26, 27]),
        ({"lens": [2**32 + 5, 2, 8]}, [-1, -1, 1, 6, 7], [-1, -1, 13, 26, 27]),
        ({"table": [[5, -2], [2**62, 1], [4, 2**29]]}, [3, 4, 1, 6, 7], [23, -1, -1, -1, -1]),
        ({"cu_q": [0, 3, 2, 5]}, [-1] * 5, [-1] * 5),
        ({"cu_q": [1, 2, 3, 5]}, [-1] * 5, [-1] * 5),
        ({"cu_q": [0, 2, 3, 6]}, [-1] * 5, [-1] * 5),
    ],
    ids=str,
)
def test_bad_contents_give_minus_one(where, fault, positions, slots):
    with running(where) as device:
        assert places(blocks(device, **fault), 5) == (positions, slots)


@everywhere
def test_no_requests_and_no_tokens(where):
    with running(where) as device:
        batch = Batch.from_varlen(torch.zeros(1, dtype=torch.int32, device=device))
        assert places(batch, 2) == ([-1, -1], [-1, -1])
        assert (batch.slots(0, 1).dtype, batch.slots(0, 1).device) == (torch.int64, device)


@pytest.mark.parametrize("bad", [-1, 1.0, None, True, 2**31])
@pytest.mark.parametrize("name", ["tokens", "page_size"])
def test_refusals_name_the_argument(name, bad):
    with pytest.raises(PagefillError, match=f"^{name} "):
        blocks("cpu").slots(**{"tokens": 5, "page_size": 4} | {name: bad})


def test_compiled_and_copied():
    def step(q, *table):
        batch = pagefill.Batch.from_block_table(*table)
        return batch.positions(q.shape[0], 4), batch.slots(q.shape[0], 4)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    found = compiled(torch.empty(6), *map(torch.tensor, ([0, 2, 3, 5], TABLE, [5, 2, 8])))
    assert tuple(x.tolist() for x in found) == places(pickle.loads(pickle.dumps(blocks("cpu"))), 6)


def test_nothing_waits_and_a_graph_replays_later_lengths(gpu):
    cu_q, table, lens = (torch.tensor(x, device=gpu) for x in ([0, 2, 3, 5], TABLE, [5, 2, 8]))
    with no_waiting():
        mixed = Batch.from_block_table([0, 2, 3, 5], table, [5, 2, 8]).slots(5, 4)
    assert (mixed.device, mixed.tolist()) == (gpu, [23, 8, 13, 26, 27])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots = Batch.from_block_table(cu_q, table, lens).slots(5, 4)
    lens -= 1
    graph.replay()
    assert slots.tolist() == [22, 23, 12, 25, 26]
