"""Which backend and path run, and what the layers of a batch share."""

import pytest
import torch

import pagefill
from api_support import counting, counting_plans, problem_of
from cases import E4M3, Case, build, check, check_call
from conftest import Backend
from pagefill import PagefillError, backends
from pagefill.jit import recording, streams
from pagefill.kv import on_cpu
from pagefill.planner.host import CpuPlanner
from pagefill.runtime import dispatch, memo, path_choice, signature
from pagefill.spec.batch_state import BatchState
from pagefill.spec.warm_flags import Layer

SMALL = Case(requests=[(3, 40), (1, 9)])


def layer(call, batch, **keywords):
    return pagefill.attention(call.q, call.k_cache, call.v_cache, batch, **keywords)


def test_status_names_every_backend():
    status = backends.status()
    assert set(status) == {"hopper", "triton", "cpu"}
    assert status["cpu"] is None
    assert (status["triton"] is None) == torch.cuda.is_available()


def test_explain_says_what_would_run_and_runs_nothing(backend, path):
    call = build(SMALL, backend.device)
    batch = call.batch()
    said = pagefill.explain(call.q, call.k_cache, call.v_cache, batch, backend=backend.name, path=path)
    assert (said.backend, said.path) == (backend.name, path)
    assert said.gather_route == ("helper" if path == "gather" else None)
    assert all(part in str(said) for part in (said.backend, said.path, said.build, said.reason))
    assert batch._states == {}


def test_fifteen_layers_plan_once(backend, path):
    call = build(SMALL, backend.device)
    batch, keywords = call.batch(), {"path": path, "backend": backend.name}
    kernels = pagefill.runtime.gather_indices.kernels_for(backend.device)
    with (
        counting_plans(backend.device) as plan,
        counting(kernels, "gather_indices") as indices,
    ):
        for number in range(15):
            pagefill.attention(
                call.q,
                call.k_cache.clone(),
                call.v_cache.clone(),
                batch,
                scale=0.1 + number / 100,
                **keywords,
            )
        assert (plan.call_count, indices.call_count) == (1, path == "gather")
        for _ in range(2):
            layer(call, batch, window=(7, 0), **keywords)
        assert (plan.call_count, indices.call_count) == (2, path == "gather")
        layer(call, call.batch(), **keywords)
        assert plan.call_count == 3


def test_each_stream_and_capture_plans_for_itself(path, monkeypatch):
    call = build(SMALL, "cpu")
    batch, places = call.batch(), [(0, 0, None), (0, 7, None), (0, 7, 1), (0, 7, 2)]
    with counting(CpuPlanner, "plan") as plan, counting(on_cpu, "gather_indices") as indices:
        for now in places * 2:
            monkeypatch.setattr(dispatch, "stream_of", lambda index, now=now: now)
            layer(call, batch, path=path)
    assert (plan.call_count, indices.call_count) == (4, 4 * (path == "gather"))


def test_the_capture_id_is_asked_for_only_in_a_capture(monkeypatch):
    def query(stream, status, number, *rest):
        number._obj.value = 2**40 + stream.value
        return 0

    state = {
        "_cuda_getDevice": 1,
        "_cuda_getCurrentRawStream": 2**33,
        "_cuda_isCurrentStreamCapturing": False,
    }
    for name in state:
        monkeypatch.setattr(torch._C, name, lambda *_, name=name: state[name], raising=False)
    monkeypatch.setattr(streams, "_capture_query", lambda: query)
    assert (streams.stream_of(0), streams.stream_of(1)) == (None, (1, 2**33, None))
    state["_cuda_isCurrentStreamCapturing"] = True
    assert streams.stream_of(1) == (1, 2**33, 2**40 + 2**33)


def test_no_tokens_need_no_plan(backend, path):
    call = build(Case(requests=[(0, 20)]), backend.device)
    batch = call.batch()
    out, lse = layer(call, batch, return_lse=True, backend=backend.name, path=path)
    assert (out.shape, lse.shape, batch._states) == ((0, 4, 64), (0, 4), {})


