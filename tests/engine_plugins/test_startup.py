"""What the plugins say when an engine starts."""

import logging
from pathlib import Path

import pytest
import torch

from pagefill.engines._startup import TESTED, announce


@pytest.mark.parametrize(("release", "warnings"), [("0.35.0", 0), ("0.35.0+cu130", 0), ("0.35.1", 1)])
def test_one_line_and_one_warning_of_an_untested_release(caplog, release, warnings):
    announce.cache_clear()
    with caplog.at_level(logging.INFO, "vllm.pagefill"):
        for _ in range(2):
            announce("vLLM", release, torch.device("cpu"))
    line, *others = caplog.messages
    assert line.endswith("its cpu backend on the CPU")
    assert others == ["pagefill was tested with vLLM 0.35.0, and this is 0.35.1"] * warnings


def test_the_tested_releases_are_those_that_the_tests_install():
    pins = (Path(__file__).parents[1] / "engines/requirements-no-deps.txt").read_text().split()
    assert {f"{engine.lower()}=={release}" for engine, release in TESTED.items()} <= set(pins)
