"""The reference against PyTorch and worked examples, and the bounds against near misses."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from case_faults import describe_faults
from case_layouts import LAYOUTS
from case_tables import FORMS
from cases import BF16, E4M3, FP16, Case, build, draw
from pagefill import Batch, PagefillError, reference

SMALL = Case([(7, 40), (0, 3), (5, 2)], padding=1, head_size=16)


def row_mask(q_len, kv_len, rule=None, **options):
    """What each query sees, drawn as a row of `x` and `.`. One-hot values make the output the weights."""
    q, k, v = torch.zeros(q_len, 1, 1), torch.zeros(kv_len, 1, 1), torch.eye(kv_len)[:, None]
    weights = reference.attention(
        q, k, v, Batch.from_varlen([0, q_len], [0, kv_len], **rule or {}), **options
    )
    return ["".join("x" if weight else "." for weight in row) for row in weights[:, 0]]


def flags(*rows):
    return [mark == "x" for row in rows for mark in row]


def test_what_a_query_sees():
    assert row_mask(2, 4) == ["xxx.", "xxxx"]
    assert row_mask(3, 2) == ["..", "x.", "xx"]
    assert row_mask(2, 3, causal=False) == ["xxx", "xxx"]
    assert row_mask(2, 6, window=(1, 5)) == ["...xx.", "....xx"]
    assert row_mask(3, 6, window=(0, 1), causal=False) == ["...xx.", "....xx", ".....x"]
    assert row_mask(2, 6, window=(1, 0), sink_tokens=2) == ["xx.xx.", "xx..xx"]
    assert row_mask(2, 2, window=(0, 0), sink_tokens=2) == ["x.", "xx"]
    assert row_mask(2, 6, window=(np.int64(1), np.int32(5))) == ["...xx.", "....xx"]


def test_what_a_query_sees_under_a_rule():
    assert row_mask(2, 3, {"mask": flags("x.x", "...")}) == ["x.x", "..."]
    assert row_mask(2, 4, {"mask": flags("xxxx", ".xxx")}, window=(0, 0), sink_tokens=1) == ["x.x.", "...x"]
    assert row_mask(3, 4, {"key_ranges": [[-3, 2], [1, 9], [3, 1]]}) == ["xx..", ".xxx", "...."]
    tree = {"tree_mask": flags("x..", "xx.", "x.x")}
    assert row_mask(3, 5, tree) == ["xxx..", "xxxx.", "xxx.x"]
    assert row_mask(3, 5, tree, window=(1, 0)) == [".xx..", "..xx.", "..x.x"]
    assert row_mask(3, 2, tree) == ["..", "x.", ".x"]


def test_scores_by_hand():
    q, k, v = torch.full((1, 1, 1), 2.0), torch.tensor([[[3.0]], [[-1.0]]]), torch.tensor([[[8.0]], [[4.0]]])
    out, lse = reference.attention(
        *(q, k, v, Batch.from_varlen([0, 1], [0, 2])),
        **{"scale": 0.5, "softcap": 2.0, "q_scale": 3.0, "k_scale": 0.25, "v_scale": 0.5},
        alibi_slopes=torch.tensor([0.25]),
        sink_logits=torch.tensor([1.0]),
        return_lse=True,
    )
    far, near, sink = math.exp(2 * math.tanh(2.25 / 2) - 0.25), math.exp(2 * math.tanh(-0.75 / 2)), math.e
    assert out.item() == pytest.approx((4 * far + 2 * near) / (far + near + sink), rel=1e-14)
    assert lse.item() == pytest.approx(math.log(far + near + sink), rel=1e-14)


def test_against_pytorch():
    case = SMALL.but(requests=[(7, 40)], padding=0, value_size=8)
    data = draw(case, "cpu")
    q, k, v = (x.bfloat16().double().transpose(0, 1) for x in (data.q, data.k, data.v))
    wanted = scaled_dot_product_attention(q, k, v, torch.ones(7, 40).tril(33).bool(), enable_gqa=True)
    torch.testing.assert_close(
        build(case, "cpu", data).reference(), wanted.transpose(0, 1), rtol=0, atol=1e-14
    )


@pytest.mark.parametrize(
    "changes",
    [{"layout": layout} for layout in LAYOUTS if layout != "latent"]
    + [{"form": form, "layout": "slots"} for form in FORMS],
    ids=str,
)
def test_layouts_and_forms_mean_the_same(changes):
    case = SMALL.but(window=(9, 0), k_scale="token", v_scale="head")
    assert torch.equal(build(case.but(**changes), "cpu").reference(), build(case, "cpu").reference())


@pytest.mark.parametrize("rows", [[12, 0, 11, 0, -3], torch.tensor([3]), slice(2, None, 5), []], ids=str)
def test_rows_picks_from_the_whole_result(rows, monkeypatch):
    call = build(SMALL.but(rule="tree_mask", alibi="request", q_scale="token", sink_logits=True), "cpu")
    arguments = call.q, call.k_cache, call.v_cache, call.batch()
    whole = reference.attention(*arguments, **call.options, return_lse=True)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 1)
    picked = reference.attention(*arguments, **call.options, return_lse=True, rows=rows)
    torch.testing.assert_close(picked, [result[rows] for result in whole], rtol=0, atol=1e-13)


def test_a_seen_entry_of_minus_one_does_not_wrap_around():
    cache = torch.zeros(2, 4, 1, 8)
    with pytest.raises(PagefillError, match="request 0"):
        reference.attention(torch.zeros(1, 1, 8), cache, cache, Batch.from_block_table([0, 1], [[-1]], [4]))


@pytest.mark.parametrize("window", [3, 100, 2000])
def test_the_bounds_catch_one_key_too_many(window):
    case = Case([(8, 3000)], window=(window, 0))
    call = build(case.but(window=(window + 1, 0)), "cpu")
    out, lse, _, _ = call.expected()
    report = describe_faults(case, out.bfloat16(), lse.float(), build(case, "cpu").expected())
    assert report.startswith("out:")
    assert "request 0 (8, 3000): rows " in report


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3], ids=str)
@pytest.mark.parametrize("scale", [0.0, 0.125, 0.6])
@pytest.mark.parametrize("top_weight", [100.0, 256.0])
def test_the_bounds_allow_rounded_weights(dtype, scale, top_weight):
    case = Case([(300, 300)], dtype=dtype, q_heads=2, scale=scale)
    data = draw(case, "cpu")
    q, k, v = (x.to(dtype).float().transpose(0, 1) for x in (data.q, data.k, data.v))
    scores = scale * q @ k.mT + torch.full((300, 300), -torch.inf).triu(1)
    weights = top_weight * (scores - scores.amax(-1, keepdim=True)).exp()
    out = weights.to(dtype).float() @ v / weights.sum(-1, keepdim=True)
    call = build(case, "cpu", data)
    out, lse = out.transpose(0, 1).to(call.out.dtype), scores.logsumexp(-1).T
    assert describe_faults(case, out, lse, call.expected()) == ""
