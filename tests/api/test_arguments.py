"""Bad arguments to each public function are refused by name, and nothing is written."""

import inspect
import math
import re
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import pagefill
from cases import BF16, E4M3, FP16, FP32
from pagefill import Batch, PagefillError
from pagefill.spec.memory import may_overlap
from pagefill.spec.options import DEFAULTS


def ones(*shape, dtype=BF16, **keywords):
    return torch.ones(shape, **keywords).to(dtype)


def refused(name):
    return pytest.raises(PagefillError, match=rf"(?<!\w){re.escape(name)}(?!\w)")


def attention_arguments():
    batch = Batch.from_block_table([0, 2, 3], [[0], [1]], [4, 2])
    return {"q": ones(3, 4, 8), "k_cache": ones(2, 4, 2, 8), "v_cache": ones(2, 4, 2, 8), "batch": batch}


BAD_FOR_ATTENTION = {
    "q": [
        None, [[1.0]], ones(3, 32), ones(3, 3, 8), ones(3, 0, 8), ones(3, 4, 16), ones(3, 4, 8, dtype=FP16),
        ones(3, 4, 8, dtype=torch.float64), ones(3, 4, 8, dtype=E4M3), ones(3, 4, 16)[..., ::2],
        ones(3, 4, 8).requires_grad_(), ones(3, 4, 8).to_sparse(),
    ],
    "k_cache": [None, ones(8, 8), ones(2, 4, 2, 8, dtype=torch.uint8), ones(2, 4, 2, 8, device="meta")],
    "v_cache": [None, ones(2, 4, 1, 8), ones(8, 2, 8), ones(2, 4, 2, 8, dtype=FP16), ones(2, 4, 2, 0)],
    "batch": [None, ([0, 3], [[0]], [3])],
    "causal": [1, None, "yes"],
    "scale": [math.nan, math.inf, True, "1", ones()],
    "window": [5, (1,), (1, 2, 3), (-2, 0), (1.0, 0), (True, 0), "ab", range(1, -1, -1)],
    "sink_tokens": [-1, 0.0, False],
    "softcap": [-1.0, math.inf, False],
    "sink_logits": [1.0, ones(3), ones(1, 4), ones(4, dtype=torch.int32), ones(4, device="meta")],
    "alibi_slopes": [[1.0] * 4, ones(2), ones(3, 4), ones(4, dtype=torch.int64)],
    "q_scale": ["1", math.nan, ones(2), ones(2, 4, dtype=FP32), ones(3, 4)],
    "k_scale": [True, [1.0], ones(4), ones(2, 4, dtype=FP32), ones(2, 4, 2), ones(2, dtype=torch.int32)],
    "v_scale": [math.inf, ones(3, 4, 2, dtype=FP32)],
    "out": [
        0, ones(4, 4, 8), ones(3, 32), ones(3, 4, 8, dtype=FP16), ones(3, 4, 16)[..., ::2],
        ones(1, 4, 8).expand(3, 4, 8), ones(96).as_strided((3, 4, 8), (16, 8, 1)),
        ones(3, 4, 8).requires_grad_(),
    ],
    "return_lse": [0, None],
    "key_indices": [[[0]], torch.zeros(3, 2), torch.zeros(99, 2, dtype=torch.int32)],
    "invariant": [0],
    "mixed_precision": [1, None],
    "backend": ["cuda", None, ["cpu"], "triton", "hopper"],
    "path": ["fast", None],
}  # fmt: skip


def each(table):
    pairs = [(name, number) for name, values in table.items() for number in range(len(values))]
    return pytest.mark.parametrize(("name", "number"), pairs)


