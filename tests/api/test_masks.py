"""What a query sees: causality, windows, sink tokens and the batch's own rules."""

import pytest
import torch

from case_tables import HOLDERS
from cases import Case, build, check, check_call, draw

RULES = ["mask", "tree_mask", "key_ranges"]
REQUESTS = [(270, 900), (1, 333), (0, 40), (19, 19), (40, 25), (6, 0), (33, 640)]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 1), (37, 5), (127, 0), (128, 128), (300, -1), (-1, 20), (-1, -1), (2**40, 2**40)],
    ids=str,
)
def test_windows(backend, path, causal, window):
    check(Case(REQUESTS, causal=causal, window=window), backend, path)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("sink_tokens", [1, 4, 130, 10_000])
def test_sink_tokens(backend, path, causal, sink_tokens):
    check(Case(REQUESTS, causal=causal, window=(50, 3), sink_tokens=sink_tokens), backend, path)


@pytest.mark.parametrize("sink_tokens", [4, 256])
def test_sink_tokens_that_touch_the_window(backend, path, sink_tokens):
    """Every row then sees whole tiles that begin left of its window."""
    case = Case([(40, 700), (1, 515), (70, 560)], head_size=128, window=(512, 0), sink_tokens=sink_tokens)
    check(case, backend, path)


def test_sink_tokens_without_a_window_change_nothing(backend, path):
    assert torch.equal(check(Case(sink_tokens=4), backend, path)[0], check(Case(), backend, path)[0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("window", "sink_tokens"), [(None, 0), ((3, 2), 2), ((200, 40), 30)], ids=str)
def test_rules(backend, path, rule, window, sink_tokens):
    check(Case(REQUESTS, padding=2, rule=rule, window=window, sink_tokens=sink_tokens), backend, path)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("holder", HOLDERS[1:])
def test_rules_however_they_are_held(backend, path, rule, holder):
    check(Case([(20, 90), (3, 200)], rule=rule, holder=holder), backend, path)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_takes_the_place_of_causal(backend, path, rule):
    case = Case([(40, 90)], rule=rule)
    data = draw(case, backend.device)
    data.rule = torch.tensor([[-5, 2**31 - 1]] * 40) if rule == "key_ranges" else torch.ones_like(data.rule)
    call = build(case, backend.device, data)
    out, _ = check_call(call, backend, path)
    everything = build(case.but(rule=None, causal=False), backend.device).reference()
    torch.testing.assert_close(out.double(), everything, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    "ranges",
    [
        pytest.param(lambda p: (p // 192 * 192, p + 1), id="chunks"),
        pytest.param(lambda p: (0, 620 if 480 <= p < 620 else p + 1), id="image_span"),
        pytest.param(lambda p: (0, max(p + 1, 500)), id="prefix_lm"),
        pytest.param(lambda p: (0, (p + 2) // 4), id="context_parallel"),
        pytest.param(lambda p: (p + 1, p), id="empty"),
        pytest.param(lambda p: (-(2**40), 2**40 + 5), id="past_32_bits"),
    ],
)
def test_key_ranges_of_real_models(backend, path, ranges):
    case = Case([(300, 700)], rule="key_ranges", holder="int64")
    data = draw(case, backend.device)
    data.rule = torch.tensor([ranges(p) for p in range(400, 700)])
    check(case, backend, path, data)


def test_a_tree_mask_may_hold_anything(backend, path):
    case = Case([(9, 200), (70, 70), (12, 5), (40, 140)], rule="tree_mask", window=(3, 2), sink_tokens=2)
    data = draw(case, backend.device)
    data.rule = torch.rand(len(data.rule), generator=torch.Generator().manual_seed(0)) < 0.2
    check(case, backend, path, data)


@pytest.mark.parametrize("rule", [None, *RULES])
@pytest.mark.parametrize("window", [None, (20, 7)], ids=str)
def test_each_row_counts_exactly_the_keys_it_sees(backend, path, rule, window):
    """With equal scores, lse is the log of a count, which no rounding can hide."""
    case = Case(REQUESTS, rule=rule, window=window, sink_tokens=3)
    data = draw(case, backend.device)
    data.q.zero_()
    call = build(case, backend.device, data)
    _, lse = call.run(backend, path)
    assert torch.equal(lse.double().exp().round(), call.expected().lse.exp().round())
