"""The kernels that SGLang's plugin and `warm --engine sglang` build ahead are those that its steps launch."""

import functools
import json
from types import SimpleNamespace as Names

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import pagefill
from compat_support import FP8, Q_HEADS, Ragged
from engine_builds import LLAMA, builds_of, on_meta, warmed_for
from engine_stubs import BF16
from pagefill.cli import main
from sglang_stubs import Algorithm, ForwardMode, Sglang

warmed = functools.partial(warmed_for, "sglang")


def launched(engine, *steps, drafter=None, **keywords):
    """The builds that a prompt and then `steps` would need on a GPU."""
    calls = []

    def recorded(function, *given, **named):
        described = {name: each_on_meta(value) for name, value in named.items()}
        calls.append(functools.partial(function, *map(each_on_meta, given), **described))
        return function(*given, **named)

    def each_on_meta(value):
        return tuple(map(on_meta, value)) if isinstance(value, tuple) else on_meta(value)

    engine.load(Ragged("cpu", [(9, 70), (40, 700)]))
    prompt = engine.step(ForwardMode.EXTEND, 49, mm_inputs=None)
    vars(prompt).update(extend_prefix_lens_cpu=[61, 660], extend_seq_lens_cpu=[9, 40])
    with pytest.MonkeyPatch.context() as patch:
        for name in "attention", "write_kv", "merge":
            patch.setattr(pagefill, name, functools.partial(recorded, getattr(pagefill, name)))
        for changes in ({}, *steps):
            engine.backend.init_forward_metadata_out_graph(step := Names(**vars(prompt) | changes))
            engine.forward(step, **keywords)
        if drafter:
            drafter.init_forward_metadata(engine.step(ForwardMode.DECODE, 16))
            engine.attend(engine.step(ForwardMode.DECODE, 8), backend=drafter.attn_backends[0])
    return builds_of(calls)


@pytest.mark.parametrize(
    ("page", "cache", "fp8_queries"), [(1, "auto", "0"), (16, "fp8_e4m3", "0"), (16, "fp8_e4m3", "1")]
)
def test_each_cache(tmp_path, monkeypatch, page, cache, fp8_queries):
    monkeypatch.setenv("PAGEFILL_FP8_QUERIES", fp8_queries)
    engine = Sglang("cpu", BF16 if cache == "auto" else FP8, page_size=page)
    flags = f"--kv-cache-dtype {cache}" + f" --page-size {page}" * (page > 1)
    assert (
        launched(engine) == builds_of(engine.backend.calls()) == warmed(tmp_path, monkeypatch, LLAMA, flags)
    )


def test_mixed_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEFILL_MIXED_PRECISION", "1")
    engine = Sglang("cpu", page_size=1)
    builds = launched(engine)
    assert "q/kv/out=int8" in str(builds)
    assert builds == builds_of(engine.backend.calls()) == warmed(tmp_path, monkeypatch, LLAMA)


def test_windows_a_cap_sinks_and_images(tmp_path, monkeypatch):
    text = LLAMA | {"layer_types": ["sliding_attention"], "sliding_window": 21}
    text |= {"attn_logit_softcapping": 2.0, "add_swa_attention_sink_bias": True}
    text |= {"use_bidirectional_attention": "vision"}
    sinks, image = torch.zeros(Q_HEADS), Names(is_image=lambda: True, offsets=[(676, 699)])
    engine = Sglang("cpu", window=20, layer={"logit_cap": 2.0}, sinks=sinks, model_type="gemma3", page_size=1)
    builds = launched(engine, {"mm_inputs": [None, Names(mm_items=[image])]}, sinks=sinks)
    assert launched(engine, sinks=sinks) < builds == builds_of(engine.backend.calls())
    assert builds == warmed(tmp_path, monkeypatch, {"text_config": text})


@pytest.mark.parametrize("is_draft_worker", [False, True])
def test_trees(is_draft_worker):
    settings = {"spec_algorithm": Algorithm.EAGLE, "speculative_eagle_topk": 2}
    engine = Sglang("cpu", **settings, is_draft_worker=is_draft_worker)
    if is_draft_worker:
        builds = launched(engine, drafter=engine.plugin.DraftBackend(engine.runner, 2, 2))
    else:
        drafts, lens = Names(draft_token_num=2, custom_mask=None), torch.tensor([9, 9, 0, 0])
        builds = launched(
            engine, {"forward_mode": ForwardMode.TARGET_VERIFY, "spec_info": drafts, "seq_lens": lens}
        )
    assert launched(engine) < builds == builds_of(engine.backend.calls())


def test_warm_refuses_what_the_plugin_would(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert main(f"warm --engine sglang --config {tmp_path} --kv-cache-dtype fp8".split()) == 2
    assert "--kv-cache-dtype is 'fp8'" in capsys.readouterr().err
