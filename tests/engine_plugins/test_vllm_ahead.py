"""The kernels that vLLM's plugin and `warm --engine vllm` build ahead are those that its steps launch."""

import json

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import pagefill
from compat_support import FP8, Q_HEADS, SIZE, Ragged
from engine_builds import LLAMA, builds_of, on_meta, warmed_for
from engine_stubs import PAGE
from pagefill.cli import main
from vllm_stubs import Vllm

SINKS = torch.nn.Parameter(torch.zeros(Q_HEADS), requires_grad=False)


def warmed(folder, monkeypatch, config, flags=""):
    return warmed_for("vllm", folder, monkeypatch, config, f"--page-size {PAGE} {flags}")


def launched(engine, monkeypatch, **changes):
    """The builds that a prompt's step would need on a GPU."""
    calls, names = [], engine.impl.forward.__globals__

    def recorder(function):
        return lambda *given, **named: calls.append(
            lambda: function(*map(on_meta, given), **{name: on_meta(value) for name, value in named.items()})
        )

    for function in pagefill.attention, pagefill.write_kv:
        monkeypatch.setitem(names, function.__name__, recorder(function))
    engine.load(Ragged("cpu", [(40, 40), (24, 24)]))
    query = engine.qkv[:, :Q_HEADS].to(FP8) if engine.impl.supports_quant_query_input else None
    engine.forward(engine.build(**changes), query)
    return builds_of(calls)


@pytest.mark.parametrize(
    ("layout", "cache", "variable"),
    [
        ("NHD", "auto", None),
        ("NHD", "auto", "PAGEFILL_MIXED_PRECISION"),
        ("HND", "fp8", None),
        ("NHD", "fp8", "PAGEFILL_FP8_QUERIES"),
        ("NHD", "fp8_per_token_head", None),
        ("shuffled", "fp8", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"),
    ],
)
def test_each_cache(tmp_path, monkeypatch, layout, cache, variable):
    if variable:
        monkeypatch.setenv(variable, "1")
    engine = Vllm("cpu", layout, cache)
    ahead = engine.builder.build.__globals__["ahead"]
    promised = builds_of(ahead.calls(engine.builder._unbuilt))
    assert ("q/kv/out=int8" in str(promised)) == (variable == "PAGEFILL_MIXED_PRECISION")
    assert launched(engine, monkeypatch) == promised
    assert warmed(tmp_path, monkeypatch, LLAMA, f"--kv-cache-dtype {cache}") == promised


def test_windows_a_cap_sinks_and_images(tmp_path, monkeypatch):
    config = LLAMA | {"layer_types": ["sliding_attention"], "sliding_window": 9, "is_mm_prefix_lm": True}
    config |= {"attn_logit_softcapping": 2.0, "add_swa_attention_sink_bias": True}
    engine = Vllm("cpu", sliding_window=9, logits_soft_cap=2.0, sinks=SINKS)
    text, images = (
        launched(engine, monkeypatch, mm_req_doc_ranges=spans) for spans in (None, {0: [(3, 20)]})
    )
    assert text < text | images == warmed(tmp_path, monkeypatch, config)


def test_an_encoder(tmp_path, monkeypatch):
    engine = Vllm("cpu", attn_type="encoder_only")
    engine.cache = torch.tensor([])
    assert launched(engine, monkeypatch) == warmed(tmp_path, monkeypatch, LLAMA | {"is_causal": False})


def test_blocks_are_of_64_tokens_by_default(tmp_path, monkeypatch):
    builds = warmed_for("vllm", tmp_path, monkeypatch, LLAMA)
    assert {build.page_size for build in builds if isinstance(build, tuple)} == {64}


def test_layers_with_narrower_heads_get_longer_pages(tmp_path, monkeypatch):
    config = LLAMA | {"sliding_window": 9, "swa_head_dim": SIZE // 2}
    builds = [build for build in warmed(tmp_path, monkeypatch, config) if isinstance(build, tuple)]
    assert {(build.head_size, build.page_size) for build in builds} == {(SIZE, PAGE), (SIZE // 2, 2 * PAGE)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--engine vllm", "--engine needs --config"),
        ("--config {} --kv-cache-dtype fp8", "--kv-cache-dtype needs --engine"),
        ("--engine vllm --config {} --kv-cache-dtype int4", "--kv-cache-dtype is 'int4'"),
        ("--engine vllm --config {} --window", "--window cannot go with --engine"),
        ("--engine vllm --config {} --backend triton", "--backend cannot go with --engine"),
        ("--engine vllm --config {} --page-size 16 32", "one value"),
    ],
)
def test_bad_usage_is_refused(tmp_path, capsys, line, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert main(["warm", *line.format(tmp_path).split()]) == 2
    assert message in capsys.readouterr().err
