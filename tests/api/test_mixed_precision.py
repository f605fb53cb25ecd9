"""`mixed_precision`: long requests are near the reference, and all else is as exact as without it."""

import pytest
import torch

import pagefill
from case_bounds import faults
from cases import E4M3, FP16, FP32, Case, build, check, draw
from pagefill.runtime import mixed_kernel
from pagefill.spec import mixed_precision

# Two long requests, among a decode, a short prompt, an empty one, and a chunk with too few rows.
BATCH = Case(
    requests=((1, 6000), (530, 6100), (90, 90), (0, 40), (100, 5000), (601, 4600)),
    padding=3,
    q_heads=8,
    head_size=128,
    mixed_precision=True,
)
ONE = BATCH.but(requests=((512, 8192),), padding=0)
FP8_ERROR = 0.06
"""With normal inputs the distant keys have most of the weight, and P and V each have 3% of error."""

hopper = pytest.mark.parametrize("backend", ["hopper"], indirect=True)


@pytest.fixture(autouse=True)
def low_costs(request, monkeypatch):
    """So that requests of a few thousand keys are long."""
    if "the_rule" not in request.node.name:
        monkeypatch.setattr(mixed_precision, "COSTS", mixed_precision.Costs(1024, 2048))


def is_long(case, q_len, kv_len):
    rows, costs = q_len * case.q_heads // case.kv_heads, mixed_precision.COSTS
    return min(rows, kv_len) > 0 and costs.key / rows + costs.row / (kv_len - q_len // 2) < 1


def rows_of(case):
    """Each request's, and whether it is long; and then the padding's."""
    start = 0
    for q_len, kv_len in [*case.requests, (case.padding, 0)]:
        yield slice(start, start + q_len), is_long(case, q_len, kv_len)
        start += q_len


def judge(call, results, most=FP8_ERROR, lse_most=0.03, units=1):
    """`units` are the sizes of V's channels, so that no one of them decides a row's error."""
    (out, lse), expected = results, call.expected()
    for rows, long in rows_of(call.case):
        wrong = faults(out[rows], expected.out[rows], expected.out_bound[rows])
        if long:
            assert (out[rows] - expected.out[rows]).norm() < most * expected.out[rows].norm()
            error, size = ((x[rows] / units).norm(dim=-1) for x in (out - expected.out, expected.out))
            assert (error / size).max() < 4 * most
            assert (lse[rows] - expected.lse[rows]).abs().max() < lse_most
        else:
            assert not wrong.any()
            assert not faults(lse[rows], expected.lse[rows], expected.lse_bound[rows]).any()


def exact(call, backend):
    call.case = call.case.but(mixed_precision=False)
    results = call.run(backend, "auto")
    call.case = call.case.but(mixed_precision=True)
    return results


@hopper
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": FP16, "head_size": 64, "layout": "vllm", "form": "page_list", "holder": "int64"},
        {"head_size": 256, "softcap": 5.0, "layout": "head_major", "strided_q": True},
        {"head_size": 256, "form": "varlen", "layout": "slots", "out_dtype": FP32},
        {"layout": "vectorized", "page_size": 2048, "sink_logits": True, "scale": -0.05},
        {"form": "token_table", "page_size": 1, "q_heads": 14, "softcap": 30.0},
        {"q_scale": "number", "k_scale": "number", "v_scale": "number"},
        {"requests": ((9000, 9000),), "q_heads": 2},
        {"requests": ((2048, 40000),), "q_heads": 1, "kv_heads": 1},  # whose keys are split
    ],
    ids=str,
)
def test_long_requests_take_8_bits(backend, changes):
    call = build(BATCH.but(**changes), backend.device)
    results = call.run(backend, "auto")
    judge(call, results)
    plain, _ = exact(call, backend)
    assert all(not results[0][rows].equal(plain[rows]) for rows, long in rows_of(call.case) if long)


@hopper
def test_the_rule_as_it_stands(backend):
    call = build(BATCH.but(requests=((2000, 12000), (2000, 9000), (700, 20000), (1, 9000))), backend.device)
    assert [long for _, long in rows_of(call.case)] == [True, False, False, False, False]
    judge(call, results := call.run(backend, "auto"))
    assert not results[0][:2000].equal(exact(call, backend)[0][:2000])


@hopper
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_each_key_counts_once(backend, head_size):
    """With equal scores, lse counts the keys. V is then exact in e4m3 too, and says which they were."""
    case = BATCH.but(head_size=head_size, q_heads=14)
    data = draw(case, backend.device)
    data.q.zero_()
    data.v.copy_((data.v > 0).float() * (torch.arange(len(data.v), device=backend.device) % 3)[:, None, None])
    call = build(case, backend.device, data)
    judge(call, call.run(backend, "auto"), most=2**-7, lse_most=2e-5)


