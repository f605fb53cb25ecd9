"""`pagefill warm`, and PAGEFILL_NO_JIT."""

import argparse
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
        return compiler.Binaries(compiler.attend, compiler.merge_splits)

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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--q-heads and --head-size"),
        ("--config no-such-model.json", "--config"),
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
