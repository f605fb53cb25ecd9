"""The drop-ins for FlashInfer: their signatures, their conventions, and what they refuse."""

import math

import numpy as np
import pytest
import torch

from compat_support import FP8, HEADS, Q_HEADS, REQUESTS, SIZE, Ragged, no_waiting, on_each_device, spelt
from pagefill import PagefillError
from pagefill.compat import flash_attn, flashinfer

Paged, Dense = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithRaggedKVCacheWrapper
both = pytest.mark.parametrize("kind", [Paged, Dense], ids=["paged", "ragged"])
LN2 = math.log(2)
# FlashInfer's keywords, and pagefill's.
OPTIONS = [
    ({}, {}),
    ({"causal": True, "sm_scale": 0.05}, {"causal": True, "scale": 0.05}),
    ({"window_left": 20, "logits_soft_cap": 1.5}, {"window": (20, -1), "softcap": 1.5}),
]


def tables(kind, r):
    return [r.cu_q, r.indptr, r.indices, r.last] if kind is Paged else [r.cu_q, r.cu_k]


def planned(kind, r, wrapper=None, **keywords):
    wrapper = wrapper or kind(torch.empty(0, device=r.device))
    sizes = [Q_HEADS, HEADS, SIZE] + [r.page] * (kind is Paged)
    wrapper.plan(*tables(kind, r), *sizes, **{"q_data_type": r.q.dtype, "kv_data_type": r.k.dtype} | keywords)
    return wrapper


def run(wrapper, r, *scales, **keywords):
    keys = [(r.k_cache, r.v_cache)] if isinstance(wrapper, Paged) else [r.k, r.v]
    return wrapper.run(r.q, *keys, *scales, **keywords)


def graph_wrapper(kind, r):
    buffers = [torch.zeros_like(table) for table in tables(kind, r)]
    if kind is Paged:
        buffers[2] = r.integers([-1] * 100)
    return kind(torch.empty(0, device=r.device), "NHD", True, *buffers)


def test_signatures_are_flashinfers():
    assert spelt(Paged.plan) == (
        "self qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len num_qo_heads num_kv_heads "
        "head_dim_qk page_size head_dim_vo=None custom_mask=None packed_custom_mask=None causal=False "
        "pos_encoding_mode=NONE use_fp16_qk_reduction=False sm_scale=None window_left=-1 "
        "logits_soft_cap=None rope_scale=None rope_theta=None q_data_type=float16 kv_data_type=None "
        "o_data_type=None non_blocking=True prefix_len_ptr=None token_pos_in_items_ptr=None "
        "token_pos_in_items_len=0 max_item_len_ptr=None seq_lens=None seq_lens_q=None block_tables=None "
        "max_token_per_sequence=None max_sequence_kv=None fixed_split_size=None disable_split_kv=False "
        "uniform_q_len=None use_token_head_sf=False v_sf_swizzled=False has_sinks=None"
    )
    assert spelt(Dense.plan).startswith(
        "self qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk head_dim_vo=None custom_mask=None "
        "packed_custom_mask=None causal=False pos_encoding_mode=NONE use_fp16_qk_reduction=False "
        "window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None rope_theta=None "
    )
    assert spelt(flashinfer.append_paged_kv_cache) == (
        "append_key append_value batch_indices positions paged_kv_cache kv_indices kv_indptr "
        "kv_last_page_len kv_layout=NHD"
    )


@both
@on_each_device
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_options_and_lse_in_base_2(kind, device, theirs, ours):
    r = Ragged(device, [*REQUESTS, (2, 0)])
    out, lse = run(planned(kind, r, **theirs), r, return_lse=True)
    r.check(out, lse * LN2, **ours)


@both
def test_results_go_to_the_callers_buffers(kind):
    r = Ragged("cpu")
    out, lse = torch.empty_like(r.q), torch.empty(Q_HEADS, len(r.q))
    results = run(planned(kind, r), r, out=out, lse=lse, return_lse=True, lse_base="ln", lse_layout="HN")
    assert results[0] is out and results[1] is lse
    r.check(out, lse.t())


@on_each_device
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page", [1, 16])
def test_each_form_of_cache(device, layout, page):
    r = Ragged(device, page=page)
    axis = 2 if layout == "NHD" else 3
    joined = torch.stack([r.k_cache, r.v_cache], 1).transpose(2, axis).contiguous()
    wrapper = planned(Paged, r, Paged(joined, layout))
    for cache in (joined, joined.squeeze(axis)):
        r.check(wrapper.run(r.q, cache))
        r.check(wrapper.run_return_lse(r.q, cache.unbind(1))[0])
    k, v = (x.transpose(0, axis - 2).contiguous() for x in (r.k, r.v))
    r.check(planned(Dense, r, Dense(joined, layout)).run(r.q, k, v))


