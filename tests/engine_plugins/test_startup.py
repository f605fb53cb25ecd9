"""What the plugins say when an engine starts."""

import logging
import threading
from pathlib import Path

import pytest
import torch

from pagefill import PagefillError
from pagefill.engines import _startup
from pagefill.engines._startup import TESTED, announce
from pagefill.jit import recording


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


def test_mixed_precision_is_refused_with_an_engines_invariance(monkeypatch):
    _startup.require_one_rounding(True, "--its-switch")
    monkeypatch.setenv("PAGEFILL_MIXED_PRECISION", "1")
    _startup.require_one_rounding(False, "--its-switch")
    with pytest.raises(PagefillError, match="PAGEFILL_MIXED_PRECISION cannot go with --its-switch"):
        _startup.require_one_rounding(True, "--its-switch")


def test_builds_run_beside_the_start_and_only_later_ones_are_warned_of(monkeypatch, caplog):
    gpu, may_end, built, rooms = torch.device("cuda"), threading.Event(), [], []

    def build(name):
        assert may_end.wait(60)
        recording.note_build(name)
        built.append(name)

    def call(name):
        job = recording.Job(name, lambda: name in built or build(name), False)
        return lambda: recording.required().jobs.setdefault(name, job)

    monkeypatch.setattr(recording, "_real_gpu", lambda device: recording.Gpu("sm_90", 132))
    monkeypatch.setattr(recording, "_warns", True)  # as when a draft model follows its target
    monkeypatch.setattr(_startup, "reserve_gather_room", rooms.append)
    _startup.start_builds([call("guessed")], gpu)
    assert built == rooms == []
    may_end.set()
    _startup.finish_builds([call("copy_lines")], gpu)
    assert (sorted(built), rooms, caplog.messages) == (["copy_lines", "guessed"], [gpu], [])
    build("late")
    assert caplog.messages == ["pagefill is building a kernel while serving: late"]
