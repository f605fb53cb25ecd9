"""`check --config` and `bench --config`, which run a model's own layers."""

import json

import pytest
import torch

import pagefill
from pagefill.bench import runner, saved
from pagefill.cli import check_model, main

QUICK = "--backend=cpu --shrink=16 --rounds=1 --layers=1"
PLAIN = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WINDOWED = PLAIN | {"layer_types": ["sliding_attention"], "sliding_window": 200}
CHUNKED = PLAIN | {"layer_types": ["chunked_attention"], "attention_chunk_size": 1500}
LATENT = PLAIN | {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
KINDS = {
    "window": WINDOWED,
    "softcap": PLAIN | {"attn_logit_softcapping": 50},
    "sink_logits": PLAIN | {"add_full_attention_sink_bias": True},
    "alibi_slopes": PLAIN | {"alibi": True},
    "causal": WINDOWED | {"is_causal": False},
}


@pytest.fixture
def command(tmp_path, capsys):
    """Runs a command on a config; returns its status, and all that it printed."""

    def run(line, config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status = main([*line.split(), "--config", str(tmp_path)])
        printed = capsys.readouterr()
        return status, printed.err + printed.out

    return run


def spoil(monkeypatch, change):
    attention = pagefill.attention
    monkeypatch.setattr(pagefill, "attention", lambda *given, **named: attention(*given, **change(named)))


@pytest.mark.parametrize("option", KINDS)
def test_check_passes_a_layer_and_fails_a_kernel_that_ignores_its_option(command, option, monkeypatch):
    status, text = command("check -p 16 --backend cpu", KINDS[option])
    assert (status, text.splitlines()[-1]) == (0, "Total: 4, Passed: 4")
    spoil(monkeypatch, lambda named: {name: value for name, value in named.items() if name != option})
    status, text = command("check -p 16 --backend cpu", KINDS[option])
    assert status == 1 and "failed with wrong result" in text


def test_check_covers_both_engines_caches_on_one_gpus_heads(command, backend):
    status, text = command(f"check --tp 2 --backend {backend.name}", LATENT | {"dtype": "float16"})
    assert (status, text.splitlines()[-1]) == (0, "Total: 16, Passed: 16")
    shown = "2/2 heads of 32/16", "2/1 heads of 48/32", "pages of 1,", "pages of 16,", "float16 over float8"
    assert [text.count(part) for part in shown] == [8] * 5


def test_check_crosses_the_edge_of_a_chunk(command, monkeypatch):
    calls, attention = [], pagefill.attention
    monkeypatch.setattr(pagefill, "attention", lambda *a, **named: calls.append(a) or attention(*a, **named))
    assert command("check -p 16 --backend cpu", CHUNKED)[0] == 0
    q, k, v, batch = calls[0]
    _, lse = pagefill.reference.attention(q * 0, k, v, batch, return_lse=True, rows=[403, 404])
    assert lse[:, 0].exp().round().tolist() == [1500, 1]


def test_check_reports_a_refusal(command):
    status, text = command("check -p 16 --backend cpu", PLAIN | {"attn_logit_softcapping": 1e30})
    assert status == 1 and "4 failed with PagefillError: softcap" in text


@pytest.mark.parametrize("config", [*KINDS.values(), CHUNKED, LATENT], ids=[*KINDS, "chunk", "latent"])
def test_bench_times_each_kind_and_no_peer_ignores_its_options(command, config, tmp_path):
    file = tmp_path / "results.json"
    assert command(f"bench {QUICK} --json {file}", config)[0] == 0
    results = saved.load(file).results
    assert len(results) == (8 if config is LATENT else 2 if "is_causal" in config else 4)
    assert all(result.rows and all(row.right for row in result.rows) for result in results)


def test_bench_takes_the_engines_choices_from_flags(command, monkeypatch):
    ran, measure = {}, runner.measure
    monkeypatch.setattr(
        runner, "measure", lambda w, *rest: ran.update({w.name: w.setup}) or measure(w, *rest)
    )
    flags = "--requests 32:640 --tp 4 --page-size 1 --table page_list --kv-dtype float8_e4m3fnuz"
    assert command(f"bench {QUICK} {flags}", PLAIN | {"sliding_window": 160, "dtype": "float16"})[0] == 0
    shape = "1 request, 2 new of 40 tokens, 1/1 heads of 16, pages of 1, float16 over float8_e4m3fnuz"
    found = {name: str(setup) for name, setup in ran.items()}
    assert found == {"full-custom": shape, "sliding-custom": f"{shape}, a window of 10"}


@pytest.mark.parametrize("wrong", [False, True])
def test_one_command_checks_races_and_saves(command, wrong, tmp_path, monkeypatch, capsys):
    if wrong:  # in the check alone, which passes no path
        spoil(monkeypatch, lambda named: named if "path" in named else named | {"scale": torch.pi})
    file = tmp_path / "results.json"
    line = f"bench {QUICK} --requests 64 --check --peers all --json {file} --resume"
    status, text = command(line, PLAIN)
    report = saved.load(file)
    assert status == wrong and [bool(check.failure) for check in report.checks] == [wrong] * 8
    assert [row.role for row in report.results[0].rows] == ["pagefill", "peer"]
    assert str(tmp_path) not in file.read_text()

    closing = next(line for line in text.splitlines() if line.startswith("Total: 8"))
    assert main(["bench", "--load", str(file)]) == 0 and closing in capsys.readouterr().out
    monkeypatch.delattr(check_model, "run_checks")
    assert command(line, PLAIN)[0] == wrong
    status, text = command(line, PLAIN | {"head_dim": 32})
    assert status == 2 and "--resume cannot add" in text and saved.load(file) == report


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("check -q 8", PLAIN, "--headq is for AITER's cases"),
        ("check --profile", PLAIN, "--profile is for AITER's cases"),
        ("check --tp 3", PLAIN, "--tp is 3"),
        ("check", PLAIN | {"num_key_value_heads": 3}, "a multiple of its 3 KV heads"),
        ("bench --window 8", PLAIN, "--window has no meaning with --config"),
        ("bench --list", PLAIN, "--config has no meaning with --list"),
        ("bench", {}, "num_attention_heads is missing"),
    ],
)
def test_bad_usage_is_refused(command, line, config, message):
    status, text = command(line, config)
    assert status == 2 and message in text
