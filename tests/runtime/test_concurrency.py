"""Threads, other devices, worker processes, and running out of memory. Streams are in test_serving."""

import contextlib
import copy
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import pagefill
from pagefill import Batch
from pagefill.backends.cpu.kernel import CpuKernel
from pagefill.jit.streams import HOST
from pagefill.runtime import dispatch, gather_room
from serving_support import CPU, Engine, synchronize

THREADS = 4


def splitting_engine(backend, path, seed=1):
    """Few queries over long prefixes, so that keys are split and the scratch is in use."""
    return Engine(backend, path, requests=2, tokens=8, longest=4096, seed=seed)


def in_threads(work):
    """`work(number)` in each thread, all starting together and switching as often as Python will."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("own_streams", [False, True], ids=["one_stream", "own_streams"])
def test_threads_share_batches(backend, path, own_streams):
    """Each has its own queries. They race to plan each batch, and then to run it."""
    engine, on_gpu = splitting_engine(backend, path), backend.device.type == "cuda"
    engine.check(engine.layers(engine.batch(), 1))
    queries = [engine.normal(*engine.q.shape) for _ in range(THREADS)]
    wanted = [pagefill.attention(q, engine.k, engine.v, engine.batch(), **engine.how) for q in queries]
    batches, layers = [engine.batch() for _ in range(5 if on_gpu else 2)], 40 if on_gpu else 2
    synchronize(backend.device)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu and own_streams else contextlib.nullcontext():
            tensors = queries[number], engine.k, engine.v
            return [pagefill.attention(*tensors, b, **engine.how) for b in batches for _ in range(layers)]

    results = in_threads(work)
    synchronize(backend.device)
    for outs, out in zip(results, wanted, strict=True):
        assert (torch.stack(outs) == out).all()


def test_a_call_sees_all_that_the_one_before_wrote(backend):
    """A Hopper kernel starts before the one before it has ended."""
    engine = splitting_engine(backend, "direct")
    batch, (layers, rounds) = engine.batch(), (40, 3) if backend.device.type == "cuda" else (2, 1)

    def chain(between):
        outs = [engine.q]
        for _ in range(layers):
            outs.append(pagefill.attention(outs[-1], engine.k, engine.v, batch, scale=4.0, **engine.how))
            between()
        return torch.stack(outs)

    wanted = chain(lambda: synchronize(backend.device))
    for _ in range(rounds):
        assert torch.equal(chain(lambda: None), wanted)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_threads_and_streams_take_turns_at_the_gather_room(backend, monkeypatch):
    monkeypatch.setattr(gather_room, "_rooms", {})
    engines = [splitting_engine(backend, "gather", seed) for seed in range(THREADS)]
    wanted = [engine.layers(engine.batch(), 1)[0][0] for engine in engines]
    gather_room.reserve_gather_room(backend.device, 2**26)
    (room,) = gather_room._rooms.values()
    room.memory.zero_()
    synchronize(backend.device)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            return engines[number].layers(engines[number].batch(), 40)

    results = in_threads(work)
    synchronize(backend.device)
    assert room.memory.any()
    for own, first in zip(results, wanted, strict=True):
        assert all(out.equal(first) for out, _ in own)


def test_the_tensors_device_is_made_current_for_the_call_alone(monkeypatch):
    engine, current, run = Engine(CPU, "direct"), [], CpuKernel.run

    @contextlib.contextmanager
    def made_current(device):
        current.append(device)
        yield
        current.pop()

    def checked_run(*arguments):
        assert current == [engine.device]
        run(*arguments)

    monkeypatch.setattr(dispatch, "stream_of", lambda _: HOST if current else None)
    monkeypatch.setattr(dispatch, "made_current", made_current)
    monkeypatch.setattr(CpuKernel, "run", checked_run)
    engine.check(engine.layers(engine.batch()))
    assert current == []


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_tensors_on_a_gpu_that_is_not_the_current_one(backend, path):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    other = torch.device("cuda", 1 - min(backend.device.index, 1))
    for device in (backend.device, other, backend.device):
        engine = Engine(backend._replace(device=device), path)
        new, batch = engine.normal(2, 2, 64), engine.batch()
        pagefill.write_kv(new, new, engine.k, engine.v, [0, 1])
        results = engine.layers(batch)
        engine.check(results)
        assert torch.equal(engine.k[0, :2], new)
        assert torch.equal(pagefill.merge(*zip(*results, strict=True))[0], results[0][0])
        assert torch.equal(
            pagefill.gather(engine.k, engine.v, batch)[0][0], engine.k[engine.table[1][0, 0], 0]
        )
        assert torch.cuda.current_device() == backend.device.index


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_batch_derives_its_own(path, duplicate):
    engine = Engine(CPU, path)
    batch = engine.batch()
    engine.layers(batch)
    twin = duplicate(batch)
    assert twin._states == {}
    engine.check(engine.layers(twin))


@pytest.mark.parametrize(
    ("method", "device"),
    [("fork", "cpu"), ("spawn", "cpu"), pytest.param("fork", "cuda", marks=pytest.mark.gpu)],
)
def test_a_worker_started_after_its_parent_has_attended(method, device):
    """A process that has started CUDA cannot fork, so attention on the CPU must not start it."""
    script, source = (
        Path(__file__).parents[1] / "support" / "worker_script.py",
        Path(pagefill.__file__).parents[1],
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), *sys.path])}
    done = subprocess.run(
        [sys.executable, script, method, device], env=environment, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stdout) == (0, "agrees\n"), done.stderr


class FailingAllocation(TorchFunctionMode):
    """Allocation number `doomed` runs out of memory."""

    ALLOCATORS = (
        torch.empty,
        torch.empty_like,
        torch.zeros,
        torch.full,
        torch.tensor,
        torch.sort,
        torch.Tensor.new_empty,
    )

    def __init__(self, doomed):
        super().__init__()
        self.left = doomed

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in self.ALLOCATORS:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return function(*arguments, **keywords or {})


def test_a_batch_survives_the_failure_of_any_allocation(backend, path):
    engine = splitting_engine(backend, path)
    (wanted,) = engine.layers(engine.batch(), 1)
    engine.check([wanted])
    for doomed in range(100):
        batch = engine.batch([tensor.cpu() for tensor in engine.table])
        with contextlib.suppress(torch.OutOfMemoryError), FailingAllocation(doomed):
            engine.layers(batch, 1)
            break
        assert all(map(torch.equal, engine.layers(batch, 1)[0], wanted)), doomed
    assert 3 <= doomed < 99


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_good_call_follows_a_real_lack_of_memory(backend):
    engine = Engine(backend, "gather")
    engine.layers(engine.batch(), 1)
    batch = Batch.from_block_table(*engine.table, max_kv_tokens=2**22)  # 2 GiB to gather into
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            engine.layers(batch, 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    engine.check(engine.layers(batch, 1))
    torch.cuda.empty_cache()  # other workers share the card
