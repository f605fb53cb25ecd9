"""`pagefill warm`, and PAGEFILL_NO_JIT."""

import argparse
import json
import os
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from cases import E4M3, FP32, Case, build, check_call
from pagefill import PagefillError, backends
from pagefill.backends.triton import chips, compiler
from pagefill.backends.triton.launch import TritonKernel
from pagefill.cli import main, warm
from pagefill.cli.dry_run import rehearse
from pagefill.errors import MissingBuild
from pagefill.jit import store
from pagefill.spec.warm_flags import Layer

GPU = torch.device("cuda", 0)
SMALL = Case([(3, 40)], head_size=16)
ODD = SMALL.but(
    dtype=E4M3, out_dtype=FP32, head_size=24, value_size=40, form="token_table", run=4, rule="key_ranges",
    window=(5, 0), scale=-1.0, alibi="head", k_scale="head", invariant=True,
)  # fmt: skip


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CACHE_DIR", str(tmp_path / "pagefill"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("PAGEFILL_NO_JIT", "1")


def layers(line):
    parser = argparse.ArgumentParser()
    warm.add_arguments(parser)
    return list(warm.layers_of(parser.parse_args(line.split())))


@pytest.mark.parametrize(("case", "path"), [(SMALL, "gather"), (ODD, "direct")], ids=["plain", "odd"])
def test_the_command_that_the_error_names_makes_the_missing_build(empty_caches, case, path):
    """The kernels are looked for as on a GPU, and then interpreted."""
    from conftest import Backend
    from triton_support import backend_on_cpu

    def load(*arguments):
        compiler.compile_build(*arguments[:3])
        return compiler.Binaries(compiler.attend, compiler.merge_parts)

    def attend():
        with backend_on_cpu("gfx942"), mock.patch.object(compiler, "load", load):
            check_call(build(case, "cpu"), Backend("triton", torch.device("cpu")), path)

    with pytest.raises(PagefillError, match=r"PAGEFILL_NO_JIT.*lacks \[triton gfx942") as error:
        attend()
    command = str(error.value).partition("run: pagefill ")[2]
    assert main([*command.split(), "--chip", "gfx942", "--path", path]) == 0
    assert os.environ["PAGEFILL_NO_JIT"] == "1"
    attend()


def test_hopper_builds_need_no_gpu(empty_caches, monkeypatch, capsys):
    pytest.importorskip("cuda.bindings")
    from pagefill.backends.hopper import launch

    monkeypatch.setattr(launch.driver, "multiprocessors", lambda _: 132)
    monkeypatch.setattr(warm, "rehearse", lambda *_: None)
    problem = Layer(4, 1, 64).problem(GPU)
    program = launch.HopperKernel(problem, problem)._build.program()
    with pytest.raises(MissingBuild):
        store.build(program)
    line = "warm --backend hopper --chip sm_90 --q-heads 8 --kv-heads 2 --tp 2 --head-size 64 --path direct"
    assert main(line.split()) == 0
    assert "1 hopper builds for sm_90 are ready" in capsys.readouterr().out
    assert store.build(program).cubin


@pytest.mark.parametrize(
    ("backend", "layout", "v_transposed"),
    [("hopper", "vectorized", {True}), ("hopper", "linear", {True, False}), ("triton", "linear", {False})],
)
def test_fp8_is_warmed_with_v_transposed_and_as_a_view_of_k(backend, layout, v_transposed):
    pytest.importorskip("cuda.bindings")
    source = Layer(4, 1, 64, dtype="float8_e4m3fn", layout=layout).problem(GPU)
    assert {
        each.v_transposed for each, _ in warm._problems(source, backends.load(backend), ["gather"])
    } == v_transposed


def test_a_wide_head_is_warmed_as_a_latent_cache_too():
    pytest.importorskip("cuda.bindings")
    keys = [key for key, _ in warm._jobs(Layer(16, 1, 576, 512), "hopper", "sm_90", ["direct"])]
    assert [" latent " in key for key in keys] == [False, True]


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 1, 16, layout="vectorized", rule="mask", sink_logits=True, k_scale="token"),
        Layer(2, 2, 16, table="token_table", run=32, page_size=1, window=True, q_scale="token"),
        Layer(2, 1, 16, table="page_list", rule="key_ranges", softcap=True, any_sign=True, alibi=True),
        Layer(2, 1, 8, dtype="float8_e4m3fn", table="varlen", rule="tree_mask", v_scale="head"),
    ],
    ids=lambda layer: layer.table,
)
def test_a_rehearsal_needs_just_the_build_that_was_made(layer):
    from triton_support import backend_on_cpu

    problem = layer.problem(GPU)
    wanted = TritonKernel(problem, problem, chips.named("sm_90"), 1)._build
    with backend_on_cpu(), mock.patch.object(compiler, "load", wraps=compiler.load) as load:
        rehearse(layer, "triton", "direct", torch.device("cpu"))
    assert [call.args[0] for call in load.call_args_list] == [wanted]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hopper", "triton"])
