"""The drop-ins for FlashAttention 2 and 3: their signatures, their conventions, and what they refuse."""

import numpy as np
import pytest
import torch

from compat_support import EVEN, FP8, HEADS, Q_HEADS, Ragged, Unreadable, no_waiting, on_each_device, spelt
from pagefill import PagefillError
from pagefill.compat import flash_attn as fa2
from pagefill.compat import flash_attn_3 as fa3

both = pytest.mark.parametrize("fa", [fa2, fa3], ids=["fa2", "fa3"])
TABLE = {fa2: "block_table", fa3: "page_table"}
# FlashAttention's keywords, and pagefill's.
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.05}, {"causal": True, "scale": 0.05}),
    ({"window_size": (20, 2), "softcap": 1.5}, {"window": (20, 2), "softcap": 1.5}),
]


def varlen(fa, r, **keywords):
    return fa.flash_attn_varlen_func(r.q, r.k, r.v, r.cu_q, r.cu_k, *r.longest, **keywords)


def with_kvcache(fa, r, **keywords):
    keywords = {"cache_seqlens": r.lens, TABLE[fa]: r.table} | keywords
    return fa.flash_attn_with_kvcache(r.q.unflatten(0, (len(r.new), -1)), r.k_cache, r.v_cache, **keywords)


def test_signatures_are_flash_attentions():
    first = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    assert spelt(fa2.flash_attn_varlen_func) == first + (
        "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None "
        "deterministic=False return_attn_probs=False block_table=None"
    )
    assert spelt(fa3.flash_attn_varlen_func) == first + (
        "seqused_q=None seqused_k=None softmax_scale=None causal=False qv=None q_descale=None k_descale=None "
        "v_descale=None window_size=(-1, -1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None "
        "deterministic=False sm_margin=0 return_attn_probs=False"
    )
    assert spelt(fa2.flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )
    assert spelt(fa3.flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        "max_seqlen_q=None rotary_seqlens=None q_descale=None k_descale=None v_descale=None "
        "softmax_scale=None causal=False window_size=(-1, -1) attention_chunk=0 softcap=0.0 "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False"
    )


@both
@on_each_device
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_varlen(fa, device, theirs, ours):
    r = Ragged(device)
    out, lse, *rest = varlen(fa, r, **theirs, return_attn_probs=True)
    r.check(out, lse.t(), **ours)
    assert lse.is_contiguous() and [x.numel() for x in rest] == ([0] if fa is fa2 else [])
    assert torch.equal(varlen(fa, r, **theirs), out)


@on_each_device
def test_varlen_over_pages_with_alibi(device):
    r, slopes = Ragged(device), torch.linspace(0.01, 0.2, Q_HEADS, device=device)
    out = fa2.flash_attn_varlen_func(
        r.q, r.k_cache, r.v_cache, r.cu_q, r.cu_k, *r.longest, alibi_slopes=slopes, block_table=r.table
    )
    r.check(out, alibi_slopes=slopes)


@on_each_device
def test_seqused_k_leaves_out_the_rest_of_a_span(device):
    r = Ragged(device)
    k, v = (
        torch.nn.utils.rnn.pad_sequence(x.split(r.totals), True, torch.nan).flatten(0, 1) for x in (r.k, r.v)
    )
    cu_k = r.bounds([max(r.totals)] * len(r.totals))
    r.check(
        fa3.flash_attn_varlen_func(r.q, k, v, r.cu_q, cu_k, *r.longest, None, r.lens, causal=True),
        causal=True,
    )


@both
@on_each_device
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_with_kvcache_appends_then_attends(fa, device, theirs, ours):
    r = Ragged(device, EVEN)
    whole = r.k_cache.clone()
    k, v = (x.unflatten(0, (len(EVEN), 3)) for x in r.take_newest(r.new))
    out, lse, *rest = with_kvcache(
        fa, r, k=k, v=v, cache_seqlens=r.lens - 3, **theirs, return_softmax_lse=True
    )
    assert (lse.shape, len(rest)) == ((len(EVEN), Q_HEADS, 3), 0 if fa is fa2 else 2)
    r.check(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), **ours)
    torch.testing.assert_close(r.k_cache, whole, rtol=0, atol=0, equal_nan=True)


