"""Scale, softcap, ALiBi and sink logits."""

import pytest
import torch

from cases import BF16, FP16, FP32, Case, build, check, check_call, draw

REQUESTS = [(150, 700), (1, 333), (12, 5), (3, 0)]


@pytest.mark.parametrize("scale", [1.0, 0.01, 0.0, -0.2])
def test_scale(backend, path, scale):
    check(Case(REQUESTS, scale=scale), backend, path)


def test_two_negative_factors(backend, path):
    call = build(Case(REQUESTS, scale=-0.2), backend.device)
    call.options["k_scale"] = -0.5
    check_call(call, backend, path)


@pytest.mark.parametrize(("softcap", "scale"), [(1.0, None), (30.0, None), (30.0, 1.5), (5.0, -0.3)])
def test_softcap(backend, path, softcap, scale):
    check(Case(REQUESTS, softcap=softcap, scale=scale), backend, path)


@pytest.mark.parametrize("alibi", ["head", "request"])
@pytest.mark.parametrize("causal", [True, False])
def test_alibi(backend, path, alibi, causal):
    check(Case(REQUESTS, alibi=alibi, causal=causal), backend, path)


def test_a_row_that_sees_no_key_has_its_sink_logit_for_lse(backend, path):
    call = build(Case(REQUESTS, padding=2, sink_logits=True), backend.device)
    _, lse = check_call(call, backend, path)
    torch.testing.assert_close(lse[-5:], call.options["sink_logits"].expand(5, 4))


def test_extreme_sink_logits(backend, path):
    case = Case(REQUESTS, sink_logits=True)
    data = draw(case, backend.device)
    data.options["sink_logits"] = torch.tensor([-torch.inf, -1000.0, 1000.0, 20.0], device=backend.device)
    check(case, backend, path, data)


def test_sink_logits_and_slopes_in_the_models_dtype(backend, path):
    call = build(
        Case(REQUESTS, rule="tree_mask", softcap=4.0, alibi="request", sink_logits=True), backend.device
    )
    for name in ("sink_logits", "alibi_slopes"):
        call.options[name] = call.options[name].bfloat16()
    check_call(call, backend, path)


def test_scores_are_scaled_then_capped_then_biased(backend, path):
    case = Case(
        REQUESTS, scale=0.5, softcap=4.0, alibi="head", sink_logits=True, window=(90, 0), sink_tokens=4
    )
    check(case, backend, path)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_out_in_fp32_is_rounded_only_once(backend, path, dtype):
    case = Case([(150, 700), (1, 5000)], dtype=dtype)
    wide, _ = check(case.but(out_dtype=FP32), backend, path)
    assert wide.dtype == FP32 and not torch.equal(wide, wide.to(dtype).float())
