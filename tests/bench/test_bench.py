"""The benchmark's counting, timing logic and reports. No test here depends on how fast anything runs."""

import contextlib
import functools
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import pagefill
from pagefill.bench import call, ceilings, cudnn, layers, peers, runner, timing, workloads
from pagefill.bench import inputs as inputs_module
from pagefill.bench.contender import Planned
from pagefill.bench.inputs import make_inputs
from pagefill.bench.results import Ceilings
from pagefill.bench.serving import draw_batch
from pagefill.bench.settings import Settings
from pagefill.bench.setups import FP8, Setup, Workload
from pagefill.bench.timing import Effort, Timer
from pagefill.bench.workloads import WORKLOADS
from pagefill.cli import bench, main

CPU = torch.device("cpu")
BRIEF = Effort(rounds=1, milliseconds=0.0)
SMALL = Setup(((5, 40), (1, 17), (24, 24)), 4, 2, 16, 64, 64)
SDPA = peers.PEERS["sdpa"].contenders


def measure(workload, **settings):
    return runner.measure(workload, Settings(CPU, effort=BRIEF, **{"layers": 1} | settings))


def measure_ticking(clock, **settings):
    """SMALL, where a call of pagefill takes 3 ms on `clock`."""
    attention = pagefill.attention

    @functools.wraps(attention)
    def ticking(*operands, **keywords):
        clock.ms += 3
        return attention(*operands, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pagefill, "attention", ticking)
        return measure(Workload("small", "", {"pagefill": SMALL}), **settings)


