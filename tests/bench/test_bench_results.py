"""Saved results: their file, tables, summary and chart, and going on after a fault."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from pagefill import PagefillError
from pagefill.bench import peers, runner, saved, summary
from pagefill.bench.results import Report, Result, Row
from pagefill.cli import bench, common, main

# Written by version 1. It stays as it is, to show that old files still load.
SAMPLE = Path(__file__).parents[1] / "bench_v1.json"
QUICK = ["--backend=cpu", "--shrink=128", "--rounds=1"]


def raced(workload, ours, theirs, group="core", spread=0.01, right=True):
    def row(name, role, ms, right=True):
        return Row(name, role, ms, spread, 1.0, 1.0, 1e-3, right)

    rows = [row("pagefill", "pagefill", ours, right), row("other", "pagefill", 0.01)]
    rows += [row("A", "peer", theirs), row("B", "peer", 2 * theirs), row("wrong", "peer", 0.01, False)]
    return Result(workload, group, "a shape", "pagefill", None, [*rows, row("guest", "guest", 0.01)])


def saved_as(path, *results, device="a card"):
    saved.save(Report(device, "hopper", {}, 8, 1, results=list(results)), path)
    return str(path)


def test_a_file_of_version_1_loads_and_saves_unchanged(tmp_path):
    report = saved.load(SAMPLE)
    assert [result.workload for result in report.results] == ["cpu-long", "cpu-mixed", "window"]
    assert report.results[0].fastest("peer").name == "SDPA contiguous"
    saved.save(report, tmp_path / "again.json")
    assert saved.load(tmp_path / "again.json") == report
    assert [path.name for path in tmp_path.iterdir()] == ["again.json"]


def test_version_1_loads_whole_and_is_never_shown_as_whole_steps(tmp_path, capsys):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[name], value) for name, value in old.items())
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(new, old, strict=True))
        return new == old

    assert holds({"version": 1, **asdict(saved.load(SAMPLE))}, json.loads(SAMPLE.read_text()))
    assert main(["bench", "--load", str(SAMPLE)]) == 0
    out = capsys.readouterr().out
    assert "one layer, without planning" in out and "step" not in out and "0.451x" in out

    report = saved.load(SAMPLE)
    old = {**json.loads(SAMPLE.read_text()), "device": common.device_name(torch.device("cpu"))}
    (file := tmp_path / "old.json").write_text(json.dumps(old))
    flags = ["--backend=cpu", "--shrink=16", "--rounds=3", f"--json={file}", "--resume"]
    assert main(["bench", "cpu-long", "cpu-fresh", *flags]) == 0
    assert saved.load(file).results[:3] == report.results
    before, _, after = capsys.readouterr().out.partition("whole steps of 2 layers")
    assert "over 2 of 2 workloads" in before and "over 1 of 1 workloads" in after
    assert main(["bench", "cpu-long", *flags, "--layers=3"]) == 2


def test_version_1s_passes_are_steps(tmp_path):
    data = json.loads(SAMPLE.read_text())
    data["results"][0]["group"] = "layers"
    first_row(data)["ms"] = 45
    (tmp_path / "old.json").write_text(json.dumps(data))
    row = saved.load(tmp_path / "old.json").results[0].rows[0]
    assert (row.step_ms, row.ms) == (45, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_again_reads_the_same(encoding, tmp_path):
    (tmp_path / "again.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert saved.load(tmp_path / "again.json") == saved.load(SAMPLE)


def first_row(data):
    return data["results"][0]["rows"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(version=3), "of version 3, and this pagefill reads 2"),
        (lambda data: data.update(version="1"), "damaged.*no version"),
        (lambda data: data.pop("device"), "damaged.*missing required field `device`"),
        (lambda data: data.update(results={}), "damaged.*Expected `array`.*results"),
        (lambda data: first_row(data).update(ms="3"), r"got `str`.*results\[0\].rows\[0\].ms"),
        (lambda data: first_row(data).update(ms=None), "got `null`.*ms"),
        (lambda data: first_row(data).update(ms=float("nan")), "holds NaN"),
        (lambda data: first_row(data).update(ms=0), "cpu-long has a time that is not positive"),
        (lambda data: first_row(data).update(role="judge"), "'judge'.*role"),
        (lambda data: first_row(data).update(step_ms=0), "cpu-long has a time that is not positive"),
        (lambda data: first_row(data).update(gbps=10**400), "damaged"),
    ],
)
def test_newer_and_damaged_files_are_refused(damage, message, tmp_path):
    data = json.loads(SAMPLE.read_text())
    damage(data)
    (tmp_path / "bad.json").write_text(json.dumps(data))
    with pytest.raises(PagefillError, match=f"bad.json .*{message}"):
        saved.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\xff\xfe\x00", SAMPLE.read_bytes()[:500], None], ids=range(5)
)
def test_what_is_not_a_report_is_refused(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    assert main(["bench", "--load", str(SAMPLE), str(tmp_path / "bad.json")]) == 2
    out, error = capsys.readouterr()
    assert out == "" and "bad.json" in error


def test_loading_prints_what_the_run_printed(tmp_path, capsys):
    file = str(tmp_path / "results.json")
    assert main(["bench", "cpu-long", *QUICK, "--json", file]) == 0
    ran = capsys.readouterr().out
    assert main(["bench", "--load", file]) == 0
    assert capsys.readouterr().out.split() == ran.partition("Done in")[0].split()


def test_the_summary_holds_the_first_variant_against_the_fastest_right_peer(tmp_path, capsys):
    results = [
        raced("a", 1, 4),
        raced("b", 1, 0.99),
        raced("c", 2, 1, "shapes"),
        raced("d", 1, 9, right=False),
    ]
    results += [
        replace(raced("e", 1, 9), entrant=None),
        replace(results[0], workload="f", rows=results[0].rows[:1]),
    ]
    verdicts = {standing.workload: standing.verdict for standing in summary.standings(results)}
    assert verdicts == {"a": "faster", "b": "level", "c": "slower", "d": "failed", "f": "no peer"}
    assert main(["bench", "--load", saved_as(tmp_path / "a.json", *results), "--markdown"]) == 0
    out = capsys.readouterr().out
    assert "| a | 1.000 | 1.00 | 1.00 | A | 4.000 | 4.00x | 1.4 | faster |" in out
    assert "| wrong | 0.01000 | 1.0 | 1.00 | 1.00 | WRONG 1.0e-03 |" in out
    assert "Geometric mean, core: 1.990x, over 2 of 4 workloads" in out
    assert "Geometric mean, all: 1.256x, over 3 of 5 workloads" in out
    assert "Slower by more than the spread: c\n" in out


def test_files_of_one_device_share_a_summary_and_the_last_wins(tmp_path, capsys):
    files = [
        saved_as(tmp_path / "a.json", raced("a", 1, 9), raced("b", 1, 2), raced("c", 1, 7, "shapes")),
        saved_as(tmp_path / "b.json", raced("a", 1, 8)),
        saved_as(tmp_path / "c.json", raced("a", 1, 3), device="another card"),
    ]
    assert main(["bench", "core", "--load", *files]) == 0
    means = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Geometric")]
    assert [line.split()[3] for line in means] == ["4.000x,", "3.000x,"]
    assert main(["bench", "--load", *files, "--chart", str(tmp_path / "chart.svg")]) == 2
    assert not (tmp_path / "chart.svg").exists()


def test_the_chart_shows_wins_losses_and_failures(tmp_path):
    pytest.importorskip("matplotlib")
    file = saved_as(
        tmp_path / "a.json", raced("won", 1, 4), raced("lost", 2, 1), raced("x", 1, 1, right=False)
    )
    for name in ("chart.svg", "again.svg", "chart.png"):
        assert main(["bench", "--load", file, "--chart", str(tmp_path / name)]) == 0
    texts = {element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {"won", "4.00x", "lost", "0.50x", "failed", "core: geometric mean 1.41x"} <= texts
    assert (tmp_path / "chart.svg").read_bytes() == (tmp_path / "again.svg").read_bytes()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_resumes_without_the_contender_that_ended_the_devices_context(tmp_path, monkeypatch):
    lost, entered = [], []
    for module in (runner, bench):
        monkeypatch.setattr(module, "is_lost", lambda device: bool(lost))

    def faulting(inputs):
        entered.append(len(inputs.setup.requests))
        if entered[-1] == 2:
            lost.append(True)
            raise RuntimeError("an illegal memory access")
        return peers.contiguous_sdpa(inputs)

    file = tmp_path / "results.json"
    flags = ["cpu-long", "cpu-fresh", "cpu-mixed", *QUICK, f"--json={file}", "--resume"]
    assert bench.main(flags, {"mine": faulting}) == bench.DEVICE_LOST
    before = saved.load(file)
    lost.clear()
    assert bench.main(flags, {"mine": faulting}) == 0
    after = saved.load(file)
    assert entered == [1, 2, 16]
    assert (after.results[0], after.ceilings) == (before.results[0], before.ceilings)
    assert [len(result.rows) for result in after.results] == [3, 2, 3]
    assert "ended the GPU's context" in after.results[1].absent["mine"]
    assert main(["bench", *flags, "--rounds=2"]) == 2 and saved.load(file) == after


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--load {SAMPLE} --rounds 3", "--rounds has no meaning with --load"),
        (f"chunk --load {SAMPLE}", "'chunk'"),
        (f"window --load {SAMPLE} --chart chart.svg", "nothing to draw"),
        ("--list --json a.json", "--json has no meaning with --list"),
        ("--chart chart.pdf", ".svg or .png"),
        ("--chart absent/chart.svg", "a folder that exists"),
        ("--json absent/a.json", "cannot be written"),
        ("--resume", "--resume needs --json"),
    ],
)
def test_bad_usage_is_refused_and_writes_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == []
