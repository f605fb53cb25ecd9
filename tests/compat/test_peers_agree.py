"""The drop-ins against the real FlashAttention-3 and FlashInfer, given the same calls on a GPU."""

import inspect

import pytest
import torch

from compat_support import FP8, HEADS, Q_HEADS, SIZE, Ragged, spelt
from pagefill.bench.peers import point_flashinfer_at_cuda
from pagefill.compat import flash_attn_3, flashinfer

# Every row sees a key, and no memory holds NaN, since the peers promise nothing otherwise.
REQUESTS = [(5, 700), (130, 130), (1, 1500), (260, 513)]


def assert_close(ours, theirs, tolerance=1e-2):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype == torch.float32:  # lse
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    else:
        error = (ours.float() - theirs.float()).norm(dim=-1)
        assert (error <= tolerance * theirs.float().norm(dim=-1)).all()


@pytest.fixture
def real_fa3(gpu):
    """FlashAttention-3's two calls: its own package, or else vLLM's build of it behind the same keywords."""
    try:
        import flash_attn_interface as fa
    except ImportError:
        fa = pytest.importorskip("vllm.vllm_flash_attn.flash_attn_interface")
    else:
        return fa.flash_attn_varlen_func, fa.flash_attn_with_kvcache
    if not fa.FA3_AVAILABLE:
        pytest.skip(fa.FA3_UNAVAILABLE_REASON)

    def varlen(q, k, v, cu_q, cu_k, max_q, max_k, return_attn_probs, **keywords):
        return fa.flash_attn_varlen_func(
            q, k, v, max_q, cu_q, max_k, cu_k, return_softmax_lse=return_attn_probs, fa_version=3, **keywords
        )

    def with_kvcache(q, k, v, cache_seqlens, page_table, **keywords):
        tables = {"seqused_k": cache_seqlens, "block_table": page_table}
        longest = page_table.shape[1] * k.shape[1]
        return fa.flash_attn_varlen_func(q, k, v, max_seqlen_k=longest, **tables, fa_version=3, **keywords)

    return varlen, with_kvcache


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"causal": True, "softmax_scale": 0.05}),
        (torch.bfloat16, {"causal": True, "window_size": (100, 0), "softcap": 3.0}),
        (FP8, {"causal": True}),
    ],
)
def test_flash_attention_3(real_fa3, gpu, dtype, options):
    r = Ragged(gpu, REQUESTS, dtype=dtype, spare=0.0)
    if dtype == FP8:
        descales = 0.5 + torch.rand(3, len(REQUESTS), HEADS, generator=torch.Generator().manual_seed(0)) / 2
        options = options | dict(zip(("q_descale", "k_descale", "v_descale"), descales.to(gpu), strict=True))
    paged = {
        "cache_seqlens": r.lens,
        "page_table": r.table,
        "cu_seqlens_q": r.cu_q,
        "max_seqlen_q": r.longest[0],
    }
    ours, theirs = (
        [
            *varlen(r.q, r.k, r.v, r.cu_q, r.cu_k, *r.longest, return_attn_probs=True, **options),
            *with_kvcache(r.q, r.k_cache, r.v_cache, **paged, return_softmax_lse=True, **options)[:2],
        ]
        for varlen, with_kvcache in (
            (flash_attn_3.flash_attn_varlen_func, flash_attn_3.flash_attn_with_kvcache),
            real_fa3,
        )
    )
    for found, wanted in zip(ours, theirs, strict=True):
        assert_close(found, wanted, 2**-3 if dtype == FP8 else 1e-2)  # each rounds its weights to 3 bits


@pytest.fixture
def real_flashinfer(gpu):
    point_flashinfer_at_cuda()
    return pytest.importorskip("flashinfer")


def test_flashinfer_signatures(real_flashinfer):
    for name in flashinfer.__all__:
        ours, theirs = getattr(flashinfer, name), getattr(real_flashinfer, name)
        if not inspect.isclass(ours):
            assert spelt(ours) == spelt(theirs)
        for method in ("__init__", "plan", "run") * inspect.isclass(ours):
            mine, real = spelt(getattr(ours, method)), spelt(getattr(theirs, method))
            if real.endswith("deprecated_positional_args kwargs"):  # the decode wrappers pass these on
                mine, real = sorted(mine.split()), sorted(spelt(theirs._plan_impl).split())
            assert mine == real


# FlashInfer builds a library with nvcc for each of the next three tests. With `-n`, it builds them at once.
def test_flashinfer_append(real_flashinfer, gpu):
    def appended(module):
        r = Ragged(gpu, REQUESTS, spare=0.0)
        k, v = r.take_newest(r.new)
        cache, lens = head_major(r), module.get_seq_lens(r.indptr, r.last, r.page)
        where = module.get_batch_indices_positions(r.cu_q, lens, len(k))
        module.append_paged_kv_cache(k, v, *where, cache, r.indices, r.indptr, r.last, "HND")
        return cache

    assert torch.equal(appended(flashinfer), appended(real_flashinfer))


def test_flashinfer_merge(real_flashinfer, gpu):
    generator = torch.Generator().manual_seed(0)
    v_a, v_b = torch.randn(2, 50, Q_HEADS, SIZE, generator=generator).to(gpu, torch.bfloat16)
    s_a, s_b = 5 * torch.randn(2, 50, Q_HEADS, generator=generator).to(gpu)
    ours, theirs = (module.merge_state(v_a, s_a, v_b, s_b) for module in (flashinfer, real_flashinfer))
    for found, wanted in zip(ours, theirs, strict=True):
        assert_close(found, wanted)


def test_flashinfer_prefill(real_flashinfer, gpu):
    """One dtype and head size, since FlashInfer compiles for most of a minute for each."""
    r, workspace = Ragged(gpu, REQUESTS, spare=0.0), torch.zeros(2**28, dtype=torch.uint8, device=gpu)
    keys = sum(new * total for new, total in REQUESTS)
    mask = (torch.rand(keys, generator=torch.Generator().manual_seed(0)) < 0.5).to(gpu)

    def results(module, options):
        sizes, options = (Q_HEADS, HEADS, SIZE), options | {"q_data_type": "bfloat16"}
        paged = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa2")
        paged.plan(r.cu_q, r.indptr, r.indices, r.last, *sizes, r.page, **options)
        found = paged.run(r.q, head_major(r), k_scale=0.25, v_scale=0.5, return_lse=True)
        ragged = module.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa2")
        ragged.plan(r.cu_q, r.cu_k, *sizes, **options)
        return *found, *ragged.run(r.q, r.k, r.v, return_lse=True)

    for options in ({"causal": True, "sm_scale": 0.05}, {}, {"custom_mask": mask}):
        for found, wanted in zip(
            results(flashinfer, options), results(real_flashinfer, options), strict=True
        ):
            assert_close(found, wanted)


def head_major(r):
    return torch.stack([r.k_cache, r.v_cache], 1).transpose(2, 3).contiguous()
