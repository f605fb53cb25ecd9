"""`pagefill warm`, and PAGEFILL_NO_JIT."""

import os
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from api_support import problem_for
from cases import E4M3, FP32, Case, build, check_call
from pagefill import PagefillError, backends
from pagefill.cli import main, warm
from pagefill.errors import MissingBuild
from pagefill.jit.triton_kernel import Variant
from pagefill.runtime.prebuild import jobs_of
from pagefill.spec.warm_flags import Layer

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


def attention_jobs(layer, backend, path):
    return [job for job in jobs_of(warm.calls_of(layer, backend, [path]), "sm_90") if job.is_attention]


@pytest.mark.parametrize(("case", "path"), [(SMALL, "gather"), (ODD, "direct")], ids=["plain", "odd"])
def test_the_command_that_the_error_names_makes_the_missing_build(empty_caches, case, path):
    """The kernels are looked for as on a GPU, and then interpreted."""
    from conftest import Backend
    from triton_support import backend_on_cpu

    def attend():
        with backend_on_cpu("gfx942"):
            interpret = Variant.__call__

            def launch(variant, *arguments):
                if variant.key:
                    variant.build("gfx942")
                interpret(variant, *arguments)

            with mock.patch.object(Variant, "__call__", launch):
                check_call(build(case, "cpu"), Backend("triton", torch.device("cpu")), path)

    with pytest.raises(PagefillError, match=r"PAGEFILL_NO_JIT.*lacks \[triton gfx942") as error:
        attend()
    command = str(error.value).partition("run: pagefill ")[2]
    assert main([*command.split(), "--chip", "gfx942", "--path", path]) == 0
    assert os.environ["PAGEFILL_NO_JIT"] == "1"
    attend()


def test_hopper_builds_need_no_gpu(empty_caches, capsys):
    pytest.importorskip("cuda.bindings")
    (job,) = attention_jobs(Layer(4, 1, 64), "hopper", "direct")
    with pytest.raises(MissingBuild):
        job.make()
    line = "warm --backend hopper --chip sm_90 --q-heads 8 --kv-heads 2 --tp 2 --head-size 64 --path direct"
    assert main(line.split()) == 0
    assert "1 hopper builds for sm_90 are ready, with 1 small" in capsys.readouterr().out
    assert job.make().cubin


@pytest.mark.parametrize(
    ("backend", "layout", "builds"),
    [("hopper", "vectorized", 1), ("hopper", "linear", 2), ("triton", "linear", 1)],
)
def test_fp8_is_warmed_with_v_transposed_and_as_a_view_of_k(backend, layout, builds):
    pytest.importorskip("cuda.bindings")
    layer = Layer(4, 1, 64, dtype="float8_e4m3fn", layout=layout)
    assert len(attention_jobs(layer, backend, "gather")) == builds


def test_a_wide_head_is_warmed_as_a_latent_cache_too():
    pytest.importorskip("cuda.bindings")
    jobs = attention_jobs(Layer(16, 1, 576, 512), "hopper", "direct")
    assert [" latent " in job.name for job in jobs] == [False, True]


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 1, 16, layout="vectorized", rule="mask", sink_logits=True, k_scale="token"),
        Layer(2, 2, 16, table="token_table", run=32, page_size=1, window=True, q_scale="token"),
        Layer(2, 1, 16, table="page_list", rule="key_ranges", softcap=True, any_sign=True, alibi=True),
        Layer(2, 1, 8, dtype="float8_e4m3fn", out_dtype="float16", rule="tree_mask", v_scale="head"),
        Layer(2, 1, 8, table="varlen", page_size=1, not_causal=True, invariant=True),
    ],
    ids=lambda layer: layer.table,
)
def test_flags_describe_a_call_that_has_those_flags(layer):
    assert Layer.of(problem_for(layer)) == layer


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
        ("--q-heads 4 --head-size 64 --chip tpu", "--chip is 'tpu'"),
        ("--q-heads 4 --head-size 64 --chip sm_80 --backend hopper", "--chip"),
        ("--q-heads 4 --head-size 33 --chip sm_90 --backend hopper", "head size 33"),
    ],
)
def test_bad_usage_is_refused(capsys, line, message):
    assert main(["warm", *line.split()]) == 2
    assert message in capsys.readouterr().err