def test_warming_on_a_gpu(name, capsys):
    if why := backends.status()[name]:
        pytest.skip(why)
    assert main(f"warm --backend {name} --q-heads 4 --kv-heads 2 --head-size 64".split()) == 0
    assert f"2 {name} builds" in capsys.readouterr().out


LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "torch_dtype": "float16"}
BASE = Layer(8, 2, 128, dtype="float16")
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FALCON = {"num_attention_heads": 128, "num_kv_heads": 8, "hidden_size": 8192, "multi_query": True}
WIDER = {"01": {"head_dim": 512}}


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (LLAMA, [BASE]),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": False}, [BASE]),
        (LLAMA | {"num_key_value_heads": 2}, [BASE._replace(kv_heads=1)]),
        (
            {"text_config": LLAMA | {"head_dim": 256, "sliding_window": 9, "attn_logit_softcapping": 50.0}},
            [BASE._replace(head_size=256, softcap=True, window=window) for window in (False, True)],
        ),
        (
            LLAMA | {"model_type": "gpt_oss", "layer_types": ["sliding_attention"] * 2},
            [BASE._replace(sink_logits=True, window=True)],
        ),
        (LLAMA | MLA, [Layer(8, 8, 192, 128, "float16"), Layer(8, 1, 576, 512, "float16")]),
        (LLAMA | {"head_dim": 192, "v_head_dim": 128}, [BASE._replace(head_size=192, value_size=128)]),
        (LLAMA | {"num_attention_heads": 32.0, "num_key_value_heads": "8", "head_dim": None}, [BASE]),
        (LLAMA | {"layer_types": ["linear_attention", "full_attention"]}, [BASE]),
        ({"thinker_config": {"text_config": LLAMA}}, [BASE]),
        (FALCON, [Layer(32, 1, 64)]),
        (FALCON | {"new_decoder_architecture": True}, [Layer(32, 2, 64)]),
        ({"model_type": "bloom", "n_head": 16, "hidden_size": 1024}, [Layer(4, 4, 64, alibi=True)]),
        ({"n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, [Layer(12, 2, 128)]),
        (
            LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "per_layer_config": WIDER},
            [BASE._replace(head_size=512), BASE._replace(window=True)],
        ),
    ],
)
def test_configs(tmp_path, config, wanted):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert layers(f"--config {tmp_path} --tp 4") == wanted
    assert layers(f"--config {tmp_path}/config.json --tp 4 --page-size 1 64") == [
        layer._replace(page_size=size) for layer in wanted for size in (1, 64)
    ]


def test_a_nested_config_gets_the_defaults_that_it_leaves_out(tmp_path):
    """Gemma 3's heads are 256 wide, which the file does not say; the hidden size would give 240."""
    pytest.importorskip("transformers")
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, "torch_dtype": "float16"}))
    wanted = [Layer(16, 4, 256, dtype="float16", window=window) for window in (False, True)]
    assert layers(f"--config {tmp_path}") == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert layers(f"--config {tmp_path} --tp 4") == [BASE]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{\n"head_dim": 64,\n}', "not JSON.*line [23]"),
        ([LLAMA], "expected a JSON object"),
        ({"hidden_size": 64}, "num_attention_heads is missing"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LLAMA | {"num_key_value_heads": -8}, "num_key_value_heads is -8"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, r"num_key_value_heads is \[8, 4\]"),
        (LLAMA | {"head_dim": 64.5}, "head_dim is 64.5"),
        (LLAMA | {"hidden_size": 8}, "the head size is 0"),
        (LLAMA | {"alibi": "false"}, "alibi is 'false'"),
        (LLAMA | {"layer_types": "sliding_attention"}, "layer_types is 'sliding_attention'"),
        (LLAMA | {"layer_types": ["mamba"]}, "some layers with attention"),
        ({"text_config": "llama"}, "text_config is 'llama'"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(PagefillError, match=f"--config is .*config.json.*{message}"):
        layers(f"--config {tmp_path}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--q-heads and --head-size"),
        ("--config no-such-model", "--config"),
        ("--q-heads 6 --kv-heads 4 --head-size 64", "--kv-heads"),
        ("--q-heads 6 --head-size 64 --tp 4", "--tp"),
        ("--q-heads 4 --head-size 64 --layout vectorized --page-size 5", "--layout"),
        ("--q-heads 4 --head-size 64 --kv-dtype float16", "--dtype"),
        ("--q-heads 4 --head-size 64 --alignment 1", "--alignment"),
        ("--q-heads 4 --head-size 64 --chip tpu", "chip is 'tpu'"),
        ("--q-heads 4 --head-size 64 --chip sm_80 --backend hopper", "--chip"),
        ("--q-heads 4 --head-size 33 --chip sm_90 --backend hopper", "head size 33"),
    ],
)
def test_bad_usage_is_refused(capsys, line, message):
    assert main(["warm", *line.split()]) == 2
    assert message in capsys.readouterr().err
