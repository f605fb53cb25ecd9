"""Random batches for the planner, in which all that no query sees is junk."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from pagefill.planner.scheduler import Scheduler
from pagefill.spec.masking import describe_masking
from pagefill.spec.problem import Packing
from pagefill.spec.table import Table
from plans import check_plan, make_plan, visibility

FORMS = ["block_table", "page_list", "token_table", "varlen"]
CAUSAL = describe_masking(True, None, 0, "none")
RULES = ["none", "mask", "tree_mask", "key_ranges"]


def strided(rng, values, dtype=None):
    """`values` with a random dtype, offset and strides."""
    values = torch.as_tensor(np.asarray(values))
    dtype = dtype or rng.choice([torch.int32, torch.int64])
    step, offset = rng.choice([1, 1, 3]), rng.randrange(3)
    room = torch.full([size * step + offset for size in values.shape], -7).to(dtype)
    return room[(slice(offset, None, step),) * values.dim()].copy_(values)


def bounds(lengths, start=0):
    return list(itertools.accumulate(lengths, initial=start))


def rule_block(rng, rule, q_len, kv_len):
    draw = np.random.default_rng(rng.getrandbits(32))
    if rule == "key_ranges":
        start = draw.integers(-5, kv_len + 5) + draw.integers(0, 20, q_len)
        return np.stack([start, start + draw.integers(-3, rng.choice([10, 400]), q_len)], 1)
    if rule == "tree_mask":
        return draw.random((q_len, q_len)) < rng.choice([0.1, 0.6])
    if rule == "mask":
        block = draw.random((q_len, kv_len)) < rng.choice([0.01, 0.5, 1])
        block[:, : rng.randint(0, kv_len)] = rng.random() < 0.7
        return block
    return None


def draw_case(rng, form, rule, lengths=None, *, blocks=None, run=None, packed=None, dtype=None, **fields):
    """A scheduler, its arguments, and the requests as `check_plan` takes them."""
    if lengths is None:
        q_lens = [rng.choice([0, 1, 3, rng.randint(1, 24 if "mask" in rule else 150)]) for _ in range(5)]
        lengths = [(q, rng.choice([0, q, rng.randint(0, 60), rng.randint(0, 2500)])) for q in q_lens]
        lengths = lengths[: rng.choice([0, 1, 3, 5, 5, 5])]
    window = rng.choice([None, (rng.choice([-1, 0, 17, 300]), rng.choice([-1, 0, 40]))])
    masking = describe_masking(rng.random() < 0.6, window, rng.choice([0, 0, 4, 70, 900]), rule)
    defaults = {
        "heads": rng.choice([1, 2, 3]),
        "group": rng.choice([1, 4, 7, 24, 200]),
        "tile_rows": rng.choice([64, 128, 192]),
        "tile_keys": rng.choice([32, 32, 48, 80, 128, 256]),
        "workers": rng.choice([5, 16, 132]),
        "pages": 100_000,
        "page_size": rng.choice([1, 1, 3, 16, 528]),
        "masking": masking,
        "split": rng.random() < 0.8,
        "has_decode_queue": True,
    }
    scheduler = Scheduler(**defaults | fields)
    blocks = blocks or [rule_block(rng, rule, *pair) for pair in lengths]
    requests = []
    for (q_len, kv_len), block in zip(lengths, blocks, strict=True):
        seen, position = visibility(scheduler.masking, q_len, kv_len, rule, block)
        requests.append(SimpleNamespace(q_len=q_len, seen=seen, position=position, flagged=False))

    run = run or (rng.choice([1, 2, 12, 16, 300]) if form == "token_table" else 1)
    table = _draw_table(rng, form, scheduler, requests, run, dtype)
    if rule == "key_ranges":
        ranges = np.concatenate([*blocks, np.zeros((rng.randrange(2), 2), int)])
        table = table._replace(rule=rule, rule_data=strided(rng, ranges, dtype))
    elif rule != "none":
        flags = np.concatenate([*(block.ravel() for block in blocks), np.ones(rng.randrange(2), bool)])
        table = table._replace(rule=rule, rule_data=strided(rng, flags, torch.bool))

    packing = None
    if rng.random() < 0.2 if packed is None else packed:
        starts = bounds([kv_len + rng.randrange(2) for _, kv_len in lengths])
        packing = Packing(strided(rng, starts, dtype), starts[-1])
        for request, start in zip(requests, starts, strict=False):
            request.base = start if request.seen.shape[1] else 0
    tokens = sum(q_len for q_len, _ in lengths) + rng.choice([0, 0, 1, 9])
    return SimpleNamespace(
        scheduler=scheduler, table=table, tokens=tokens, packing=packing, requests=requests
    )


def check_case(case, flagged=()):
    """Plan the case, and expect just the requests in `flagged` to be flagged."""
    for b, request in enumerate(case.requests):
        request.flagged = b in flagged
    plan = make_plan(case.scheduler, case.table, case.tokens, case.packing)
    check_plan(case.scheduler, plan, case.table.rule, case.tokens, case.requests)
    return plan


def _draw_table(rng, form, scheduler, requests, run, dtype):
    def tensor(values):
        return strided(rng, values, dtype)

    size = 1 if form == "token_table" else scheduler.page_size
    kv_lens = [request.seen.shape[1] for request in requests]
    cu_q = tensor(bounds([request.q_len for request in requests]))
    rows = []
    for request, kv_len in zip(requests, kv_lens, strict=True):
        index = np.arange(-(-kv_len // size))
        sound = (index // run * 7 + rng.randrange(9)) % (scheduler.pages // run) * run + index % run
        used = np.isin(index, np.flatnonzero(request.seen.any(0)) // size)
        rows.append(np.where(used, sound, rng.choice([-1, 0, 2**31 - 1])))

    if form == "varlen":
        places = bounds(kv_lens, rng.randrange(3))
        table = Table(form, cu_q, starts=tensor(places))
    elif form == "page_list":
        lens = {"kv_lens": tensor(kv_lens)}
        if rng.random() < 0.5:
            rows = [np.append(row, [-1] * rng.randrange(3)) for row in rows]
        else:
            last = [(kv_len - 1) % size + 1 if kv_len else -5 for kv_len in kv_lens]
            lens = {} if size == 1 and rng.random() < 0.5 else {"last_page_lens": tensor(last)}
        places = bounds(map(len, rows), rng.randrange(3))
        entries = tensor(np.concatenate([[-1] * places[0], *rows]).astype(int))
        table = Table(form, cu_q, entries, tensor(places), **lens)
    else:
        pooled = form == "token_table"
        places = rng.sample(range(len(rows) + 2), len(rows)) if pooled else range(len(rows))
        entries = np.full((len(rows) + 2 * pooled, max(map(len, rows), default=0) + rng.randrange(2)), -1)
        for place, row in zip(places, rows, strict=True):
            entries[place, : len(row)] = row
        table = Table(
            form, cu_q, tensor(entries), tensor(places) if pooled else None, tensor(kv_lens), run=run
        )
    for request, place in zip(requests, places, strict=False):
        request.base = place * (1 if form == "varlen" else table.entries.stride(0))
    return table