@each(BAD_FOR_ATTENTION)
def test_attention_and_explain(name, number):
    """The good calls come first, so that a remembered signature cannot let a bad one through."""
    good = attention_arguments() | {
        "out": ones(3, 4, 8),
        "scale": 1,
        "window": (1, 0),
        "softcap": 0,
        "k_scale": 1,
    }
    pagefill.attention(**good)
    good["out"].fill_(7)
    for function in (pagefill.attention, pagefill.explain):
        with refused(name):
            function(**good | {name: BAD_FOR_ATTENTION[name][number]})
    assert (good["out"] == 7).all()


def test_the_keywords_are_the_declared_options():
    keywords = {
        name: parameter.default
        for name, parameter in inspect.signature(pagefill.attention).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in ("out", "return_lse")
    }
    assert keywords | {"q_rest": None, "cache_format": ""} == DEFAULTS._asdict()
    assert keywords.keys() < BAD_FOR_ATTENTION.keys()

    x, batch = torch.zeros(1, 1, 8), Batch.from_varlen([0, 1])
    with mock.patch("pagefill.api.attention.attend", return_value=(x, None)) as attend:
        pagefill.attention(x, x, x, batch, **{name: name for name in keywords})
    assert all(getattr(attend.call_args.args[4], name) == name for name in keywords)


def test_an_error_names_the_cause_and_the_mend():
    with pytest.raises(PagefillError, match=r"cu_seqlens_q\[0\] is 4.*bounds of the requests"):
        Batch.from_block_table([4, 1], [[0], [1]], [4, 2])
    with pytest.raises(PagefillError, match=r"block_table is a list of tensors.*padded by -1"):
        Batch.from_block_table([0, 2, 3], [torch.tensor([0, 1]), torch.tensor([2])], [4, 2])
    head_major = ones(2, 2, 16, 8)
    with pytest.raises(PagefillError, match=r"k_cache is .*transpose\(1, 2\)"):
        pagefill.attention(**attention_arguments() | {"k_cache": head_major, "v_cache": head_major})


def test_shapes_that_fitted_another_batch_are_checked_again():
    good = attention_arguments() | {"q_scale": ones(3, 4, dtype=FP32), "alibi_slopes": ones(2, 4)}
    pagefill.attention(**good)
    with refused("q_scale"):
        pagefill.attention(**good | {"q": ones(5, 4, 8)})
    with refused("alibi_slopes"):
        pagefill.attention(**good | {"batch": Batch.from_block_table([0, 3], [[0]], [4])})
    with refused("key_ranges"):
        batch = Batch.from_block_table([0, 2], [[0]], [4], key_ranges=[[0, 1]] * 2)
        pagefill.attention(**attention_arguments() | {"batch": batch})
    with refused("k_cache"):
        pagefill.attention(**attention_arguments() | {"batch": Batch.from_varlen([0, 3])})


def test_gradients_are_refused_only_where_they_are_due():
    arguments = attention_arguments() | {"q": torch.nn.Parameter(ones(3, 4, 8))}
    arguments["k_cache"].requires_grad_()
    for q in (arguments["q"], arguments["q"].detach()):
        with torch.no_grad():
            assert (pagefill.attention(**arguments | {"q": q}) == 1).all()
        with pytest.raises(PagefillError, match="requires gradients"):
            pagefill.attention(**arguments | {"q": q})


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
def test_a_tangent_is_refused_even_after_a_like_call_has_passed(name):
    arguments = attention_arguments()
    with forward_ad.dual_level():
        assert (pagefill.attention(**arguments) == 1).all()
        dual = forward_ad.make_dual(arguments[name], torch.ones_like(arguments[name]))
        with refused(name):
            pagefill.attention(**arguments | {name: dual})


def test_each_tensor_must_be_on_the_gpu_with_the_others(gpu):
    good = attention_arguments() | {"out": ones(3, 4, 8), "sink_logits": ones(4), "alibi_slopes": ones(4)}
    good |= {"q_scale": ones(4), "k_scale": ones(2), "v_scale": ones(2)}
    on_gpu = {name: value.to(gpu) for name, value in good.items() if name != "batch"}
    for name in on_gpu.keys() - {"q"}:
        with refused(name):
            pagefill.attention(**good | on_gpu | {name: good[name]})
    with refused("cu_seqlens_q"):
        batch = Batch.from_block_table(torch.tensor([0, 3], device=gpu), [[0]], [4])
        pagefill.attention(**attention_arguments() | {"batch": batch})
    assert (on_gpu["out"] == 1).all()


