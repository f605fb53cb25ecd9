"""A batch as an engine uses it: over many layers, without waiting, in CUDA graphs and on several streams.

On the CPU the same steps run in order, with no graph or stream.
"""

import contextlib
import gc

import pytest
import torch

import pagefill
from pagefill import Batch, PagefillError
from pagefill.runtime import gather_room
from serving_support import Engine, captured, hold_up, synchronize

LAYERS = 15


@contextlib.contextmanager
def no_waiting(device):
    if device.type == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


forms = pytest.mark.parametrize("form", ["block_table", "page_list"])  # the helper's route, and reuse


@forms
@pytest.mark.parametrize("on_host", [False, True])
def test_a_forward_pass_never_waits(backend, path, form, on_host):
    engine = Engine(backend, path, form)
    table = [tensor.cpu() for tensor in engine.table] if on_host else engine.table
    new, slots = engine.normal(8, 2, 64), torch.arange(8, device=backend.device)
    engine.layers(engine.batch(), 1)
    with no_waiting(backend.device):
        batch = engine.batch(table)
        pagefill.write_kv(new, new, engine.k, engine.v, slots)
        results = engine.layers(batch, LAYERS)
        pagefill.gather(engine.k, engine.v, batch)
        pagefill.merge(*zip(*results[:2], strict=True))
    engine.check(results)


@forms
def test_one_graph_replays_any_batch(backend, path, form):
    engine = Engine(backend, path, form)
    replay = captured(lambda: engine.layers(engine.batch()), backend.device)
    for _ in range(3 if backend.name == "cpu" else 50):
        engine.refill()
        engine.check(replay())


def test_a_graph_of_a_thousand_requests(backend, path):
    requests = 40 if backend.name == "cpu" else 1000
    engine = Engine(backend, path, requests=requests, tokens=3 * requests, longest=48)
    replay = captured(lambda: engine.layers(engine.batch(), 1), backend.device)
    engine.check(replay())
    engine.refill()
    engine.check(replay())


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_each_capture_of_one_batch_holds_its_own_planning(backend, path):
    engine = Engine(backend, path)
    batch = engine.batch()
    replays = [captured(lambda: engine.layers(batch), backend.device) for _ in range(2)]
    for replay in reversed(replays):
        engine.refill()
        engine.check(replay())


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_graphs_replay_side_by_side(backend, path, monkeypatch):
    """Their keys are split, so each needs scratch, and neither may take the gather's room."""
    monkeypatch.setattr(gather_room, "_rooms", {})
    gather_room.reserve_gather_room(backend.device, 2**26)
    engines = [Engine(backend, path, requests=2, tokens=8, longest=4096, seed=seed) for seed in (1, 2)]
    replays = [captured(lambda e=e: e.layers(e.batch(), LAYERS), backend.device) for e in engines]
    streams, results = [torch.cuda.Stream() for _ in engines], [[], []]
    synchronize(backend.device)
    for _ in range(5):
        for number, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results[number] = replays[number]()
    synchronize(backend.device)
    for engine, own in zip(engines, results, strict=True):
        engine.check(own)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_kept_batch_holds_only_its_plan(backend, path):
    engine = Engine(backend, path, requests=2, tokens=8, longest=4096)
    engine.layers(engine.batch())
    gc.collect()
    before, batch = torch.cuda.memory_allocated(), engine.batch()
    engine.layers(batch)
    assert torch.cuda.memory_allocated() - before < 2**18


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_capture_refuses_host_tables(backend):
    engine = Engine(backend, "direct")
    batch = engine.batch([tensor.cpu() for tensor in engine.table])
    engine.layers(batch)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        engine.q.add(1)  # an empty graph draws a warning
        with pytest.raises(PagefillError, match="cu_seqlens_q is on the host"):
            engine.layers(batch)


def test_two_batches_interleave_on_two_streams(backend, path):
    # Few queries over long prefixes, so that keys are split and the scratch is in use.
    engines = [Engine(backend, path, requests=2, tokens=8, longest=4096, seed=seed) for seed in (1, 2)]
    streams = [torch.cuda.Stream() if backend.name != "cpu" else None for _ in engines]
    batches, results = [engine.batch() for engine in engines], [[], []]
    engines[0].layers(engines[0].batch())
    synchronize(backend.device)
    for layer in range(6):
        for number, stream in enumerate(streams):
            which = (number + layer // 3) % 2  # halfway, each batch moves to the other stream
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                if layer == 0:
                    hold_up(backend.device)
                results[which] += engines[which].layers(batches[which], 1)
    synchronize(backend.device)
    for engine, own in zip(engines, results, strict=True):
        engine.check(own)


def test_the_next_batch_is_planned_while_one_runs(backend, path):
    """Both come through one host buffer, which is written again before the GPU has read the first."""
    engines = [Engine(backend, path, seed=seed) for seed in (1, 2)]
    tables = [[tensor.cpu().clone() for tensor in engine.table] for engine in engines]
    staging = [tensor.pin_memory() if backend.name != "cpu" else tensor.clone() for tensor in tables[0]]
    engines[0].layers(engines[0].batch())
    hold_up(backend.device)
    results = []
    for engine, table in zip(engines, tables, strict=True):
        for buffer, tensor in zip(staging, table, strict=True):
            buffer.copy_(tensor)
        results.append(engine.layers(engine.batch(staging)))
    for engine, own in zip(engines, results, strict=True):
        engine.check(own)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_the_direct_path_allocates_nothing_that_grows_with_the_prefix(backend):
    engine = Engine(backend, "direct")

    def peak(kv_len):
        entries = torch.arange(kv_len // 16, device=backend.device).int()[None] % len(engine.k)
        table = entries.new_tensor([0, len(engine.q)]), entries, entries.new_tensor([kv_len])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        engine.layers(Batch.from_block_table(*table))
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    gc.collect()
    peak(4096)
    assert peak(2**18) <= peak(4096)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_keys_past_the_bound_are_never_dropped(backend):
    engine = Engine(backend, "direct", requests=2)
    cu_q, _, lens = engine.table
    cu_q[1] = 40
    tight = Batch.from_block_table(*engine.table, max_kv_tokens=int(lens.sum()) - 1)
    (direct,) = engine.layers(tight, 1)
    engine.check([direct])
    engine.how["path"] = "gather"
    (whole,), ((out, lse),) = engine.layers(engine.batch(), 1), engine.layers(tight, 1)
    assert out[40:].isnan().all() and lse[40:].isnan().all()
    torch.testing.assert_close(out[:40], whole[0][:40], rtol=2**-7, atol=2**-7)
