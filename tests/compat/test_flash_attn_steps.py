"""The remembered `flash_attn_with_kvcache` step. Without a GPU, its append kernel is interpreted."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch

from api_support import assert_same, running, triton_on_cpu
from compat_support import EVEN, HEADS, Q_HEADS, SIZE, Ragged, no_waiting
from pagefill import PagefillError
from pagefill.compat import flash_attn as fa2
from pagefill.compat import sgl_flash_attn as sgl
from pagefill.compat._flash import attend, step


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(step, "is_checked", lambda _: False)
    monkeypatch.setattr(step, "_steps", {})
    with running(request.param) as device:
        yield device


def only_steps():
    return mock.patch.object(attend, "attend", side_effect=AssertionError("the step was passed over"))


def appending(r):
    q, k, v = (x.unflatten(0, (len(EVEN), 3)) for x in (r.q, *r.take_newest(r.new)))
    caches = {"k_cache": r.k_cache, "v_cache": r.v_cache, "block_table": r.table}
    return {"q": q, "k": k, "v": v, "cache_seqlens": r.lens - 3, "causal": True} | caches


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_layers_share_their_checks(device, dtype):
    for seed in range(2):
        r = Ragged(device, EVEN, seed=seed)
        r.table, r.lens, whole = r.table.to(dtype), r.lens.to(dtype), (r.k_cache.clone(), r.v_cache.clone())
        slopes = torch.rand(Q_HEADS, device=device) / 8
        with only_steps():
            out, lse = fa2.flash_attn_with_kvcache(
                **appending(r), window_size=(40, 0), alibi_slopes=slopes, return_softmax_lse=True
            )
        options = {"causal": True, "window": (40, 0), "alibi_slopes": slopes}
        r.check(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), **options)
        assert_same(torch.stack([r.k_cache, r.v_cache]), torch.stack(whole))
    assert len(step._steps) == 1


@pytest.mark.parametrize("rows", [None, [4, 0, 2, 1]])
def test_a_cache_without_a_table(device, rows):
    for seed in range(2):
        r = Ragged(device, EVEN, seed=seed)
        caches = r.k.new_full((5, 2, 160, HEADS, SIZE), torch.nan)[:, :, :150].unbind(1)
        for cache, keys in zip(caches, (r.k, r.v), strict=True):
            for row, own in zip(rows or range(4), keys.split(r.totals), strict=True):
                cache[row, : len(own) - 3] = own[:-3]
        given = appending(r) | {"k_cache": caches[0], "v_cache": caches[1], "block_table": None}
        with only_steps():
            out = fa2.flash_attn_with_kvcache(**given, cache_batch_idx=rows and r.integers(rows))
        r.check(out.flatten(0, 1), causal=True)
        rows = rows and rows[::-1]


def test_ragged_queries_over_a_table_that_grows(device):
    r = Ragged(device)
    for spare in range(2):
        table = torch.nn.functional.pad(r.table, (0, spare))
        given = {"cu_seqlens_q": r.cu_q, "cu_seqlens_k_new": r.cu_k, "cache_seqlens": r.lens}
        with only_steps():
            r.check(sgl.flash_attn_with_kvcache(r.q, r.k_cache, r.v_cache, page_table=table, **given))
    assert len(step._steps) == 1


@pytest.mark.parametrize("fault", ["softcap", "q", "k", "v_cache", "qv"])
def test_a_refused_call_appends_nothing_after_good_ones(device, fault):
    r = Ragged(device, EVEN, spare=0.0)
    given = appending(r)
    given["page_table"] = given.pop("block_table")
    sgl.flash_attn_with_kvcache(**given)
    r.take_newest(r.new)
    inside = r.k_cache.flatten()[: given["k"].numel()].view_as(given["k"])
    bad = {"softcap": -1.0, "q": given["q"].half(), "k": inside, "v_cache": r.k_cache, "qv": 0}[fault]
    before = torch.stack([r.k_cache, r.v_cache])
    with pytest.raises(PagefillError, match=fault):
        sgl.flash_attn_with_kvcache(**given | {fault: bad})
    assert_same(torch.stack([r.k_cache, r.v_cache]), before)


@pytest.mark.parametrize("fault", [-1, 158, "page"])
def test_a_request_without_room_stores_nothing(device, fault):
    r = Ragged(device, EVEN, spare=0.0)
    wanted = r.k_cache.index_fill(0, r.table[1, :1].long(), 0)
    given = appending(r)
    if fault == "page":
        r.table[1, 0] = len(r.k_cache)
    else:
        given["cache_seqlens"][1] = fault
    with only_steps(), pytest.raises(PagefillError) if device.type == "cpu" else contextlib.nullcontext():
        assert fa2.flash_attn_with_kvcache(**given).isnan().flatten(1).all(1).tolist() == [0, 1, 0, 0]
    assert torch.equal(r.k_cache, wanted)


@pytest.mark.parametrize("name", ["q", "k"])
def test_an_unaligned_tensor_after_aligned_ones(device, name):
    r = Ragged(device, EVEN)
    given = appending(r)
    fa2.flash_attn_with_kvcache(**given)
    r.take_newest(r.new)
    given[name] = torch.nn.functional.pad(given[name].flatten(), (1, 0))[1:].view_as(given[name])
    r.check(fa2.flash_attn_with_kvcache(**given).flatten(0, 1), causal=True)


def test_no_tensor_of_the_callers_is_kept(device):
    given = appending(Ragged(device, EVEN))
    fa2.flash_attn_with_kvcache(**given)
    kept = [weakref.ref(x) for x in given.values() if isinstance(x, torch.Tensor)]
    del given
    assert step._steps and not any(reference() is not None for reference in kept)


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_the_append_kernel_builds(chip, monkeypatch):
    triton_support = pytest.importorskip("triton_support")
    monkeypatch.setattr(step, "is_checked", lambda _: False)
    monkeypatch.setattr(step, "_steps", {})
    monkeypatch.setattr(step.dispatch, "attend", lambda q, *_, **__: (q, None))
    with triton_on_cpu(), triton_support.compiled(chip) as built:
        fa2.flash_attn_with_kvcache(**appending(Ragged("cpu", EVEN)))
    assert [kernel.name for kernel in built] == ["append_lines"]


def test_a_graph_replays_a_step_and_nothing_waits(gpu):
    r = Ragged(gpu, EVEN)
    given = appending(r)
    with only_steps(), no_waiting():
        fa2.flash_attn_with_kvcache(**given)
    with only_steps(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fa2.flash_attn_with_kvcache(**given)
    r.take_newest(r.new)
    graph.replay()
    r.check(out.flatten(0, 1), causal=True)