def test_the_check_switch_reads_the_table_at_every_call(backend, monkeypatch):
    call = build(SMALL, backend.device)
    batch = call.batch()
    layer(call, batch, backend=backend.name)
    call.table["block_table"][1, 0] = 999
    monkeypatch.setenv("PAGEFILL_CHECK", "1")
    with pytest.raises(PagefillError, match=r"block_table\[1, 0\] is 999, in request 1"):
        layer(call, batch, backend=backend.name)


def test_remembered_checks_are_bounded(monkeypatch):
    monkeypatch.setattr(signature, "MAX_CALLS", 4)
    call = build(SMALL, "cpu")
    for number in range(10):
        layer(call, call.batch(), scale=3.0 + number)
    assert 0 < len(memo._calls) <= 4


MANY, VERY_MANY = path_choice.MIN_ROWS_PER_KEY, path_choice.MIN_ROWS_TO_TRANSPOSE


@pytest.fixture
def any_layer_is_long(monkeypatch):
    monkeypatch.setattr(path_choice, "MIN_MULTIPLICATIONS", 0)


def preference(changes, keywords, tokens, bound, v_transposed=False, device="cuda"):
    call = build(SMALL.but(**changes), "cpu")  # two requests, and a group of two
    table = call.batch()._table._replace(max_kv_tokens=bound)
    problem = problem_of(call, table, **keywords)
    return path_choice.prefers_gather(
        problem._replace(device=torch.device(device)), table, tokens, v_transposed
    )