def rows_of(result):
    return {row.name: row for row in result.rows}


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when told to, in milliseconds."""
    state = SimpleNamespace(ms=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.ms / 1e3))
    return state


@pytest.mark.parametrize("size", [None, 1, 8, 30, 1000])
@pytest.mark.parametrize(("kind", "causal"), [("window", True), ("window", False), ("chunk", True)])
def test_work_is_counted_over_visible_keys(size, kind, causal):
    setup = replace(SMALL, value_size=32, causal=causal, **{kind: size})
    pairs = keys = 0
    for new, total in setup.requests:
        i, j, reach = torch.arange(total - new, total)[:, None], torch.arange(total), size or total
        visible = (i - j).abs() < reach if kind == "window" else i // reach == j // reach
        visible &= (j <= i) | (not causal)
        pairs, keys = pairs + int(visible.sum()), keys + int(visible.any(0).sum())
    assert setup.flops == 2 * (64 + 32) * 4 * pairs
    assert setup.bytes == 2 * (64 + 32) * (2 * keys + 4 * 30)


def test_core_shapes_stay_comparable_between_releases():
    core = {workload.name: workload.setup for workload in workloads.select(["core"])}
    assert len(core) == 10
    assert (core["many-short"].kv_tokens, core["mixed"].kv_tokens) == (37472, 614957)


def test_selection_by_name_group_and_pattern():
    names = [workload.name for workload in workloads.select(["verify", "long-*", "pages", "verify"])]
    assert names == ["verify", "long-128k", "long-256k", "page-sizes"]
    with pytest.raises(pagefill.PagefillError, match="'longest'"):
        workloads.select(["longest"])


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in WORKLOADS
        if not re.match(r"paths.*-(?!4096)\d+$|builds|mla-(?!4x2)|share-(?!8x)|unshared-(?!m)", name)
    ],
)
def test_every_workload_runs_when_shrunk(name):
    workload = WORKLOADS[name].shrunk(512)
    few = {label: replace(setup, requests=setup.requests[-8:]) for label, setup in workload.variants.items()}
    workload = replace(workload, variants=few)
    result = measure(workload)
    assert result.failures == {}
    assert len(result.rows) == (3 if workload.layers else len(workload.variants))
    if workload.baseline:
        assert {row.versus for row in result.rows} == {workload.baseline, None}
    if workload.layers:
        assert len([name for name in result.figures if "device ms" not in name]) == 13


def test_mixed_precision_is_judged_as_8_bits(monkeypatch):
    monkeypatch.setattr(inputs_module.Inputs, "error", lambda *_: 0.04)
    result = measure(WORKLOADS["8bit-chunk"].shrunk(512))
    assert {row.name: row.right for row in result.rows} == {"mixed precision": True, "bf16": False}


@pytest.mark.parametrize("row", [0, 6, -1], ids=["first request", "longest", "last"])
def test_the_error_covers_both_ends_of_a_batch_and_its_longest_request(row):
    inputs = make_inputs(replace(SMALL, requests=((1, 9),) * 3 + ((8, 9),) + ((1, 9),) * 60), CPU)
    out = peers.contiguous_sdpa(inputs)()
    assert inputs.error(out) < 1e-2
    out[row] = 0
    assert inputs.error(out) > 0.1


def test_rebuilt_indices_are_each_requests_slots():
    inputs = make_inputs(replace(SMALL, page_size=1, table="page_list"), CPU)
    slots, bounds = layers.rebuilt_indices(inputs)
    assert slots.tolist() == torch.cat([inputs.slots(request) for request in range(3)]).tolist()
    assert bounds.tolist() == [0, 40, 57, 81]


def test_the_steps_group_is_the_small_steps_of_an_engine():
    setups = [workload.setup for workload in workloads.select(["steps"])]
    decodes = [(1, 1024), (1, 8192), (1, 131072), (8, 2048), (32, 2048), (256, 1024)]
    others = [((4, 8192),) * 8, ((64, 64),), ((512, 512),), ((256, 4096),)]
    assert [setup.requests for setup in setups] == [((1, keys),) * n for n, keys in decodes] + others
    assert {replace(setup, requests=()) for setup in setups} == {Setup((), 32, 8, 16, 128, 128)}


def test_race_shuffles_and_times_only_warm_runs(clock):
    order = []

    def replay(name):
        clock.ms += 1 if order[-1:] == [name] else 100
        order.append(name)

    timers = {name: Timer(lambda name=name: replay(name), calls=1, replays=1) for name in "abc"}
    timings = timing.race(timers, CPU, Effort(rounds=8))
    assert [found.ms for found in timings.values()] == pytest.approx([1, 1, 1])
    assert len({tuple(order[start : start + 6]) for start in range(0, 48, 6)}) > 1


def test_gpu_timing_replays_a_graph_between_events(clock, monkeypatch):
    """Against stand-ins for CUDA's graphs and events, in which each launch takes 5 ms."""
    capturing, host_runs = [], []

    class Graph(list):
        def replay(self):
            clock.ms += sum(self)

    class Event(SimpleNamespace):
        def record(self):
            self.ms = clock.ms

        def synchronize(self):
            self.done = True

        def elapsed_time(self, end):
            assert self.enable_timing and end.done
            return end.ms - self.ms

    @contextlib.contextmanager
    def capture(graph):
        capturing.append(graph)
        yield
        capturing.pop()

    def run(calls):
        host_runs.append(calls)
        if capturing:
            capturing[0].append(5 * calls)
        else:
            clock.ms += 5 * calls
        return "the output"

    fakes = {"CUDAGraph": Graph, "Event": Event, "graph": capture}
    for name, fake in {**fakes, "stream": contextlib.nullcontext, "current_stream": object}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    gpu = torch.device("cuda")
    timer = timing.graph_timer(run, gpu, Effort())
    assert timing.race({"a": timer}, gpu, Effort())["a"].ms == 5
    assert timer.replay() == "the output"
    assert host_runs == [1, 1, 3]