@both
@on_each_device
def test_masks_replace_causal(kind, device):
    r, random = Ragged(device), np.random.default_rng(0)
    blocks = [random.random(new * total) < 0.5 for new, total in r.requests]
    mask = torch.tensor(np.concatenate(blocks), device=device)
    packed = torch.tensor(np.concatenate([np.packbits(b, bitorder="little") for b in blocks]), device=device)
    for keywords in ({"custom_mask": mask}, {"custom_mask": ~mask, "packed_custom_mask": packed}):
        r.check(run(planned(kind, r, causal=True, **keywords), r), mask=mask)


@both
@on_each_device
def test_a_mask_with_axes_must_have_no_padding(kind, device):
    r = Ragged(device, [(20, 20), (37, 37)])
    for shape in ((2, 37, 37), (57, 37), (2, 37 * 37), (29, 61)):
        with pytest.raises(PagefillError, match=r"^custom_mask .*no padding"):
            planned(kind, r, custom_mask=torch.ones(shape, dtype=torch.bool, device=device))
    r = Ragged(device, [(3, 20)] * 2)
    mask = (torch.arange(120, device=device) % 7 > 2).view(2, 3, 20)
    for shaped in (mask, mask.flatten(0, 1), mask.flatten(1)):
        r.check(run(planned(kind, r, custom_mask=shaped), r), mask=mask.flatten())
    with pytest.raises(PagefillError, match=r"^custom_mask "):
        planned(kind, r, custom_mask=mask.mT)


@both
@on_each_device
def test_fp8_scales_by_position(kind, device):
    r = Ragged(device, dtype=FP8)
    scales = {
        f"{name}_scale": torch.linspace(0.25, 0.75, heads, device=device)
        for name, heads in zip("qkv", (Q_HEADS, HEADS, HEADS), strict=True)
    }
    wrapper = planned(kind, r, o_data_type="float16")
    r.check(run(wrapper, r, *scales.values()), **scales)
    with pytest.raises(PagefillError, match=r"^k_scale came by position"):
        run(wrapper, r, *scales.values(), k_scale=2.0)
    with pytest.raises(PagefillError, match=r"^args "):
        run(wrapper, r, 1.0)


@both
def test_forward_replaces_the_plans_options(kind):
    r = Ragged("cpu")
    wrapper = planned(kind, r, causal=True, sm_scale=0.05)
    keys = [(r.k_cache, r.v_cache)] if kind is Paged else [r.k, r.v]
    r.check(wrapper.forward(r.q, *keys, window_left=9), window=(9, -1))
    out, lse = wrapper.forward_return_lse(r.q, *keys, True, logits_soft_cap=1.5)
    wrapper.end_forward()
    r.check(out, lse * LN2, causal=True, softcap=1.5)
    assert torch.equal(run(wrapper, r), out)


@both
@on_each_device
def test_scales_over_fp8(kind, device):
    r = Ragged(device, dtype=FP8)
    scales = {"q_scale": 0.75, "k_scale": 0.25, "v_scale": 0.5}
    out = run(planned(kind, r, o_data_type="float16"), r, **scales)
    assert out.dtype == torch.float16
    r.check(out, **scales)
    r.q = r.q.bfloat16()
    r.check(run(planned(kind, r), r, **scales), **scales)


def test_sinks_lengths_and_a_window_for_one_layer():
    r, sinks = Ragged("cpu"), torch.linspace(-1, 4, Q_HEADS)
    r.last = torch.ones_like(r.last)
    wrapper = planned(Paged, r, causal=True, seq_lens=r.lens)
    r.check(run(wrapper, r, sinks=sinks, window_left=7), causal=True, sink_logits=sinks, window=(7, 0))
    r.check(run(wrapper, r), causal=True)


@both
def test_a_models_window_holds_exactly_its_keys(kind):
    r = Ragged("cpu", [(1, 5000)], dtype=torch.float32)
    r.q.zero_()  # so that lse counts the keys
    lse = run(planned(kind, r, causal=True, window_left=4095), r, return_lse=True)[1]
    assert lse.exp2().round().unique().tolist() == [4096]


@both
@on_each_device
def test_tables_may_be_reused_after_plan(kind, device):
    r, scratch = Ragged(device), Ragged("cpu")
    wrapper = planned(kind, scratch, kind(r.q))
    for table in tables(kind, scratch):
        table.zero_()
    r.check(run(wrapper, r))


@both
def test_graph_buffers_are_filled_and_must_fit(kind):
    r, other = Ragged("cpu"), Ragged("cpu", REQUESTS[::-1])
    wrapper = graph_wrapper(kind, r)
    for batch in (r, other):
        batch.check(run(planned(kind, batch, wrapper), batch))
    with pytest.raises(PagefillError, match=r"^qo_indptr .*qo_indptr_buf"):
        planned(kind, Ragged("cpu", REQUESTS[1:]), wrapper)
    with pytest.raises(PagefillError, match="custom_mask_buf"):
        planned(kind, r, wrapper, custom_mask=torch.ones(9999, dtype=torch.bool))
    other.check(run(wrapper, other))


