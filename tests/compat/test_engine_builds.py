"""The drop-ins for vLLM's and SGLang's builds of FlashAttention."""

import pytest
import torch

import pagefill
from compat_support import FP8, HEADS, Q_HEADS, SIZE, Ragged, on_each_device, spelt
from pagefill import PagefillError, reference
from pagefill.compat import sgl_flash_attn as sgl
from pagefill.compat import vllm_flash_attn as vllm


def by_vllm(r, sinks=None, **keywords):
    tables = {"cu_seqlens_q": r.cu_q, "seqused_k": r.lens, "block_table": r.table}
    metadata = vllm.get_scheduler_metadata(len(r.new), *r.longest, Q_HEADS, HEADS, SIZE, r.lens)
    return vllm.flash_attn_varlen_func(
        r.q, r.k_cache, r.v_cache, max_seqlen_q=r.longest[0], max_seqlen_k=r.longest[1], s_aux=sinks,
        scheduler_metadata=metadata, fa_version=3, **tables | keywords,
    )  # fmt: skip


def by_sglang(r, **keywords):
    tables = {"cu_seqlens_q": r.cu_q, "cu_seqlens_k_new": r.cu_k, "cache_seqlens": r.lens}
    return sgl.flash_attn_with_kvcache(
        r.q, r.k_cache, r.v_cache, page_table=r.table, ver=3, **tables | keywords
    )


def by_sglangs_varlen(r, **keywords):
    return sgl.flash_attn_varlen_func(r.q, r.k, r.v, r.cu_q, r.cu_k, **keywords)


each_call = pytest.mark.parametrize("call", [by_vllm, by_sglang, by_sglangs_varlen])


def test_the_orders_that_differ_from_flash_attentions():
    assert spelt(vllm.flash_attn_varlen_func).startswith(
        "q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k=None seqused_k=None q_v=None "
    )
    assert "seqused_k=None page_table=None softmax_scale=None" in spelt(sgl.flash_attn_varlen_func)
    assert [vllm.is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]


@each_call
@on_each_device
def test_sinks_and_the_callers_buffer(call, device):
    r, sinks = Ragged(device), torch.linspace(-1, 4, Q_HEADS, device=device).bfloat16()
    buffer = torch.empty_like(r.q)
    out, lse, *rest = call(
        r, sinks=sinks, out=buffer, causal=True, window_size=[20, 0], return_softmax_lse=True
    )
    assert out is buffer and len(rest) == (0 if call is by_vllm else 2)
    r.check(out, lse.t(), causal=True, window=(20, 0), sink_logits=sinks)


@each_call
@on_each_device
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
def test_descales_count_only_for_fp8(call, device, dtype):
    r, scales = Ragged(device, dtype=dtype), {"q": 0.75, "k": 0.25, "v": 0.5}
    shape = len(r.new), HEADS
    out = call(
        r, **{f"{name}_descale": torch.tensor(x, device=device).expand(shape) for name, x in scales.items()}
    )
    r.check(out, **{f"{name}_scale": x for name, x in scales.items() if dtype == FP8})


def test_vllms_default_scale_leaves_out_q_v():
    r = Ragged("cpu", dtype=torch.float32)
    (q_v, q), (v, k) = r.q.split(96, -1), r.k.split(96, -1)
    out = vllm.flash_attn_varlen_func(q, k, v, 33, r.cu_q, 150, r.cu_k, q_v=q_v)
    batch = pagefill.Batch.from_varlen(r.cu_q, r.cu_k)
    expected = reference.attention(r.q, r.k, v, batch, causal=False, scale=32**-0.5)
    torch.testing.assert_close(out, expected.float())


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [(by_vllm, "cp_world_size", 2), (by_vllm, "seqused_k", None), (by_sglang, "only_qv", True)],
)
def test_refusals_name_the_argument(call, name, value):
    with pytest.raises(PagefillError, match=f"^{name} "):
        call(Ragged("cpu"), **{name: value})
