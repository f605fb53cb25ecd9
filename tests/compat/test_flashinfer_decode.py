"""The drop-ins for FlashInfer's decode wrappers, and for its calls on one request."""

import functools
import math

import numpy as np
import pytest
import torch

from compat_support import EVEN, FP8, HEADS, Q_HEADS, SIZE, Ragged, no_waiting, on_each_device
from pagefill import PagefillError
from pagefill.compat import flashinfer
from pagefill.compat.flashinfer import decode, prefill

Decode, LN2 = decode.BatchDecodeWithPagedKVCacheWrapper, math.log(2)
ONE_EACH = [(1, 70), (1, 1), (1, 150), (1, 16)]
THEIRS = {"window_left": 20, "logits_soft_cap": 1.5, "sm_scale": 0.05}
OURS = {"window": (20, -1), "softcap": 1.5, "scale": 0.05}


def planned(r, wrapper=None, **keywords):
    wrapper = wrapper or Decode(r.q)
    keywords = {"q_data_type": r.q.dtype} | keywords
    wrapper.plan(r.indptr, r.indices, r.last, Q_HEADS, HEADS, SIZE, r.page, **keywords)
    return wrapper


def graph_wrapper(r):
    buffers = torch.zeros_like(r.indptr), r.integers([-1] * 100), torch.zeros_like(r.last)
    return decode.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(r.q, *buffers), buffers


@on_each_device
@pytest.mark.parametrize("requests", [ONE_EACH, EVEN])
def test_decode(device, requests):
    r = Ragged(device, requests)
    wrapper = planned(r, **THEIRS, q_len_per_req=r.new[0], seq_lens=r.lens.cpu())
    out, lse = wrapper.run_return_lse(r.q, (r.k_cache, r.v_cache))
    r.check(out, lse * LN2, causal=True, **OURS)
    r.check(wrapper.forward(r.q, (r.k_cache, r.v_cache), v_scale=0.5), causal=True, v_scale=0.5)
    with pytest.raises(PagefillError, match=r"^q .*q_len_per_req"):
        wrapper.run(torch.cat([r.q, r.q]), (r.k_cache, r.v_cache))


def test_data_type_is_the_caches_and_fp8_queries_keep_their_output_type():
    r = Ragged("cpu", ONE_EACH, dtype=FP8)
    wrapper = planned(r, o_data_type="float16")
    wrapper.plan = functools.partial(decode.fast_decode_plan, wrapper)
    out = planned(r, wrapper, q_data_type=None, data_type=FP8).run(r.q, (r.k_cache, r.v_cache))
    assert out.dtype == torch.float16
    r.check(out)
    r.q = r.q.half()
    r.check(planned(r, data_type=FP8).run(r.q, (r.k_cache, r.v_cache)))


def test_graph_buffers_are_filled_or_planned_as_they_are():
    r, other = Ragged("cpu", ONE_EACH), Ragged("cpu", ONE_EACH[::-1], seed=1)
    wrapper, buffers = graph_wrapper(r)
    r.check(planned(r, wrapper).run(r.q, (r.k_cache, r.v_cache)))
    assert wrapper.is_cuda_graph_enabled and torch.equal(buffers[0], r.indptr)
    for buffer, table in zip(buffers, (other.indptr, other.indices, other.last), strict=True):
        buffer[: len(table)] = table
    decode.fast_decode_plan(wrapper, *buffers, Q_HEADS, HEADS, SIZE, r.page, q_data_type=r.q.dtype)
    other.check(wrapper.run(other.q, (other.k_cache, other.v_cache)))
    with pytest.raises(PagefillError, match=r"^q_len_per_req "):
        planned(r, wrapper, q_len_per_req=2)
    with pytest.raises(PagefillError, match=r"^indptr "):
        planned(Ragged("cpu", ONE_EACH[1:]), wrapper)


def test_a_graph_replays_later_plans_and_nothing_waits(gpu):
    r, other = Ragged(gpu, ONE_EACH), Ragged(gpu, ONE_EACH[::-1], seed=1)
    wrapper, graph = graph_wrapper(r)[0], torch.cuda.CUDAGraph()
    with no_waiting():
        planned(r, wrapper).run(r.q, (r.k_cache, r.v_cache))
    with torch.cuda.graph(graph):
        out = wrapper.run(r.q, (r.k_cache, r.v_cache))
    for name in ("q", "k_cache", "v_cache"):
        getattr(r, name).copy_(getattr(other, name))
    planned(other, wrapper)
    graph.replay()
    other.check(out)


@on_each_device
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_one_request(device, layout):
    r = Ragged(device, [(5, 70)])
    keys = [x if layout == "NHD" else x.transpose(0, 1).contiguous() for x in (r.k, r.v)]
    out, lse = prefill.single_prefill_with_kv_cache_return_lse(
        r.q, *keys, causal=True, kv_layout=layout, **THEIRS
    )
    r.check(out, lse * LN2, causal=True, **OURS)
    r.q, r.cu_q = r.q[:1], r.bounds([1])
    out, lse = decode.single_decode_with_kv_cache(
        r.q[0], *keys, layout, **THEIRS, v_scale=0.5, return_lse=True
    )
    r.check(out[None], lse[None] * LN2, **OURS, v_scale=0.5)


@on_each_device
def test_one_requests_masks_and_scales(device):
    r, bits = Ragged(device, [(5, 70)], dtype=FP8), np.random.default_rng(0).random((5, 70)) < 0.5
    mask, packed = (torch.tensor(x, device=device) for x in (bits, np.packbits(bits, bitorder="little")))
    call = functools.partial(
        flashinfer.single_prefill_with_kv_cache, r.q, r.k, r.v, 0.75, 0.25, 0.5, torch.half
    )
    for out in (call(mask), call(mask.flatten()), call(~mask, packed)):
        r.check(out, mask=mask.flatten(), q_scale=0.75, k_scale=0.25, v_scale=0.5)
    for wrong in (mask.t(), mask.repeat(1, 2)):
        with pytest.raises(PagefillError, match=r"^custom_mask "):
            call(wrong)