@both
def test_a_graph_replays_later_plans_and_nothing_waits(kind, gpu):
    r, other = Ragged(gpu), Ragged(gpu, REQUESTS[::-1], seed=1)
    wrapper, graph = graph_wrapper(kind, r), torch.cuda.CUDAGraph()
    with no_waiting():
        run(planned(kind, r, wrapper, causal=True), r)
    with torch.cuda.graph(graph):
        out = run(wrapper, r)
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        getattr(r, name).copy_(getattr(other, name))
    planned(kind, other, wrapper, causal=True)
    graph.replay()
    other.check(out, causal=True)


@on_each_device
def test_merged_halves_equal_one_pass(device):
    r = Ragged(device)
    odd = torch.cat([(torch.arange(total) % 2 == 1).repeat(new) for new, total in r.requests]).to(device)
    halves = [run(planned(Paged, r, custom_mask=mask), r, return_lse=True) for mask in (odd, ~odd)]
    out, lse = flashinfer.merge_state(*halves[0], *halves[1])
    r.check(out, lse * LN2, roundings=2)
    out, lse = flashinfer.merge_states(*(torch.stack(parts, 1) for parts in zip(*halves, strict=True)))
    r.check(out, lse * LN2, roundings=2)

    (v, s), marked = (x.clone() for x in halves[0]), torch.arange(len(r.q), device=device) % 3 == 0
    flashinfer.merge_state_in_place(v, s, *halves[1], marked)
    assert torch.equal(v[~marked], halves[0][0][~marked]) and torch.equal(s[~marked], halves[0][1][~marked])
    flashinfer.merge_state_in_place(v, s, *halves[1], ~marked)
    r.check(v, s * LN2, roundings=2)
    flashinfer.merge_state_in_place(*halves[0], *halves[1])
    assert torch.equal(halves[0][0], v)


def test_lse_from_flash_attention_merges_with_flashinfers():
    r = Ragged("cpu", [(5, 70)])
    early, lse, _ = flash_attn.flash_attn_varlen_func(
        r.q, r.k[:32], r.v[:32], r.cu_q, r.bounds([32]), 5, 32, return_attn_probs=True
    )
    late = run(planned(Paged, r, custom_mask=(torch.arange(70) >= 32).repeat(5)), r, return_lse=True)
    out, lse = flashinfer.merge_state(early, lse.t() / LN2, *late)
    r.check(out, lse * LN2, roundings=2)


@on_each_device
def test_append(device):
    r, counts = Ragged(device, spare=7.0), [5, 0, 20, 4, 1]
    whole = torch.stack([r.k_cache, r.v_cache], 1).transpose(2, 3)
    k, v = (torch.cat([x, x[:2]]) for x in r.take_newest(counts))  # and two rows of padding
    cache = torch.stack([r.k_cache, r.v_cache], 1).transpose(2, 3).contiguous()
    lens = flashinfer.get_seq_lens(r.indptr, r.last, r.page)
    owners, positions = flashinfer.get_batch_indices_positions(r.bounds(counts), lens, len(k))
    assert (owners[-4:].tolist(), positions[-4:].tolist()) == ([3, 4, -1, -1], [3, 149, 0, 0])
    flashinfer.append_paged_kv_cache(k, v, owners, positions, cache, r.indices, r.indptr, r.last, "HND")
    assert torch.equal(cache, whole)


@pytest.mark.parametrize(("owner", "position"), [(1, 16), (5, 0), (9, 0), (2, -1)])
def test_append_outside_a_requests_pages_is_refused(owner, position):
    r = Ragged("cpu", spare=0.0)
    before, where = r.k_cache.clone(), (r.integers([0, owner]), r.integers([0, position]))
    with pytest.raises(PagefillError, match=r"^kv_indices has no room for new token 1"):
        flashinfer.append_paged_kv_cache(
            -r.k[:2], r.v[:2], *where, (r.k_cache, r.v_cache), r.indices, r.indptr, r.last
        )
    assert torch.equal(r.k_cache, before)


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pos_encoding_mode", "ROPE_LLAMA"),
        ("pos_encoding_mode", "ALIBI"),
        ("prefix_len_ptr", torch.zeros(5)),
        ("use_token_head_sf", True),
        ("kv_data_type", "uint8"),
        ("o_data_type", FP8),
        ("custom_mask", torch.zeros(5)),
        ("window_left", -2),
    ],
)
def test_plan_refuses_by_name(kind, name, value):
    with pytest.raises(PagefillError, match=f"^{name} "):
        planned(kind, Ragged("cpu"), **{name: value})


@both
def test_run_refuses_by_name(kind):
    r = Ragged("cpu")
    for name, value in {"kv_cache_sf": r.k, "lse_base": "e", "lse_layout": "TH", "lse": r.q}.items():
        with pytest.raises(PagefillError, match=f"^{name} "):
            run(planned(kind, r), r, **{name: value})
    with pytest.raises(PagefillError, match=r"^q .*float16.*as planned"):
        run(planned(kind, r, q_data_type="float16"), r)
    with pytest.raises(PagefillError, match="before plan"):
        run(kind(r.q), r)
    with pytest.raises(PagefillError, match=r"^jit_args "):
        kind(r.q, jit_args=["variant"])