def test_ratios_are_to_the_fastest_peer_and_not_to_a_guest(clock):
    def taking(ms, action):
        def run(*arguments, **keywords):
            clock.ms += ms
            return action(*arguments, **keywords)

        return run

    def peer(ms):
        return lambda inputs: taking(ms, peers.contiguous_sdpa(inputs))

    rivals = {"peers": {"slow": peer(9), "fast": peer(6)}, "guests": {"guest": peer(1)}}
    rows = rows_of(measure_ticking(clock, **rivals))
    assert (rows["pagefill"].versus, rows["fast"].versus) == ("fast", None)
    assert (rows["pagefill"].time_ratio, rows["pagefill"].rate_ratio) == pytest.approx((0.5, 2))
    assert rows["pagefill"].tflops == pytest.approx(SMALL.flops / 3e9)
    assert all(row.error < 1e-2 for row in rows.values())


def test_layouts_and_paths_race_each_with_its_own_baseline():
    workload = Workload("small", "", {"window": replace(SMALL, window=4), "full": SMALL}, "full")
    rows = rows_of(measure(workload, layouts=["linear", "vectorized"], paths=["direct", "gather"]))
    assert len(rows) == 8
    assert rows["window vectorized gather"].versus == "full vectorized gather"
    assert all(name.endswith(row.path) for name, row in rows.items())


def test_refusals_cost_only_their_own_rows():
    def refuse(inputs):
        raise ImportError("not here")

    variants = {"good": SMALL, "bad": replace(SMALL, page_size=3, layout="vectorized")}
    result = measure(Workload("small", "", variants), peers={"missing": refuse, **SDPA})
    assert list(rows_of(result)) == ["good", *SDPA]
    assert result.absent == {"missing": "ImportError: not here"}
    assert list(result.failures) == ["bad"]


@pytest.mark.parametrize(
    "changes",
    [
        {"requests": ((24, 24),) * 2},
        {"requests": ((5, 41),) * 3},
        {"requests": ((30, 41),), "page_size": 1, "value_size": 32},
        {"requests": ((5, 41),) * 2, "kv_dtype": FP8},
        {"requests": ((5, 41),) * 2, "kv_dtype": FP8, "q_dtype": FP8},
    ],
)
def test_cudnn_peer_aligns_its_mask_to_the_last_key(changes, monkeypatch):
    """Against a stand-in for cuDNN, whose mask is aligned to the first key."""

    def top_left(q, k, v, causal, scale, with_lse):
        k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
        scores = q.double() @ k.mT * scale
        if causal:
            scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
        lse = scores.logsumexp(-1, keepdim=True).float() if with_lse else None
        return (scores.softmax(-1) @ v).to(q.dtype), lse

    monkeypatch.setattr(cudnn, "attend", top_left)
    inputs = make_inputs(replace(SMALL, **changes), CPU)
    assert inputs.error(cudnn.gather_then_cudnn(inputs)()) < 5e-3


def test_a_wrong_peer_is_shown_but_is_never_the_fastest(clock):
    def peer(ms, factor):
        def prepare(inputs):
            def run():
                clock.ms += ms
                return peers.contiguous_sdpa(inputs)() * factor

            return run

        return prepare

    rivals = {"wrong": peer(1, 1.1), "nan": peer(1, torch.nan), "right": peer(5, 1), "slow": peer(9, 1)}
    result = measure_ticking(clock, peers=rivals)
    rows = rows_of(result)
    assert {name: (row.right, row.versus) for name, row in rows.items()} == {
        "pagefill": (True, "right"),
        "wrong": (False, None),
        "nan": (False, None),
        "right": (True, None),
        "slow": (True, "right"),
    }
    assert result.failures == {}