@both
@on_each_device
def test_with_kvcache_over_a_row_for_each_request(fa, device):
    r = Ragged(device, [(2, 48)] * 3)
    q, k, v = (x.unflatten(0, (3, -1)) for x in (r.q, r.k, r.v))
    r.check(fa.flash_attn_with_kvcache(q, k, v).flatten(0, 1))
    k_cache, v_cache, rows = k.flip(0), v.flip(0), r.integers([2, 1, 0])
    k_cache[:, 46:] = v_cache[:, 46:] = 0
    out = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k[:, 46:], v[:, 46:], cache_seqlens=46, cache_batch_idx=rows
    )
    r.check(out.flatten(0, 1))


@on_each_device
def test_ragged_queries_and_new_keys(device):
    r, counts = Ragged(device), [5, 0, 20, 4, 1]
    k, v = r.take_newest(counts)
    tables = {"page_table": r.table, "cu_seqlens_q": r.cu_q, "cu_seqlens_k_new": r.bounds(counts)}
    cached = r.lens - r.integers(counts)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        r.q, r.k_cache, r.v_cache, k, v, cache_seqlens=cached, **tables, causal=True, return_softmax_lse=True
    )
    r.check(out, lse.t(), causal=True)


@on_each_device
@pytest.mark.parametrize("shared", ["qkv", "q", "kv", ""])
def test_descales_by_request_and_head(device, shared):
    r = Ragged(device, EVEN, dtype=FP8)
    drawn = 0.25 + 0.75 * torch.rand(3, len(EVEN), HEADS, generator=torch.Generator().manual_seed(0)).to(
        device
    )
    q, k, v = (x[:1].expand_as(x) if name in shared else x for name, x in zip("qkv", drawn, strict=True))
    scales = {
        "q_scale": q.repeat_interleave(3, 0).repeat_interleave(Q_HEADS // HEADS, 1),
        "k_scale": k.repeat_interleave(r.lens, 0)[:, None],
        "v_scale": v.repeat_interleave(r.lens, 0)[:, None],
    }
    for call in (varlen, with_kvcache):
        out = call(fa3, r, q_descale=q, k_descale=k, v_descale=v)
        assert out.dtype == torch.bfloat16
        r.check(out.view(r.q.shape), **scales, roundings=1 if "v" in shared else 2)


@both
def test_a_models_window_holds_exactly_its_keys(fa):
    r = Ragged("cpu", [(1, 5000)], dtype=torch.float32)
    r.q.zero_()  # so that lse counts the keys
    lse = with_kvcache(fa, r, causal=True, window_size=(4095, 0), return_softmax_lse=True)[1]
    assert lse.exp().round().unique().tolist() == [4096]


@both
def test_a_window_holds_as_given_whatever_the_longest_request(fa):
    r = Ragged("cpu", [(200, 30)])
    r.check(varlen(fa, r, window_size=(10, 50)), window=(10, 50))


@both
@pytest.mark.parametrize(
    "window", [torch.tensor([20, -1]), tuple(torch.tensor([20, -1])), np.array([20, -1]), [20, -7]]
)
def test_options_may_be_whatever_the_peers_bindings_take(fa, window):
    r = Ragged("cpu", EVEN)
    theirs = {"window_size": window, "softmax_scale": torch.tensor(0.25), "causal": np.True_}
    for call in (varlen, with_kvcache):
        r.check(call(fa, r, **theirs).view(r.q.shape), window=(20, -1), scale=0.25, causal=True)


def test_arguments_that_matter_only_beside_another_are_accepted_alone():
    r = Ragged("cpu", EVEN)
    r.check(with_kvcache(fa3, r, cu_seqlens_k_new=r.cu_k, rotary_seqlens=r.lens).flatten(0, 1))


def test_lse_under_causal_alibi_goes_by_distance():
    r, slopes = Ragged("cpu"), torch.linspace(0.01, 0.2, Q_HEADS)
    out, lse, _ = varlen(fa2, r, causal=True, alibi_slopes=slopes, return_attn_probs=True)
    r.check(out, lse.t(), causal=True, alibi_slopes=slopes)


@both
@on_each_device
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_rectangular_and_packed_forms(fa, device, theirs, ours):
    r = Ragged(device, [(19, 19)] * 3)
    q, k, v = (x.unflatten(0, (3, -1)) for x in (r.q, r.k, r.v))
    results = [fa.flash_attn_func(q, k, v, **theirs, return_attn_probs=True)]
    qkv = torch.stack([q, *(x.repeat_interleave(Q_HEADS // HEADS, 2) for x in (k, v))], 2)
    results.append(fa.flash_attn_qkvpacked_func(qkv, **theirs, return_attn_probs=True))
    if fa is fa2:
        kv = torch.stack([k, v], 2)
        results.append(fa.flash_attn_kvpacked_func(q, kv, **theirs, return_attn_probs=True))
        r.check(
            fa.flash_attn_varlen_kvpacked_func(r.q, kv.flatten(0, 1), r.cu_q, r.cu_k, 19, 19, **theirs),
            **ours,
        )
        r.check(fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), r.cu_q, 19, **theirs), **ours)
    else:
        by_heads = torch.cat([q, k, v], 2)
        results.append(
            fa.flash_attn_qkvpacked_func(by_heads, **theirs, num_heads_q=Q_HEADS, return_attn_probs=True)
        )
    for out, lse, *rest in results:
        assert (out.shape, len(rest)) == (q.shape, int(fa is fa2))
        r.check(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), **ours)


@both
def test_inputs_may_require_gradients_until_one_is_asked_for(fa):
    r = Ragged("cpu")
    out = fa.flash_attn_varlen_func(r.q.clone().requires_grad_(), r.k, r.v, r.cu_q, r.cu_k, *r.longest)
    r.check(out.detach())
    with pytest.raises(PagefillError, match="no backward pass"):
        out.mul_(2).sum().backward()


def test_padding_goes_and_comes_back():
    states, mask = torch.arange(1.0, 25).view(2, 4, 3), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    rows, indices, bounds, longest, used = fa2.bert_padding.unpad_input(states, mask, unused)
    assert (indices.tolist(), bounds.tolist(), longest, used.tolist()) == (
        [1, 2, 3, 4, 5, 6],
        [0, 3, 6],
        3,
        [2, 3],
    )
    assert bounds.dtype == used.dtype == torch.int32
    assert torch.equal(fa2.bert_padding.index_first_axis(states.flatten(0, 1), indices), rows)
    assert torch.equal(fa2.bert_padding.pad_input(rows, indices, 2, 4), states * (mask + unused)[..., None])
    lens = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, bounds, longest = fa2.bert_padding.unpad_input_for_concatenated_sequences(states, lens)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
    with pytest.raises(PagefillError, match=r"^attention_mask "):
        fa2.bert_padding.unpad_input(states, mask.t())


@both
def test_longest_lengths_are_never_read(fa):
    r = Ragged("cpu")
    r.longest = [torch.tensor(n).as_subclass(Unreadable) for n in r.longest]
    r.check(varlen(fa, r, window_size=(9, 9)), window=(9, 9))


@both
def test_nothing_waits_for_the_gpu(fa, gpu):
    r = Ragged(gpu, EVEN)
    r.longest = [torch.tensor(n, device=gpu) for n in r.longest]
    k, v = (x.unflatten(0, (len(EVEN), 3)) for x in r.take_newest(r.new))
    with no_waiting():
        outs = varlen(fa, r), with_kvcache(fa, r, k=k, v=v, cache_seqlens=r.lens - 3).flatten(0, 1)
    for out in outs:
        r.check(out)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("fa", "call", "name", "value"),
    [
        (fa2, varlen, "dropout_p", 0.1),
        (fa2, varlen, "window_size", 5),
        *[(fa3, varlen, name, ONE) for name in ("seqused_q", "seqused_k", "qv", "k_descale")],
        *[(fa3, call, "sm_margin", 8) for call in (varlen, with_kvcache)],
        (fa3, varlen, "attention_chunk", -8),
        *[(fa3, with_kvcache, name, ONE) for name in ("qv", "page_table")],
        *[
            (fa, with_kvcache, name, ONE)
            for fa in (fa2, fa3)
            for name in ("rotary_cos", "rotary_sin", "cache_leftpad", "cache_batch_idx", "cache_seqlens", "k")
        ],
    ],
)
def test_refusals_name_the_argument(fa, call, name, value):
    with pytest.raises(PagefillError, match=f"^{name} "):
        call(fa, Ragged("cpu", EVEN), **{name: value})


@both
@pytest.mark.parametrize("fault", [{"softcap": -1.0}, {"cache_seqlens": 158}, {"cache_seqlens": None}])
def test_a_refused_call_appends_nothing(fa, fault):
    r = Ragged("cpu", EVEN, spare=0.0)
    k, v = (x.unflatten(0, (len(EVEN), 3)) for x in r.take_newest(r.new))
    before = r.k_cache.clone()
    with pytest.raises(PagefillError):
        with_kvcache(fa, r, k=k, v=v, **{"cache_seqlens": r.lens - 3} | fault)
    assert torch.equal(r.k_cache, before)
