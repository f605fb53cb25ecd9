"""What can be known of the Hopper backend without a GPU: NVRTC builds it, and ptxas reports on it."""

import re

import pytest

from hopper_problems import BF16, E4M3, E5M2, FP16, build, problem
from pagefill import PagefillError
from pagefill.backends import hopper
from pagefill.backends.hopper.tiling import choose_tiling
from pagefill.backends.hopper.tma import choose_tma_loads
from pagefill.jit import nvrtc
from pagefill.runtime.mixed_kernel import quantised_problem
from pagefill.spec.packed import FORMATS

pytest.importorskip("cuda.bindings")

BY_HEAD = {"q_scale": "head", "k_scale": "head", "v_scale": "head"}
BY_TOKEN = {"k_scale": "token", "v_scale": "token"}
INDEXED = {"key_indices": True, "q_split": 512, "form": "token_table", "key_count": 2048}


def packed(plain):
    return plain._replace(cache=plain.cache._replace(packed=FORMATS["deepseek_v32"]))


SPREAD = {
    "plain": problem(),
    "vectorized-2048": problem(page=2048, vectorized=True),
    "one-token-pages": problem(page=1, form="page_list"),
    "token-table": problem(FP16, page=528, form="token_table", run=16, group=7),
    "head-64": problem(d=64, group=3, causal=False),
    "head-64-window-and-sinks": problem(d=64, group=8, window=(127, 0), sink_logits=True),
    "head-72": problem(FP16, d=72, page=5),
    "head-192-128": problem(d=192, dv=128, page=1, form="varlen", group=1),
    "head-256": problem(d=256, softcap=True),
    "head-576-512": problem(d=576, dv=512, page=64, group=16),
    "latent": problem(d=576, dv=512, page=64, group=16, latent=True),
    "latent-fp8-cache": problem(BF16, E4M3, d=576, dv=512, page=1, latent=True, **BY_TOKEN),
    "sparse": problem(d=576, dv=512, page=64, group=16, latent=True, **INDEXED),
    "sparse-packed": packed(problem(BF16, E4M3, d=576, dv=512, page=64, group=16, latent=True, **INDEXED)),
    "sparse-128-heads": problem(d=576, dv=512, page=64, group=128, latent=True, **INDEXED),
    "sparse-packed-128-heads": packed(problem(BF16, E4M3, 576, 512, 64, group=128, latent=True, **INDEXED)),
    "sparse-fp8-cache": problem(BF16, E4M3, d=576, dv=512, group=8, latent=True, **INDEXED, **BY_TOKEN),
    "window-and-sinks": problem(window=(4095, 0), sink_logits=True),
    "alibi": problem(alibi=True, invariant=True),
    "key-ranges": problem(rule="key_ranges"),
    "mask": problem(rule="mask", d=256),
    "tree-mask": problem(rule="tree_mask", window=(127, 0), alibi=True),
    "fp8": problem(E4M3, **BY_HEAD),
    "fp8-transposed": problem(E4M3, page=1, form="varlen", v_transposed=True),
    "fp8-256-transposed": problem(E4M3, d=256, page=1, form="varlen", v_transposed=True, **BY_HEAD),
    "fp8-256": problem(E4M3, d=256),
    "fp8-256-vectorized": problem(E4M3, d=256, page=1024, vectorized=True, q_scale="head", **BY_TOKEN),
    "near-keys": problem(mixed_precision=True, sink_logits=True),
    "near-keys-64": problem(FP16, d=64, mixed_precision=True),
    "near-keys-256": problem(d=256, mixed_precision=True, softcap=True),
    "distant-keys": quantised_problem(problem()),
    "distant-keys-64": quantised_problem(problem(FP16, d=64, softcap=True)),
    "distant-keys-256": quantised_problem(problem(d=256)),
    "fp8-cache": problem(BF16, E4M3, k_scale="head", v_scale="head"),
    "fp8-cache-by-token": problem(FP16, E5M2, vectorized=True, **BY_TOKEN),
}


@pytest.mark.parametrize("name", SPREAD)
def test_builds_with_no_spill_and_no_serialised_wgmma(name):
    log = nvrtc.compile_program(build(SPREAD[name]).program()).log
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0", "0", "0"], log
    assert not re.search(r"warning|serializ|Potential Performance Loss|\(C75\d\d\)", log), log


@pytest.mark.parametrize(("q", "kv"), [(BF16, BF16), (FP16, E4M3), (E4M3, E4M3)])
@pytest.mark.parametrize("options", [{}, {"rule": "tree_mask", "alibi": True, **BY_TOKEN}])
def test_every_head_size_has_a_tiling(q, kv, options):
    for d in range(8, 577, 8):
        for dv in (8, 64, 136, 256, 264, 512):
            assert choose_tiling(problem(q, kv, d, dv, **options)).stages >= 2


def test_the_key_names_what_the_kernel_is_built_for():
    key = build(problem(FP16, page=2048, vectorized=True, form="page_list", softcap=True)).key
    for word in (
        "page_size=2048",
        "layout=vectorized",
        "table=page_list",
        "float16",
        "head=128/128",
        "softcap",
    ):
        assert word in key


def test_the_pool_size_is_not_part_of_a_build():
    small = problem()
    assert build(small) == build(small._replace(cache=small.cache._replace(pages=5_000_000)))


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"page": 2048}, 128),
        ({"page": 528}, 16),
        ({"page": 5}, None),
        ({"page": 1, "form": "varlen"}, 128),
        ({"page": 1, "form": "token_table", "run": 32}, 32),
        ({"page": 16, "form": "token_table", "run": 64}, 16),
        ({"page": 16, "alignment": 8}, None),
        ({"page": 16, "d": 96}, None),
        ({"page": 16, "d": 96, "vectorized": True}, 16),
    ],
)
def test_tma_boxes_never_straddle_a_run_of_adjacent_keys(fields, keys):
    boxes = choose_tma_loads(problem(**fields), choose_tiling(problem(**fields)))
    assert (boxes and boxes.keys) == keys


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": E5M2}, "q is float8_e5m2"),
        ({"q": E4M3, "kv": BF16}, "k_cache is bfloat16"),
        ({"d": 100}, "k_cache is of head size 100"),
        ({"d": 576, "dv": 576}, "v_cache is of head size 576"),
        ({"alignment": 4}, "aligned to 4 bytes"),
        ({"out_alignment": 2}, "out is aligned to 2 bytes"),
    ],
)
def test_refusals_name_the_argument(fields, message):
    with pytest.raises(PagefillError, match=message):
        hopper.require_supported(problem(**fields))