def with_bias(data):
    data.k += 30 * data.k[0]


def with_outlier_channels(data):
    data.k[..., ::37] *= 60
    data.q[..., ::37] /= 60
    data.q[..., 5] *= 20
    data.k[..., 5] /= 20
    data.v[..., 9] *= 100


def with_a_key_that_wins(key):
    def change(data):
        data.q += data.q[0, 0].clone()
        data.k[key] = 1.5 * data.q[0, 0] / 2

    return change


@hopper
@pytest.mark.parametrize(
    ("change", "most", "lse_most"),
    [
        (with_bias, FP8_ERROR, 0.03),
        (with_outlier_channels, FP8_ERROR, 0.03),
        (with_a_key_that_wins(0), 2**-6, 0.01),  # an attention sink, which is not distant
        (with_a_key_that_wins(3000), FP8_ERROR, 0.1),
    ],
    ids=["bias", "outlier-channels", "sink", "distant-key"],
)
def test_real_statistics(backend, change, most, lse_most):
    data = draw(ONE, backend.device)
    change(data)
    call = build(ONE, backend.device, data)
    judge(call, call.run(backend, "auto"), most, lse_most, data.v.std((0, 1)))


@hopper
@pytest.mark.parametrize("where", ["q", "k", "v", "entry"])
def test_nan_or_a_bad_entry_shows_and_harms_no_other_request(backend, where):
    clean, data = build(BATCH, backend.device).run(backend, "auto")[0], draw(BATCH, backend.device)
    if where != "entry":
        getattr(data, where)[100 if where == "q" else 6000 + 700] = torch.nan
    call = build(BATCH, backend.device, data)
    if where == "entry":
        call.table["block_table"][1, 50] = 2**30
    out, _ = call.run(backend, "auto")
    assert out[100 if where == "q" else slice(1, 531)].isnan().all()
    assert out[:1].equal(clean[:1]) and out[531:].equal(clean[531:])
    assert where != "q" or out.isnan().any(-1).any(-1).sum() == 1


@hopper
def test_keys_that_do_not_fit_the_copy_are_taken_in_16_bits(backend, monkeypatch):
    monkeypatch.setattr(mixed_kernel, "max_distant_keys", lambda *_: 2048)
    call = build(BATCH.but(spare_entries=5), backend.device)
    (out, lse), expected = call.run(backend, "auto"), call.expected()
    judge(call, (out, lse))
    assert not faults(out, expected.out, expected.out_bound)[531:].any()


@hopper
@pytest.mark.parametrize("how", ["graph", "compile"])
def test_graphs_and_compiled_models(backend, how):
    call = build(BATCH, backend.device)

    def layers():
        batch = call.batch()
        return [
            pagefill.attention(call.q, call.k_cache, call.v_cache, batch, mixed_precision=True) for _ in "ab"
        ]

    eager, _ = layers()
    judge(call, (eager, call.run(backend, "auto")[1]))
    if how == "compile":
        outs = torch.compile(layers, fullgraph=True)()
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = layers()
        graph.replay()
        graph.replay()
    assert all(out.equal(eager) for out in outs)


@hopper
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"requests": ((1, 9000),) * 3}, "too short"),
        ({"window": (5000, 0)}, "window"),
        ({"cache_dtype": E4M3}, "16-bit caches"),
    ],
    ids=str,
)
def test_elsewhere_the_call_is_exact(backend, changes, reason):
    case = ONE.but(**changes)
    check(case, backend, "auto")
    assert reason in build(case, backend.device).explain(backend, "auto").reason


@hopper
def test_a_batch_that_only_seems_long_is_exact(backend):
    case = BATCH.but(requests=((300, 3000),) * 4, spare_entries=500)
    assert "in 8 bits" in build(case, backend.device).explain(backend, "auto").reason
    check(case, backend, "auto")


@hopper
def test_beside_many_decodes_a_long_request_is_exact(backend):
    check(ONE.but(requests=(*ONE.requests, *[(1, 8000)] * 6)), backend, "auto")


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_other_backends_are_exact_and_say_so(backend):
    case = Case(mixed_precision=True)
    check(case, backend, "auto")
    assert "exact: only the hopper backend" in build(case, backend.device).explain(backend, "auto").reason


def test_it_is_refused_with_invariant(backend):
    with pytest.raises(pagefill.PagefillError, match="mixed_precision cannot go with invariant"):
        build(Case(mixed_precision=True, invariant=True), backend.device).run(backend, "auto")
