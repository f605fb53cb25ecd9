"""`pagefill bench-vllm`, over engines that only note what they are asked. tests/engines has the real one."""

import importlib.util
import json

import pytest

from pagefill.bench.vllm_cases import Sample
from pagefill.bench.vllm_engine import Started
from pagefill.cli import bench_vllm, main


@pytest.fixture
def events(monkeypatch):
    events = []

    class Engine:
        def __init__(self, name):
            self.name, self.open = name, True

        def start(self, settings):
            self.backend = settings["attention_backend"]
            events.append(f"start {self.backend}")

        def started(self):
            return Started(1.0, self.backend, "a chip", "0.35.0", 70000, 40000)

        def sample(self, name, case):
            events.append(self.name)
            return Sample(0.003 if self.name == "peer" else 0.002, [7, len(self.name)])

        def close(self):
            events.extend([f"close {self.backend}"] * self.open)
            self.open = False

    monkeypatch.setattr(bench_vllm, "Engine", Engine)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    return events


def test_engines_take_turns_on_the_gpu(events, capsys):
    line = "bench-vllm model first-32k first-131000 decode-1x64k --peer FA --rounds 2"
    assert main(line.split()) == 0
    theirs = ["start FA", "peer", "peer", "close FA"]
    ours = ["start CUSTOM", "pagefill", "pagefill", "close CUSTOM"]
    assert events == theirs + ours + ours + theirs
    text = " ".join(capsys.readouterr().out.split())
    assert "first-32k 4 3.000 (3.000-3.000) 2.000 (2.000-2.000) 1.500x" in text
    assert "agree on 4 of 8" in text
    assert "first-131000 was skipped: the model's length" in text
    assert "decode-1x64k was skipped: the cache holds 40000" in text


def test_together_they_alternate_by_sample(events, tmp_path):
    line = f"bench-vllm model first-32k --together --json {tmp_path}/times.json --settings"
    assert main([*line.split(), '{"kv_cache_memory_bytes": 9}']) == 0
    assert events[:6] == ["start None", "start CUSTOM", "peer", "pagefill", "pagefill", "peer"]
    assert json.loads((tmp_path / "times.json").read_text())["seconds"]["peer"] == {"first-32k": [0.003] * 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("first-65", "case is 'first-65'"),
        ("--settings [1]", "--settings is"),
        ('--settings {"attention_backend":"X"}', "--settings has attention_backend"),
        ('--random-weights --settings {"load_format":"auto"}', "--settings has load_format"),
        ("--together", "needs kv_cache_memory_bytes"),
    ],
)
def test_bad_usage_is_refused(capsys, line, message):
    assert main(["bench-vllm", "model", *line.split()]) == 2
    assert message in capsys.readouterr().err
