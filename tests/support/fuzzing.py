"""Property tests on Hypothesis: the same examples at every run, no database, and failures shrunk."""

import os

import pytest

hypothesis = pytest.importorskip("hypothesis")
Phase, st = hypothesis.Phase, hypothesis.strategies


def for_all(strategy, check, examples, seed, *, on_gpu=False):
    """Call `check` on that many values. The first is the simplest, with the first option of every `pick`.

    On a GPU each step of shrinking may build a kernel, so there it takes PAGEFILL_SHRINK=1.
    """
    shrinks = not on_gpu or os.environ.get("PAGEFILL_SHRINK") == "1"

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
        report_multiple_bugs=False,
    )
    @hypothesis.given(strategy)
    def run(value):
        check(value)

    run()


def pick(draw, options, weights=None):
    """One of the options, evenly or by whole weights. It shrinks towards the first."""
    if weights:
        options = [option for option, weight in zip(options, weights, strict=True) for _ in range(weight)]
    # Into a range past 100, Hypothesis mixes constants from whichever modules are loaded. A draw would then
    # change with the source, and with the tests that ran before.
    while len(options) > 100:
        first, count = draw(st.integers(0, 9)), len(options)
        options = options[first * count // 10 : (first + 1) * count // 10]
    return options[draw(st.integers(0, len(options) - 1))]


def chance(draw, percent):
    """It shrinks to False."""
    return pick(draw, [False, True], [100 - percent, percent])