@pytest.mark.parametrize(
    ("changes", "keywords", "tokens", "bound", "gathers"),
    [
        ({"page_size": 1}, {}, MANY, MANY, True),
        ({"cache_dtype": E4M3}, {}, MANY, MANY, True),
        ({"form": "token_table"}, {}, MANY, MANY, True),
        ({"form": "token_table", "run": 16}, {}, MANY, MANY, False),
        ({"form": "token_table", "run": 16, "layout": "slots"}, {}, MANY, MANY, False),
        ({"form": "token_table", "run": 16, "page_size": 4}, {}, MANY, MANY, True),
        ({"form": "token_table", "run": 12}, {}, MANY, MANY, True),
        ({}, {}, MANY, MANY, False),
        ({"dtype": E4M3}, {}, VERY_MANY, VERY_MANY, False),
        ({"form": "varlen", "layout": "slots"}, {}, MANY, MANY, False),
        ({"page_size": 1}, {}, MANY - 1, MANY, False),
        ({"page_size": 1}, {}, MANY, None, False),
        ({"page_size": 1}, {}, MANY, MANY * path_choice.MAX_KEYS_PER_TOKEN + 1, False),
        ({"page_size": 1}, {}, 2**28, path_choice.MAX_GATHER_BYTES // 512 + 1, False),
        ({"page_size": 1}, {"window": (9, 0)}, MANY, MANY, False),
        ({"page_size": 1}, {"invariant": True}, MANY, MANY, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("any_layer_is_long")
def test_the_rule_of_auto(changes, keywords, tokens, bound, gathers):
    assert preference(changes, keywords, tokens, bound)[0] == gathers
    assert not preference(changes, keywords, tokens, bound, device="cpu")[0]


@pytest.mark.parametrize(
    ("changes", "keywords", "tokens", "bound", "gathers", "reason"),
    [
        ({}, {}, VERY_MANY, VERY_MANY, True, "V needs transposing"),
        ({"form": "varlen", "layout": "slots"}, {}, VERY_MANY, VERY_MANY, True, "V needs transposing"),
        ({"page_size": 1}, {}, MANY, MANY, True, "runs of 1"),
        ({}, {}, VERY_MANY - 1, VERY_MANY, False, "too few query rows"),
        ({}, {}, VERY_MANY, None, False, "needs max_kv_tokens"),
        ({}, {}, VERY_MANY, VERY_MANY * path_choice.MAX_KEYS_PER_TOKEN + 1, False, "too large"),
        ({}, {"window": (9, 0)}, VERY_MANY, VERY_MANY, False, "no query sees"),
        ({}, {"invariant": True}, VERY_MANY, VERY_MANY, False, "invariant"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("any_layer_is_long")
def test_the_rule_of_auto_where_v_is_transposed(changes, keywords, tokens, bound, gathers, reason):
    found, why = preference({"dtype": E4M3, **changes}, keywords, tokens, bound, v_transposed=True)
    assert found == gathers and reason in why


@pytest.mark.parametrize("cache", [{"cache_dtype": E4M3}, {"page_size": 1}], ids=str)
@pytest.mark.parametrize(
    ("new", "keys", "gathers"), [(512, 512, False), (512, 4000, False), (512, 4096, True), (2048, 2048, True)]
)
def test_a_short_layer_is_not_gathered(cache, new, keys, gathers):
    found, why = preference({"q_heads": 32, "kv_heads": 8, "head_size": 128, **cache}, {}, 2 * new, 2 * keys)
    assert found == gathers and ("too short" in why) != gathers


TOKEN_PAGES = SMALL.but(dtype=E4M3, form="page_list_full", page_size=1)


def test_only_hopper_transposes_v_and_so_reuses_no_page_list(backend):
    route = build(TOKEN_PAGES, backend.device).explain(backend, "gather").gather_route
    assert route == ("helper" if backend.name == "hopper" else "reuse")


def test_a_view_of_k_is_not_transposed_and_each_route_has_its_own_plan(monkeypatch):
    monkeypatch.setattr(backends.load("cpu"), "transposes_v", lambda problem: not problem.latent)
    call = build(TOKEN_PAGES, "cpu")
    batch = call.batch()
    problem = problem_of(call, batch._table)
    found, state = [], BatchState(batch._table)
    with counting(CpuPlanner, "plan") as plan, counting(backends.load("cpu"), "kernel_for") as kernel_for:
        for latent in (False, True):
            setting = path_choice.Setting(problem._replace(latent=latent), "cpu", "gather", 16)
            chosen = path_choice.choose(setting, batch._table, len(call.q))
            dispatch.kept_plan(state, setting, chosen, len(call.q))
            found.append((kernel_for.call_args.args[0].v_transposed, chosen.route.name))
    assert found == [(True, "helper"), (False, "reuse")]
    assert plan.call_count == 2


@pytest.mark.parametrize("head_size", [100, 111])
def test_auto_takes_the_next_backend_that_can_run_a_call(head_size):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    call = Layer(4, 2, head_size).example()
    with recording.into(recording.Recording(recording.Gpu("sm_90", 132), False, {})):
        said = pagefill.explain(**call)
        assert said.backend == "triton" and f"head size {head_size}" in said.reason
        with pytest.raises(PagefillError, match=f"head size {head_size}"):
            pagefill.explain(**call, backend="hopper")


@pytest.mark.parametrize("head_size", [100, 111])
def test_auto_runs_what_hopper_refuses(gpu, head_size):
    check(SMALL.but(head_size=head_size), Backend("auto", gpu), "auto")


@pytest.mark.parametrize("name", ["kv_lens", "cu_seqlens_q"])
def test_the_check_switch_notices_a_stale_batch(backend, path, name, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CHECK", "1")
    call = build(SMALL, backend.device)
    batch = call.batch()
    for _ in range(2):
        layer(call, batch, backend=backend.name, path=path)
    call.table[name][1] -= 1
    with pytest.raises(PagefillError, match=f"{name} has changed since its batch was planned"):
        layer(call, batch, backend=backend.name, path=path)
    check_call(call, backend, path)


def test_a_latent_cache_is_gathered_once():
    call = build(SMALL.but(layout="latent", value_size=32), "cpu")
    with counting(on_cpu, "gather_rows") as rows:
        out = layer(call, call.batch(), path="gather")
    assert [arguments.args[2] for arguments in rows.call_args_list] == [None]
    torch.testing.assert_close(out, layer(call, call.batch(), path="direct"))
