"""FlashAttention's caches without a table, and its options that move or rotate keys."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import pagefill
from compat_support import EVEN, FP8, HEADS, Q_HEADS, SIZE, Ragged, on_each_device
from pagefill import PagefillError, reference
from pagefill.compat import flash_attn as fa2
from pagefill.compat import flash_attn_3 as fa3

both = pytest.mark.parametrize("fa", [fa2, fa3], ids=["fa2", "fa3"])
# Which of [rows, K or V, tokens, heads] each axis of the memory is.
ORDERS = {
    "rows": "krth",
    "heads first": "krht",
    "tokens first": "ktrh",
    "kv inside": "rtkh",
    "kv by row": "rkth",
}


def empty_rows(order, rows, length, device="cpu"):
    sizes = {"k": 2, "r": rows, "t": length, "h": HEADS}
    memory = torch.full(
        [sizes[axis] for axis in order] + [SIZE], torch.nan, dtype=torch.bfloat16, device=device
    )
    return memory.permute(*map(order.index, "krth"), 4).unbind()


def fill(caches, r, rows, starts=None):
    for cache, keys in zip(caches, (r.k, r.v), strict=True):
        for row, start, own in zip(rows, starts or [0] * len(rows), keys.split(r.totals), strict=True):
            cache[row, start : start + len(own)] = own


def by_request(r, tensor):
    return tensor.unflatten(0, (len(r.requests), -1))


def newest(r, count):
    return [torch.stack([own[-count:] for own in keys.split(r.totals)]) for keys in (r.k, r.v)]


@on_each_device
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("rows", [None, [5, 0, 3, 1]])
def test_a_slice_of_a_cache_with_spare_rows(device, order, rows):
    r, caches = Ragged(device, EVEN), empty_rows(order, 6, 160, device)
    fill(caches, r, rows or range(4))
    whole = [cache.clone() for cache in caches]
    for row, total in zip(rows or range(4), r.totals, strict=True):
        caches[0][row, total - 3 : total] = caches[1][row, total - 3 : total] = 0
    given = {"cache_seqlens": r.lens - 3, "cache_batch_idx": rows and r.integers(rows), "causal": True}
    out = fa2.flash_attn_with_kvcache(
        by_request(r, r.q), *(x[:, :151] for x in caches), *newest(r, 3), **given
    )
    r.check(out.flatten(0, 1), causal=True)
    torch.testing.assert_close(list(caches), whole, rtol=0, atol=0, equal_nan=True)


@on_each_device
@pytest.mark.parametrize("orders", [("krht", "krht"), ("krht", "krth"), ("krth", "krth")])
def test_keys_of_any_strides_without_a_cache(device, orders):
    r = Ragged(device, [(3, 21)] * 2)
    caches = [empty_rows(order, 2, 24, device)[0][:, :21] for order in orders]
    fill(caches, r, range(2))
    r.check(fa2.flash_attn_func(by_request(r, r.q), *caches).flatten(0, 1))


def test_a_length_beyond_the_slice_is_refused():
    r, caches = Ragged("cpu", EVEN), empty_rows("krth", 4, 160)
    with pytest.raises(PagefillError, match=r"^cache_seqlens\[2\] is 150.* 149, the keys that the cache has"):
        fa2.flash_attn_with_kvcache(by_request(r, r.q), *(x[:, :149] for x in caches), cache_seqlens=r.lens)


@pytest.mark.parametrize(("requests", "length"), [(0, 5), (2, 0)])
def test_an_empty_cache(requests, length):
    q, caches = (
        torch.ones(requests, 3, Q_HEADS, SIZE, dtype=torch.bfloat16),
        empty_rows("krht", requests, length),
    )
    for call in (fa3.flash_attn_with_kvcache, fa3.flash_attn_func):
        assert torch.equal(call(q, *caches, attention_chunk=4), torch.zeros_like(q))
        assert torch.equal(call(q, *caches), torch.zeros_like(q))


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_decode_loop_over_slices_needs_one_kernel(order, interpreter, monkeypatch):
    builds, caches = set(), empty_rows(order, 2, 48)

    def note_build(q, *arguments, **keywords):
        builds.add(pagefill.explain(q, *arguments, **keywords, backend="triton").build)
        return q

    monkeypatch.setattr(pagefill, "attention", note_build)
    for n in range(1, 49):
        fa2.flash_attn_with_kvcache(caches[0][:, :1], *(x[:, :n] for x in caches))
    assert len(builds) == 1


@both
@on_each_device
@pytest.mark.parametrize("theirs", [{}, {"causal": True}, {"window_size": (20, 1)}])
def test_leftpad(fa, device, theirs):
    r, caches, pads = Ragged(device, EVEN), empty_rows("krth", 4, 160, device), [7, 40, 0, 1]
    fill(caches, r, range(4), pads)
    slopes = {"alibi_slopes": torch.linspace(0.01, 0.2, Q_HEADS, device=device)} if fa is fa2 else {}
    lens = {"cache_leftpad": r.integers(pads), "cache_seqlens": r.lens + r.integers(pads) - 2}
    out = fa.flash_attn_with_kvcache(by_request(r, r.q), *caches, *newest(r, 2), **lens, **theirs, **slopes)
    r.check(out.flatten(0, 1), causal="causal" in theirs, window=theirs.get("window_size"), **slopes)


def chunks(r, size):
    blocks = [
        (torch.arange(total - new, total)[:, None] // size == torch.arange(total) // size).flatten()
        for new, total in r.requests
    ]
    return torch.cat(blocks).to(r.device)


@on_each_device
@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, (5, 2))])
def test_chunks(device, causal, window):
    r, theirs = Ragged(device), {"attention_chunk": 12, "causal": causal, "window_size": window}
    out = fa3.flash_attn_varlen_func(r.q, r.k, r.v, r.cu_q, r.cu_k, *r.longest, **theirs)
    r.check(out, mask=chunks(r, 12), window=(-1, 0) if causal else window)


@on_each_device
def test_chunks_count_from_the_end_of_the_leftpad_in_rows_of_a_page_table(device):
    r, pads = Ragged(device, EVEN), [7, 16, 0, 1]
    caches = empty_rows("krth", 5, 160, device)
    fill(caches, r, [4, 2, 0, 1], pads)
    pages = [cache.reshape(-1, 8, HEADS, SIZE) for cache in caches]
    tables = {"page_table": r.integers(range(100)).view(5, 20), "cache_batch_idx": r.integers([4, 2, 0, 1])}
    tables |= {"cache_leftpad": r.integers(pads), "cache_seqlens": r.lens + r.integers(pads)}
    out = fa3.flash_attn_with_kvcache(by_request(r, r.q), *pages, **tables, attention_chunk=12)
    r.check(out.flatten(0, 1), mask=chunks(r, 12))


@on_each_device
def test_seqused_q_leaves_out_the_rest_of_a_span(device):
    r = Ragged(device)
    q = torch.nn.utils.rnn.pad_sequence(r.q.split(r.new), True, 1.0)
    used, cu_q = r.integers(r.new), r.bounds([q.shape[1]] * len(q))
    theirs = {"seqused_q": used, "causal": True, "window_size": (20, -1)}
    out = fa3.flash_attn_varlen_func(q.flatten(0, 1), r.k, r.v, cu_q, r.cu_k, *r.longest, **theirs).view(
        q.shape
    )
    real = torch.arange(q.shape[1], device=device) < used[:, None]
    r.check(out[real], causal=True, window=(20, -1))
    assert not out[~real].any()


def rotated(x, positions, angles, interleaved):
    """As complex numbers in float64."""
    half = angles.shape[1]
    real, imaginary = (
        torch.arange(2 * half).view(half, 2).t() if interleaved else torch.arange(2 * half).view(2, half)
    )
    x = x.double()
    turned = torch.complex(x[..., real], x[..., imaginary]) * angles[positions][..., None, :]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@on_each_device
@pytest.mark.parametrize(
    ("fa", "dtype", "interleaved", "theirs"),
    [
        (fa2, torch.bfloat16, True, {"causal": True}),
        (fa2, torch.bfloat16, False, {}),
        (fa3, torch.bfloat16, False, {"window_size": (200, 200), "rotary_seqlens": [9, 0, 4, 100]}),
        (fa3, FP8, True, {"causal": True}),
    ],
)
def test_rotary_embedding(device, fa, dtype, interleaved, theirs):
    r, caches = Ragged(device, EVEN, dtype=dtype), [x.to(dtype) for x in empty_rows("krth", 4, 160, device)]
    fill(caches, r, range(4))
    angles = torch.arange(160.0 * 24, device=device).view(160, 24)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    starts = r.integers(theirs["rotary_seqlens"]) if "rotary_seqlens" in theirs else r.lens - 3
    keywords = theirs | {"rotary_seqlens": starts} if "rotary_seqlens" in theirs else theirs
    q, (k, v) = by_request(r, r.q), newest(r, 3)
    out = fa.flash_attn_with_kvcache(
        q, *caches, k, v, rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved,
        cache_seqlens=r.lens - 3, **keywords,
    )  # fmt: skip

    turns, steps = torch.complex(cos.double(), sin.double()), torch.arange(3, device=device)
    r.q = (
        rotated(q, starts[:, None] + steps * bool(theirs), turns, interleaved).float().to(dtype).flatten(0, 1)
    )
    k = rotated(k, starts[:, None] + steps, turns, interleaved).float().to(dtype)
    for row, own in enumerate(r.k.split(r.totals)):
        own[-3:] = k[row]
        assert torch.equal(caches[0][row, : len(own)].float(), own.float())
    r.check(out.flatten(0, 1), causal="causal" in theirs)


@on_each_device
@pytest.mark.parametrize("one_buffer", [True, False])
def test_qv_adds_its_product_with_the_values(device, one_buffer, monkeypatch):
    r = Ragged(device, EVEN)
    expected = reference.attention(r.q, r.k, r.k[..., :96], pagefill.Batch.from_varlen(r.cu_q, r.cu_k))
    new = by_request(r, r.take_newest(r.new)[0])
    v_cache, k_cache = (x if one_buffer else x.contiguous() for x in r.k_cache.split(96, -1))
    (qv, q), (v, k) = by_request(r, r.q).split(96, -1), new.split(96, -1)
    read, attention = [], pagefill.attention
    monkeypatch.setattr(pagefill, "attention", lambda *x, **y: read.append(x[1]) or attention(*x, **y))
    out = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, qv, cache_seqlens=r.lens - 3, page_table=r.table, causal=True
    )
    torch.testing.assert_close(out.flatten(0, 1).double(), expected, rtol=2**-7, atol=2**-7)
    assert (read[0].data_ptr() == v_cache.data_ptr()) == one_buffer


def test_qv_over_tensors_without_an_address():
    tensors = torch.randn(4, 2, 5, HEADS, 64, generator=torch.Generator().manual_seed(0))
    q, k, v, qv = map(AsyncCollectiveTensor, tensors)
    assert torch.equal(fa3.flash_attn_func(q, k, v, qv=qv), fa3.flash_attn_func(*tensors[:3], qv=tensors[3]))