@pytest.mark.parametrize(("layer_ms", "planning_ms"), [(0.1, 0.7), (5, None)], ids=["brief", "long"])
def test_a_step_is_one_planning_and_all_its_layers_for_each_contender(
    layer_ms, planning_ms, clock, monkeypatch
):
    attention, planned = pagefill.attention, []

    def ours(q, k, v, batch, **keywords):
        if not any(batch is other for other in planned):
            planned.append(batch)
            clock.ms += 0.7
        clock.ms += layer_ms
        return attention(q, k, v, batch, **keywords)

    def peer(inputs):
        def run(plan):
            assert plan == "a plan"
            clock.ms += layer_ms
            return peers.contiguous_sdpa(inputs)()

        return Planned(run, lambda: setattr(clock, "ms", clock.ms + 0.2) or "a plan")

    monkeypatch.setattr(pagefill, "attention", ours)
    result = measure(Workload("small", "", {"pagefill": SMALL}), peers={"peer": peer}, layers=8)
    mine, theirs = result.rows
    assert (mine.step_ms, theirs.step_ms) == pytest.approx((0.7 + 8 * layer_ms, 0.2 + 8 * layer_ms))
    assert mine.time_ratio == pytest.approx(mine.step_ms / theirs.step_ms)
    assert mine.tflops == pytest.approx(8 * SMALL.flops / mine.step_ms / 1e9)
    assert (mine.planning_ms, theirs.planning_ms) == pytest.approx((planning_ms, planning_ms and 0.2))
    assert mine.ms == pytest.approx(layer_ms if planning_ms else mine.step_ms / 8)


@pytest.mark.parametrize("changes", [{}, {"kv_dtype": FP8}, {"latent": True, "value_size": 32}])
def test_host_times_are_of_a_warm_call_a_first_layer_and_a_write(changes, clock, monkeypatch):
    def taking(ms, action):
        return lambda *given, **named: setattr(clock, "ms", clock.ms + ms) or action(*given, **named)

    monkeypatch.setattr(pagefill, "attention", taking(3, pagefill.attention))
    monkeypatch.setattr(pagefill, "write_kv", taking(5, pagefill.write_kv))
    monkeypatch.setattr(inputs_module.Inputs, "batch", taking(4, inputs_module.Inputs.batch))
    setup, settings = replace(SMALL, **changes), Settings(CPU, layers=1, effort=BRIEF)
    result, inputs = measure(Workload("small", "", {"pagefill": setup})), make_inputs(setup, CPU)
    entered = runner._entered(lambda x: call.prepare(x, "cpu", "auto"), settings, [inputs])
    runner._time_host({"pagefill": entered}, settings, result)
    (row,) = result.rows
    assert (row.layer_host_ms, row.first_host_ms, row.write_host_ms) == pytest.approx((3, 7, 5))