def test_out_may_lie_between_an_input_but_not_on_it():
    arguments, fused = attention_arguments(), ones(3, 8, 8)
    arguments["q"] = fused[:, :4]
    assert pagefill.attention(**arguments, out=fused[:, 4:]).data_ptr() == fused[:, 4:].data_ptr()
    pagefill.attention(**arguments, out=ones(3, 4, 8))
    on_cache = arguments["v_cache"].view(4, 4, 8)[1:]
    for name, out in (("q", fused[:, :4]), ("q", fused[:, 3:7]), ("v_cache", on_cache)):
        with pytest.raises(PagefillError, match=f"out shares memory with {name}"):
            pagefill.attention(**arguments, out=out)


def test_no_overlap_goes_unnoticed():
    memory, generator = torch.arange(4000), torch.Generator().manual_seed(0)

    def view():
        sizes, strides, offset = (torch.randint(1, n, (3,), generator=generator).tolist() for n in (4, 5, 30))
        return memory.as_strided(sizes, [strides[0] * 12, strides[1] * 2, 1], offset[0])

    pairs = [(view(), view()) for _ in range(500)]
    apart = [(a, b) for a, b in pairs if not may_overlap(a, b)]
    assert len(apart) > 100 and not any(torch.isin(a.flatten(), b.flatten()).any() for a, b in apart)


BAD_FOR_WRITE = {
    "k": [None, ones(3, 16), ones(3, 1, 16), ones(3, 2, 8), ones(1, 2, 16), ones(3, 2, 16, dtype=torch.int8),
          ones(3, 2, 16, dtype=E4M3)],
    "v": [None, ones(3, 2, 4), ones(3, 2, 32)[..., ::2]],
    "k_cache": [None, ones(2, 4, 2, 16, dtype=torch.uint8),
                ones(1, 4, 2, 16, dtype=E4M3).expand(2, 4, 2, 16)],
    "v_cache": [None, ones(2, 4, 2, 16)],
    "slots": [None, [0.5], [[0]], [0, 8], ones(2), torch.zeros(2, dtype=torch.int32, device="meta")],
    "k_scale": [0.0, math.nan, ones(3)],
    "compute_scales": [1, True],
}  # fmt: skip


@each(BAD_FOR_WRITE)
def test_write_kv(name, number):
    caches = {"k_cache": ones(2, 4, 2, 16, dtype=E4M3), "v_cache": ones(2, 4, 2, 16, dtype=E4M3)}
    good = {"k": 4 * ones(3, 2, 16), "v": 4 * ones(3, 2, 16), "slots": [0, 5], "k_scale": 2.0, **caches}
    with refused(name):
        pagefill.write_kv(**good | {name: BAD_FOR_WRITE[name][number]})
    assert all((cache.float() == 1).all() for cache in caches.values())


def test_write_kv_refuses_destinations_that_share_memory():
    new, cache, scale = ones(1, 2, 16), ones(8, 2, 16, dtype=E4M3), ones(8, 1, 2, dtype=FP32)
    with pytest.raises(PagefillError, match="k_cache shares memory with v_cache"):
        pagefill.write_kv(new, new[..., :8], cache, cache[..., :8], [0])
    with pytest.raises(PagefillError, match="k_scale shares memory with v_scale"):
        pagefill.write_kv(
            new, new, cache, cache.clone(), [0], k_scale=scale, v_scale=scale, compute_scales=True
        )
    with refused("k_scale"):
        pagefill.write_kv(new, None, cache, None, [0], k_scale=scale[:1].expand(8, 1, 2), compute_scales=True)
    with refused("v_scale"):
        pagefill.write_kv(new, None, cache, None, [0], v_scale=2.0)


