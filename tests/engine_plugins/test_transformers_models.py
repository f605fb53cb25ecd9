"""A sample of `make test-transformers`: model types for each way in which models treat their attention."""

import logging

import pytest

import pagefill

transformers = pytest.importorskip("transformers")
import sweep  # noqa: E402
import tiny_models  # noqa: E402
from pagefill.engines import transformers as backend  # noqa: E402

STATIC = "even, static cache"


@pytest.mark.parametrize(
    ("model_type", "status", "case"),
    [
        ("bloom", "own attention", STATIC),  # which needs a mask even where that is plainly causal
        ("mpt", "own attention", STATIC),
        ("mpnet", "own attention", "right"),  # adds its mask to the scores
        ("gpt_neo", "own attention", "left"),  # looks its attention's class up by name
        ("deepseek_v4", "matches", "left"),  # extends its mask with floats
        ("pegasus_x", "matches", STATIC),  # is causal, and does not say so
        ("splinter", "matches", "even"),  # is not causal, and does not say so
        ("bridgetower", "matches", "even"),  # is not causal, and says that it is
        ("gemma4_text", "matches", "last four"),  # slices its mask for the layers that share K and V
        ("phimoe", "matches", "generate_batch"),  # has its window only in the mask
        ("got_ocr2", "matches", "generate_batch"),  # has its own attention for images alone
        ("glm_moe_dsa", "matches", "left, dynamic cache"),  # passes the indices of its keys
        ("t5", "refused", None),  # adds a position bias
    ],
)
def test_a_model_type(model_type, status, case):
    if model_type not in tiny_models.MODEL_TYPES:
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    outcome = sweep.outcome_of(model_type)
    assert outcome["status"] == status, outcome
    assert case in outcome["errors"] if case else "another attn_implementation" in outcome["why"]


def test_the_sweep_sees_a_wrong_result(monkeypatch):
    attention = pagefill.attention
    monkeypatch.setattr(pagefill, "attention", lambda *a, **named: attention(*a, **named | {"scale": 0.26}))
    outcome = sweep.outcome_of("splinter")
    assert outcome["status"] == "differs"


def test_a_model_that_never_calls_pagefill_says_so_once(caplog, monkeypatch):
    backend.register()
    monkeypatch.setattr(backend, "_warned", set())
    with caplog.at_level(logging.WARNING, "pagefill"):
        *_, model = (tiny_models.build(name, "", "pagefill") for name in ("llama", "bloom", "bloom"))
    said = [record.message for record in caplog.records if record.name == "pagefill"]
    assert len(said) == 1 and "BloomForCausalLM has an attention of its own" in said[0]
    with pytest.raises(pagefill.PagefillError, match="use generate"), backend.continuous_batching(model):
        pass