@pytest.mark.parametrize(("layers", "copies"), [(8, 4), (3, 3), (2, 4)])
def test_what_would_stay_in_l2_is_read_from_copies_by_turns(layers, copies, monkeypatch):
    """Three are wanted, and every replay makes whole turns."""
    monkeypatch.setattr(inputs_module, "l2_bytes", lambda device: SMALL.bytes)
    read, race, attention = {"pagefill": [], "peer": []}, runner.race, pagefill.attention

    def spy(q, k, v, *rest, **keywords):
        read["pagefill"].append((q.data_ptr(), k.data_ptr(), v.data_ptr()))
        return attention(q, k, v, *rest, **keywords)

    def peer(x):
        run = peers.contiguous_sdpa(x)
        return lambda: read["peer"].append((x.q.data_ptr(), x.k.data_ptr(), x.v.data_ptr())) or run()

    def replay_twice(timers, *rest):
        timings = race(timers, *rest)
        for name, timer in timers.items():
            read[name].clear()
            timer.replay(), timer.replay()
        return timings

    monkeypatch.setattr(pagefill, "attention", spy)
    monkeypatch.setattr(runner, "race", replay_twice)
    result = measure(Workload("small", "", {"pagefill": SMALL}), peers={"peer": peer}, layers=layers)
    assert [(row.copies, row.right) for row in result.rows] == [(copies, True)] * 2
    turns = read["pagefill"][:copies]
    assert len({address for copy in turns for address in copy}) == 3 * copies
    assert all(calls == turns * (len(calls) // copies) for calls in read.values())


def test_ceilings_count_a_products_operations_and_a_copys_bytes_both_ways(clock, monkeypatch):
    def race(timers, *_):
        return {name: timing.Timing(2.0, 0.0) for name, timer in timers.items() if timer.replay().any()}

    monkeypatch.setattr(ceilings, "race", race)
    found = ceilings.measure([torch.bfloat16], CPU, BRIEF, shrink=16)
    assert found == Ceilings({"float32": pytest.approx(64**3 / 1e9)}, pytest.approx(2**24 / 1e6))


@pytest.mark.parametrize(("tflops", "gbps"), [(1.0, 1e6), (1e6, 1.0)])
def test_the_share_is_of_the_ceiling_that_binds(tflops, gbps):
    limits = Ceilings({"bfloat16": tflops}, gbps)
    (row,) = measure(Workload("small", "", {"pagefill": SMALL}), ceilings=limits).rows
    assert row.share == pytest.approx(row.tflops if tflops == 1 else row.gbps)


def test_drawn_batches_are_legal_varied_and_fixed_by_their_seed():
    draws = [draw_batch(seed) for seed in range(200)]
    assert len(set(draws)) == 200
    assert all(0 < new <= total for setup in draws for new, total in setup.requests)
    assert {setup.new_tokens for setup in draws} == {512, 2048, 4096, 8192}
    assert workloads.select(["random-199"])[0].setup == draws[199]
    assert [setup.kv_tokens for setup in draws[:2]] == [21276, 32787]


def test_builds_are_timed_in_new_processes_and_leave_the_users_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CACHE_DIR", str(tmp_path))
    result = measure(WORKLOADS["builds"], backend="cpu")
    assert result.failures == {} and len(result.figures) == 4 and min(result.figures.values()) > 0
    assert list(tmp_path.iterdir()) == []


def test_building_ahead_reaches_both_paths_without_any_work(monkeypatch):
    calls = []
    monkeypatch.setattr(
        pagefill, "attention", lambda q, k, v, batch, **keywords: calls.append((keywords["path"], batch))
    )
    runner.build_ahead(workloads.select(["long-*"]), Settings(CPU))
    assert [path for path, _ in calls] == ["direct", "gather"]
    assert not any(batch._table.cu_seqlens_q.any() for _, batch in calls)


def test_command_writes_json_and_takes_further_contenders(tmp_path, capsys):
    file = tmp_path / "results.json"
    flags = ["cpu-mixed", "--backend=cpu", "--shrink=64", "--rounds=1", f"--json={file}"]
    assert bench.main(flags, {"mine": peers.contiguous_sdpa}) == 0
    report = json.loads(file.read_text())
    assert (report["version"], report["shrink"]) == (2, 64)
    assert [row["name"] for row in report["results"][0]["rows"]] == ["pagefill", *SDPA, "mine"]
    assert "lengths divided by 64" in capsys.readouterr().out


def test_wrong_result_fails_the_command_and_keeps_the_other_workloads(tmp_path, capsys, monkeypatch):
    attention = pagefill.attention

    def skips_bf16(q, *operands, **keywords):
        return keywords["out"] if q.dtype == torch.bfloat16 else attention(q, *operands, **keywords)

    skips_bf16.__wrapped__ = attention
    monkeypatch.setattr(pagefill, "attention", skips_bf16)
    file = tmp_path / "results.json"
    flags = ["--backend=cpu", "--shrink=64", "--rounds=1", "--peers=none", f"--json={file}"]
    assert main(["bench", "cpu-long-bf16", "cpu-long", *flags]) == 1
    bad, good = json.loads(file.read_text(), parse_constant=pytest.fail)["results"]
    assert "wrong result" in bad["failures"]["pagefill"] and good["failures"] == {}
    assert "failed: cpu-long-bf16\n" in capsys.readouterr().out
