"""Decodes plans, and judges them against the visibility of every key, worked out by brute force."""

import contextlib
import heapq
from collections import defaultdict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter

import triton_support
from api_support import moved
from pagefill.jit.structs import fields
from pagefill.planner import plan_format
from pagefill.planner.pipeline import Pipeline
from pagefill.planner.plan_format import WHOLE, Header, Merge, Record, RowMask, words
from pagefill.planner.stages.balance import COST


def on_device(value):
    """`value` where the kernels run, with the same strides."""
    if not isinstance(value, torch.Tensor) or value.device.type == triton_support.DEVICE.type:
        return value
    return moved(value, triton_support.DEVICE)


@contextlib.contextmanager
def fenced(inputs):
    """Fails an interpreted kernel that strays from the tensors made inside. It may also read `inputs`."""
    arguments = []

    def span(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * (
            tensor.numel() > 0
        )

    def spans(values):
        return [span(value) for value in values if isinstance(value, torch.Tensor)]

    class Allocations(TorchFunctionMode):
        def __torch_function__(self, function, types, given=(), keywords=None):
            made = function(*given, **keywords or {})
            if function is torch.Tensor.new_empty:
                made.fill_(-77)  # nothing may count on zeros
                arguments.extend(spans([made]))
            elif function is torch.Tensor.sort:
                arguments.extend(spans(made))
            return made

    def guard(name, mask_at, also):
        access = getattr(interpreter.InterpreterBuilder, name)

        def guarded(builder, *args):
            addresses = args[0].data[args[mask_at].data.astype(bool)][:, None]
            starts, stops = np.array(arguments + also, np.uint64).T
            assert ((starts <= addresses) & (addresses < stops)).any(1).all(), "out of bounds"
            return access(builder, *args)

        return mock.patch.object(interpreter.InterpreterBuilder, name, guarded)

    with (
        Allocations(),
        guard("create_masked_load", 1, spans(inputs)),
        guard("create_masked_store", 2, []),
    ):
        yield


def make_plan(scheduler, table, tokens, packing=None):
    table = type(table)(*map(on_device, table))
    packing = packing and type(packing)(*map(on_device, packing))
    with triton_support.running(), fenced([*table, *(packing or ())]):
        plan = scheduler.prepare(table, tokens)(table, packing)
    assert plan.dtype == torch.int32 and plan.shape == (scheduler.size(table, tokens),)
    return plan.cpu().numpy()


@contextlib.contextmanager
def noting_plans():
    """Yields a list that gains each plan that is made."""
    made, make = [], Pipeline.__call__

    def plan(*arguments):
        made.append((result := make(*arguments)).cpu().numpy())
        return result

    with mock.patch.object(Pipeline, "__call__", plan):
        yield made


def header(plan):
    return Header.from_buffer(plan)


def _listed(plan, struct, start, count):
    found = (struct * count).from_buffer(plan, 4 * start)
    return [
        SimpleNamespace(**{n: getattr(each, n) for n in fields(struct) if n not in ("unused", "merge")})
        for each in found
    ]


def records(plan):
    """As the kernels take them, with any faults of their requests applied."""
    head = header(plan)
    found = _listed(plan, Record, words(Header), head.records)
    for record in found:
        faults = plan[head.faults_at + record.request * head.shares :][: head.shares]
        if any(head.checker_faults) and record.kv_len > 0 and not record.members and faults.any():
            names = list(vars(record))
            vars(record).update(dict.fromkeys(names[names.index("kv_len") :], 0), flagged=1)
    return found


def merges(plan):
    return _listed(plan, Merge, header(plan).merges_at, header(plan).merges + header(plan).row_merges)


def row_masks(plan, tokens):
    return _listed(plan, RowMask, header(plan).row_masks_at, tokens)


def keys_in(row_mask, plan):
    keys = {*range(row_mask.start, row_mask.stop), *range(row_mask.sink_start, row_mask.sink_stop)}
    for word in range(row_mask.word_start, row_mask.word_stop):
        assert row_mask.offset + word >= 0
        bits = int(plan[header(plan).bits_at + row_mask.offset + word])
        keys |= {32 * word + bit for bit in range(32) if bits >> bit & 1}
    return keys


def visibility(masking, q_len, kv_len, rule="none", data=None):
    """The `[q_len, kv_len]` matrix of what is seen, and the queries' positions. `data` is the request's."""
    prefix = kv_len - q_len
    position, key = prefix + np.arange(q_len), np.arange(kv_len)
    allowed = key <= position[:, None] if masking.causal else np.ones((q_len, kv_len), bool)
    if rule == "mask":
        allowed = data
    elif rule == "key_ranges":
        allowed = (data[:, :1] <= key) & (key < data[:, 1:])
    elif rule == "tree_mask":
        position = prefix + data.sum(1) - 1
        new = key >= prefix
        allowed[:, new] = data[:, key[new] - prefix]
        key[new] = position[key[new] - prefix]
    near = (position[:, None] - masking.left <= key) & (key <= position[:, None] + masking.right)
    return allowed & (near | (key < masking.sink_tokens) & (masking.sink_tokens > 0)), position


def row_tiles(scheduler, plan):
    """The records of each (first token of the request, first row), checked to be one or one merge's parts."""
    tiles, listed = defaultdict(list), merges(plan)
    for record in records(plan):
        assert record.steps >= 1
        tiles[record.q_start, record.first_row].append(record)
    parts = []
    for pieces in tiles.values():
        pieces.sort(key=lambda record: record.partial)
        first = pieces[0]
        assert [r.first_step for r in pieces] == [0, *np.cumsum([r.steps for r in pieces])[:-1]]
        if len(pieces) == 1:
            assert first.partial == WHOLE
            continue
        (merge,) = (each for each in listed if each.first_part * scheduler.tile_rows == first.partial)
        assert (merge.q_start, merge.q_len, merge.first_row) == (first.q_start, first.q_len, first.first_row)
        assert (
            min(first.q_len * scheduler.group - first.first_row, scheduler.tile_rows)
            <= header(plan).merge_rows
        )
        own = range(merge.first_part, merge.first_part + merge.parts)
        assert [r.partial for r in pieces] == [part * scheduler.tile_rows for part in own]
        varying = {"first_step": 0, "steps": 0, "partial": 0}
        assert all(vars(r) | varying == vars(first) | varying for r in pieces)
        parts += own
    assert len(listed) == sum(len(pieces) > 1 for pieces in tiles.values())
    assert sorted(parts) == list(range(len(parts)))
    assert len(parts) * scheduler.heads <= (plan_format.partial_slots(scheduler.workers) * scheduler.split)
    return tiles


def check_plan(scheduler, plan, rule, tokens, requests):
    """Each request has q_len, base, seen, position and flagged. Together they may leave padding tokens."""
    head = header(plan)
    assert all(at % 4 == 0 for at in (head.merges_at, head.faults_at, head.row_masks_at, head.bits_at))
    assert words(Header) + head.records * words(Record) <= head.merges_at
    assert head.merges_at + head.merges * words(Merge) <= head.faults_at
    assert not any(bytes(head.counters))
    tiles = row_tiles(scheduler, plan)
    padding = SimpleNamespace(q_len=tokens - sum(request.q_len for request in requests), flagged=False)
    all_masks = row_masks(plan, tokens) if rule != "none" else []
    q_start = 0
    for b, request in enumerate([*requests, padding]):
        blind = request.flagged or request is padding
        seen = np.zeros((request.q_len, 0), bool) if blind else request.seen
        for i, row_mask in enumerate(all_masks[q_start : q_start + request.q_len]):
            assert keys_in(row_mask, plan) == set(np.flatnonzero(seen[i]))
            assert blind or row_mask.position == request.position[i]
        for first_row in range(0, request.q_len * scheduler.group, scheduler.tile_rows):
            pieces = tiles.pop((q_start, first_row))
            record = pieces[0]
            assert bool(record.flagged) == request.flagged
            assert (record.q_len, record.kv_len) == seen.shape
            assert (record.request, record.base) == ((0, 0) if blind else (b, request.base))
            rows = np.arange(first_row, min(first_row + scheduler.tile_rows, request.q_len * scheduler.group))
            steps = 1 if record.flagged else sum(piece.steps for piece in pieces)
            _check_tile(record, steps, seen[np.unique(rows // scheduler.group)], scheduler.tile_keys, rule)
        q_start += request.q_len
    assert not tiles


def _check_tile(record, steps, seen, width, rule):
    key, wanted = np.arange(record.kv_len), seen.any(0)
    assert 0 <= record.seen_start <= record.seen_stop <= record.kv_len
    assert 0 <= record.sink_stop <= record.kv_len
    claimed = (key < record.sink_stop) | ((record.seen_start <= key) & (key < record.seen_stop))
    assert not (wanted & ~claimed).any()
    assert rule != "none" or (claimed == wanted).all()
    ends = [record.sink_stop - 1] * (record.sink_stop > 0)
    ends += [record.seen_start, record.seen_stop - 1] * (record.seen_stop > 0)
    assert wanted[ends].all()

    walked = [step if step < record.sink_steps else step + record.gap for step in range(steps)]
    assert walked == (sorted(set(key[claimed] // width)) or [0])
    assert 0 <= record.unmasked_start <= record.unmasked_stop <= record.kv_len // width
    assert seen[:, record.unmasked_start * width : record.unmasked_stop * width].all()


def makespan(scheduler, plan):
    """When the last worker finishes, merging included, and the mean load if nothing were cut."""
    listed = records(plan)
    leading, heads = header(plan).by_head, scheduler.heads
    items = listed[:leading] * heads + [record for record in listed[leading:] for _ in range(heads)]
    costs = [record.steps + COST.ITEM for record in items]
    main_items = len(costs) - header(plan).decode_records * scheduler.heads
    queues = deque(costs[:main_items]), deque(costs[main_items:])
    free = sorted((0, int(worker < header(plan).decode_workers)) for worker in range(scheduler.workers))
    for _ in costs:
        time, own = free[0]
        heapq.heapreplace(free, (time + (queues[own] or queues[1 - own]).popleft(), own))
    work = sum(record.steps + COST.ITEM * (record.first_step == 0) for record in listed) * scheduler.heads
    return max(free)[0] + COST.MERGE * bool(header(plan).merges), work / scheduler.workers
