"""FlashMLA's entry points, against the reference."""

import pytest
import torch

from case_bounds import faults
from cases import Case, build
from compat_support import on_each_device, spelt
from pagefill import PagefillError
from pagefill.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

DENSE = Case(
    [(2, 150), (2, 2), (2, 0), (2, 700)],
    q_heads=16,
    kv_heads=1,
    head_size=576,
    value_size=512,
    layout="latent",
    page_size=64,
    causal=False,
    scale=0.07,
)
SPARSE_DECODE = DENSE.but(layout="packed", top_k=128, causal=True)
SPARSE_PREFILL = DENSE.but(requests=[(21, 300)], top_k=128, causal=True)


def decode(call, **changes):
    by_request = len(call.case.requests), -1
    arguments = {
        "q": call.q.unflatten(0, by_request),
        "k_cache": call.k_cache,
        "block_table": call.table["block_table"],
        "cache_seqlens": call.table["kv_lens"],
        "head_dim_v": 512,
        "tile_scheduler_metadata": get_mla_metadata(call.table["kv_lens"], 32, 1)[0],
        "softmax_scale": call.case.scale,
    }
    if call.case.top_k:
        arguments |= {"k_cache": call.packed, "block_table": None, "cache_seqlens": None}
        arguments |= {"is_fp8_kvcache": True, "indices": call.options["key_indices"].unflatten(0, by_request)}
    return flash_mla_with_kvcache(**arguments | changes)


def prefill(call, **changes):
    indices, kv = call.options["key_indices"][:, None], call.k_cache.flatten(0, 1)
    return flash_mla_sparse_fwd(**{"q": call.q, "kv": kv, "indices": indices, "sm_scale": 0.07} | changes)


def assert_right(call, out, lse, sink=None):
    if out.dim() == 4:
        assert lse.shape == (len(out), 16, out.shape[1]) and lse.is_contiguous()
        out, lse = out.flatten(0, 1), lse.mT.flatten(0, 1)
    expected = call.expected()
    assert not faults(lse, expected.lse, expected.lse_bound).any()
    if sink is not None:
        call.options["sink_logits"] = sink
        expected = call.expected()
    roundings = 1 if sink is None else 2
    assert out.shape == expected.out.shape
    assert not faults(out, expected.out, roundings * expected.out_bound).any()


def test_signatures():
    assert spelt(flash_mla_with_kvcache) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None "
        "softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None extra_k_cache=None "
        "extra_indices_in_kvcache=None topk_length=None extra_topk_length=None out=None "
        "enable_batch_invariant=False"
    )
    assert (
        spelt(flash_mla_sparse_fwd)
        == "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None out=None"
    )


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_dense_decode(device, causal):
    call = build(DENSE.but(causal=causal), device)
    assert_right(call, *decode(call, causal=causal))


@on_each_device
def test_metadata_may_outlive_a_change_of_the_table(device):
    call, (metadata, splits) = build(DENSE.but(poison=0.5), device), get_mla_metadata()
    out = call.out.unflatten(0, (4, 2))
    for page in (1, 2):
        call.table["block_table"][0, 1] = page
        found, lse = decode(call, tile_scheduler_metadata=metadata, num_splits=splits, out=out)
        assert found is out
        assert_right(call, out, lse)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_sparse_decode(device, dtype):
    call = build(SPARSE_DECODE, device)
    assert_right(call, *decode(call, k_cache=call.packed.view(dtype)))


@on_each_device
def test_sparse_prefill_takes_indices_past_the_end_as_no_key(device):
    call = build(SPARSE_PREFILL, device)
    indices = call.options["key_indices"][:, None]
    beyond = torch.where(indices < 0, len(call.k_cache) * 64, indices)
    out, max_logits, lse = prefill(call, indices=beyond, out=call.out)
    assert out is call.out and max_logits.numel() == 0
    assert_right(call, out, lse)


@on_each_device
@pytest.mark.parametrize(("case", "run"), [(SPARSE_DECODE, decode), (SPARSE_PREFILL, prefill)])
def test_lengths_cut_the_indices_and_a_sink_stays_out_of_lse(device, case, run):
    call = build(case, device)
    count = len(case.requests) if run is decode else len(call.q)
    lengths = (torch.arange(count, device=device) * 47 % 129).int()
    sink = torch.tensor([-torch.inf, *range(15)], device=device)
    out, *_, lse = run(call, topk_length=lengths, attn_sink=sink)
    for rows, length in zip(call.options["key_indices"].unflatten(0, (count, -1)), lengths, strict=True):
        rows[:, length:] = -1
    assert_right(call, out, lse, sink)


SOME = torch.zeros(4, dtype=torch.int32)
REFUSALS = [
    *(
        (DENSE, decode, name, SOME)
        for name in ("num_splits", "tile_scheduler_metadata", "q", "k_cache", "out")
    ),
    *((DENSE, decode, name, SOME) for name in ("attn_sink", "topk_length", "block_table")),
    (DENSE, decode, "is_fp8_kvcache", True),
    (DENSE, decode, "k_cache", torch.zeros(20, 64, 1, 576).to(torch.float8_e4m3fn)),
    (DENSE, decode, "cache_seqlens", None),
    (DENSE, decode, "cache_seqlens", SOME + 10**6),
    (DENSE, decode, "head_dim_v", 577),
    (DENSE, decode, "softmax_scale", "1"),
    *((SPARSE_DECODE, decode, f"extra_{x}", SOME) for x in ("k_cache", "indices_in_kvcache", "topk_length")),
    *((SPARSE_DECODE, decode, "k_cache", torch.zeros(20, 64, 1, n, dtype=torch.uint8)) for n in (584, 352)),
    (SPARSE_DECODE, decode, "is_fp8_kvcache", False),
    (SPARSE_DECODE, decode, "causal", True),
    (SPARSE_DECODE, decode, "head_dim_v", 576),
    (SPARSE_DECODE, decode, "indices", torch.full((4, 2, 8), 10**6)),
    *(
        (SPARSE_PREFILL, prefill, name, SOME)
        for name in ("q", "kv", "indices", "attn_sink", "topk_length", "out")
    ),
    (SPARSE_PREFILL, prefill, "d_v", 0),
    (SPARSE_PREFILL, prefill, "sm_scale", torch.nan),
]


@pytest.mark.parametrize(("case", "run", "name", "value"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals_name_the_peers_argument(case, run, name, value):
    with pytest.raises(PagefillError, match=rf"^{name}\b"):
        run(build(case.but(requests=[(2, 9)] * 4 if run is decode else [(3, 9)]), "cpu"), **{name: value})
