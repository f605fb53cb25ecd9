"""The `check`, `demo` and `info` commands, and what all commands share."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pagefill
from pagefill.cli import check, check_cases, demo, main
from public_surface import command_line

CPU = torch.device("cpu")
ONE_CASE = (
    "-p 16 -c true -l 0 -d bf16 -s 100 -q 4 -k 1 -t vllm --kv_layout vectorized --input_dtype bf16 "
    "--quant_method none --head_dim 128 --return_lse false"
)


@pytest.fixture
def command(capsys):
    """Runs a command line; returns its status, and all that it printed."""

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        printed = capsys.readouterr()
        return status, printed.err + printed.out

    return run


def cases_of(line=""):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return list(check.cases_of(parser.parse_args(line.split()), CPU))


def test_one_value_a_flag_is_two_cases(command, backend):
    status, text = command(f"check {ONE_CASE} --backend {backend.name}")
    assert (status, text.splitlines()[-1]) == (0, "Total: 2, Passed: 2, Skipped: 0")
    assert f"Backend {backend.name} on" in text
    assert text.count("passed") == 2 + 4  # and the sink cases


def test_default_matrix_is_aiters():
    cases = cases_of()
    assert len(cases) == 1152
    assert {case.page_size for case in cases if not case.exists} == {1}
    assert sum(case.exists for case in cases) == 768


def test_every_kind_of_case_passes(command):
    flags = "-s 37 -q 2 -k 2 -p 1 16 -c true -l 30 -d fp16 --head_dim 128 --kv_layout linear vectorized"
    status, text = command(f"check {flags} --backend cpu")
    assert (status, text.splitlines()[-1]) == (0, "Total: 96, Passed: 72, Skipped: 24")


@pytest.mark.parametrize("layout", ["linear", "vectorized"])
def test_strided_case_is_strided_and_pages_are_shuffled(layout):
    for case in cases_of(f"{ONE_CASE} -k 2 --kv_layout {layout}"):
        _, k, v, _, _, pages, *_ = check_cases.prepare(case, "cpu").args
        assert k.is_contiguous() == v.is_contiguous() == case.contiguous
        assert k.isnan().any() and pages[:7].tolist() != sorted(pages[:7].tolist())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, lse: (out + 0.1, lse),
        lambda out, lse: (out, lse * 1.01),
        lambda out, lse: (out.index_fill(0, torch.tensor([7]), torch.nan), lse),
        lambda out, lse: (out, lse.t()),
        lambda out, lse: 1 / 0,
    ],
    ids=["out", "lse", "nan", "shape", "exception"],
)
def test_wrong_result_fails(command, monkeypatch, spoil):
    attention = pagefill.attention

    def spoilt(*operands, **keywords):
        result = attention(*operands, **keywords)
        return spoil(*result) if keywords["return_lse"] else result

    monkeypatch.setattr(pagefill, "attention", spoilt)
    status, text = command(f"check {ONE_CASE} --return_lse true false --backend cpu")
    assert (status, text.splitlines()[-1]) == (1, "Total: 4, Passed: 2, Skipped: 0, Failed: 2")


@pytest.mark.parametrize("method", ["pertensor", "kv_blockscale"])
def test_fp8_cases_fail_a_kernel_that_ignores_the_scores(command, monkeypatch, method):
    line = f"check {ONE_CASE} -c false --input_dtype fp8 --quant_method {method} --backend cpu"
    assert command(line)[0] == 0
    attention = pagefill.attention

    def uniform(q, *operands, **given):
        return attention(q, *operands, **given | ({"scale": 0.0} if q.itemsize == 1 else {}))

    monkeypatch.setattr(pagefill, "attention", uniform)
    status, text = command(line)
    assert (status, text.splitlines()[-1]) == (1, "Total: 2, Passed: 0, Skipped: 0, Failed: 2")


def test_failed_sink_case_fails_though_it_is_not_counted(command, monkeypatch):
    attention = pagefill.attention
    monkeypatch.setattr(
        pagefill, "attention", lambda *a, **given: attention(*a, **given | {"sink_tokens": 0})
    )
    status, text = command(f"check {ONE_CASE} --backend cpu")
    assert (status, text.splitlines()[-1]) == (1, "Total: 2, Passed: 2, Skipped: 0, Failed: 4")


def test_profile_adds_times(command):
    status, text = command(f"check {ONE_CASE} --profile --backend cpu")
    rows = [line.split() for line in text.splitlines() if "vectorized" in line]
    assert status == 0 and [float(row[-2]) > 0 for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("check -c maybe", "neither true nor false"),
        ("check -p 0", "not a positive integer"),
        ("check -q 6 -k 4", "--headq"),
        ("check --input_dtype fp8 --quant_method none", "no case"),
        ("check --tp 2", "--tp needs --config"),
        ("bench --check", "--check needs --config"),
        ("check --backend ck", "--backend"),
        pytest.param(
            "demo --backend triton",
            "cannot run here",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="it runs on any GPU"),
        ),
        ("bench slowest", "'slowest'"),
        ("bench --json .", "--json"),
    ],
)
def test_bad_usage_is_refused(command, line, message):
    status, text = command(line)
    assert status == 2 and message in text


@pytest.mark.parametrize("name", command_line())
def test_every_flag_has_help_beyond_its_default(name):
    parser = command_line()[name]
    bare = [x.dest for x in parser._actions if not x.help or x.help.startswith("default")]
    assert bare == [] and parser.format_help()


def test_demo_says_what_ran_and_judges_it(command, monkeypatch):
    monkeypatch.setattr(demo, "_ON_CPU", demo._ON_CPU.shrunk(8))
    status, text = command("demo --backend cpu")
    assert status == 0 and "the cpu backend" in text and "pages of 2048" in text and "ms a call" in text
    monkeypatch.setattr(pagefill, "attention", lambda q, *_, **__: q)
    assert command("demo --backend cpu")[0] == 1


def test_info_runs_as_a_module(tmp_path):
    source = str(Path(pagefill.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": source, "PAGEFILL_CACHE_DIR": str(tmp_path)}
    text = subprocess.check_output([sys.executable, "-m", "pagefill", "info"], env=environment, text=True)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "backend cpu ready" in lines
    assert f"kernel cache {tmp_path}: 0 builds, 0.0 MiB" in lines