BAD_FOR_MERGE = {
    "outs": [None, [], ones(3, 4, 8), [ones(3, 4, 8), None], [ones(3, 4, 8), ones(3, 4, 4)],
             [ones(3, 4, 8), ones(3, 4, 8, dtype=FP16)], ones(2, 3, 4, 8, dtype=E4M3)],
    "lses": [None, ones(3, 3, 4, dtype=FP32), ones(2, 4, 3, dtype=FP32), ones(2, 3, 4)],
    "out": [1, ones(3, 4, 4), ones(3, 4, 8, dtype=torch.int16), ones(1, 4, 8).expand(3, 4, 8)],
}  # fmt: skip


@each(BAD_FOR_MERGE)
def test_merge(name, number):
    good = {"outs": ones(2, 3, 4, 8), "lses": ones(2, 3, 4, dtype=FP32)}
    with refused(name):
        pagefill.merge(**good | {name: BAD_FOR_MERGE[name][number]})


def test_merge_refuses_an_out_that_straddles_parts():
    outs = ones(2, 3, 4, 8)
    with pytest.raises(PagefillError, match=r"out shares memory with outs\[0\]"):
        pagefill.merge(outs, ones(2, 3, 4, dtype=FP32), out=outs.flatten(0, 1)[1:4])


@pytest.mark.parametrize("name", ["k_cache", "v_cache", "batch"])
def test_gather(name):
    good = {key: value for key, value in attention_arguments().items() if key != "q"}
    with refused(name):
        pagefill.gather(**good | {name: ones(3)})


@pytest.mark.parametrize("cache", [ones(8, 2, 8), ones(2, 4, 2, 8), ones(2, 2, 8, 8).transpose(1, 2)])
def test_vectorized_view(cache):
    with refused("k_cache"):
        pagefill.vectorized_view(cache, cache)


CONSTRUCTORS = {
    Batch.from_block_table: {"block_table": [[0], [1, 2]], "kv_lens": [1, 1]},
    Batch.from_page_list: {"kv_indptr": [0, 1, 2], "page_indices": [0, 1], "last_page_lens": [1, 1]},
    Batch.from_token_table: {"req_to_token": [[0]], "req_indices": [0, 0], "kv_lens": [1, 1], "page_size": 1},
    Batch.from_varlen: {"cu_seqlens_k": [0, 1, 2]},
}


@pytest.mark.parametrize("constructor", CONSTRUCTORS, ids=lambda function: function.__name__)
def test_batch_constructors(constructor):
    good = {"cu_seqlens_q": [0, 1, 2], "max_kv_tokens": 2, **CONSTRUCTORS[constructor]}
    assert "2 requests" in repr(constructor(**good))
    for name in good:
        for bad in ("12", 1.5, [0.5, 1, 2], [[[0]]], torch.zeros(3), torch.zeros(3, dtype=torch.int16), -1):
            with refused(name):
                constructor(**good | {name: bad})
    for name in good.keys() & {"block_table", "kv_lens", "kv_indptr", "req_indices", "cu_seqlens_k"}:
        with refused(name):
            constructor(**good | {name: good[name][1:]})
    for name, bad in (
        ("cu_seqlens_q", []),
        ("mask", [1, 0]),
        ("tree_mask", [[True]]),
        ("key_ranges", [0, 1]),
    ):
        with refused(name):
            constructor(**good | {name: bad})
    with refused("tree_mask"):
        constructor(**good, mask=[True], tree_mask=[True])


def test_a_page_list_takes_one_kind_of_length():
    with refused("last_page_lens"):
        Batch.from_page_list([0, 1], [0, 1], [0], [1], kv_lens=[1])


def test_a_batch_comes_from_a_constructor():
    with pytest.raises(PagefillError, match="from_block_table"):
        pagefill.Batch([0, 4])
