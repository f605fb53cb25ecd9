"""AITER's entry point: its signature, its conventions, and what it refuses."""

import inspect
import itertools

import pytest
import torch

import pagefill
from pagefill import reference
from pagefill.bench.inputs import vectorized
from pagefill.compat.aiter import mha_batch_prefill_func

FP8 = torch.float8_e4m3fn
REQUESTS = [(5, 70), (0, 16), (33, 33), (9, 4), (1, 150)]  # new tokens, total tokens
Q_HEADS, HEADS, SIZE = 8, 2, 128


class Call:
    """A ragged batch in shuffled pages, as AITER's arguments and as the reference's."""

    def __init__(self, device="cpu", page=16, dtype=torch.bfloat16, requests=REQUESTS):
        generator = torch.Generator().manual_seed(0)
        new, totals = zip(*requests, strict=True)
        counts = [-(-total // page) for total in totals]
        pages = torch.randperm(sum(counts) + 1, generator=generator).int()
        self.q = torch.randn(sum(new), Q_HEADS, SIZE, generator=generator).to(device, dtype)
        self.k, self.v = torch.randn(2, len(pages), page, HEADS, SIZE, generator=generator).to(device, dtype)

        def integers(values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        cu_q, indptr = (integers([0, *itertools.accumulate(values)]) for values in (new, counts))
        table = torch.nn.utils.rnn.pad_sequence(pages[:-1].split(counts), True, -1).to(device)
        self.tables = [cu_q, indptr, pages.to(device), max(new), max(totals)]
        self.sglang = {"kv_last_page_lens": integers([(total - 1) % page + 1 for total in totals])}
        self.vllm = {"block_table": table, "seqlen_k": integers(totals)}
        self.batch = pagefill.Batch.from_block_table(cu_q, table, integers(totals))

    def __call__(self, caches=None, table=None, **keywords):
        k, v = caches or (self.k, self.v)
        table = self.sglang if table is None else table
        return mha_batch_prefill_func(self.q, k, v, *self.tables, **table, **keywords)

    def assert_matches(self, out, tolerance=1e-2, **options):
        expected = reference.attention(self.q, self.k, self.v, self.batch, **options)
        assert (out - expected).norm() <= tolerance * expected.norm()


def test_signature_is_aiters():
    parameters = inspect.signature(mha_batch_prefill_func).parameters.values()
    spelt = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(spelt) == (
        "q k v cu_seqlens_q kv_indptr kv_page_indices max_seqlen_q max_seqlen_k dropout_p=0.0 "
        "softmax_scale=None logits_soft_cap=0.0 causal=False window_size=(-1, -1) alibi_slopes=None "
        "deterministic=False return_lse=False return_attn_probs=False out=None kv_last_page_lens=None "
        "block_table=None seqlen_k=None q_descale=None k_descale=None v_descale=None kv_block_descale=None "
        "sink_ptr=None sink_size=0 backend=auto"
    )


@pytest.mark.parametrize("table", ["sglang", "vllm"])
@pytest.mark.parametrize("layout", ["tokens", "linear", "vectorized"])
def test_each_layout_and_table(backend, layout, table):
    call = Call(backend.device, page=1 if layout == "tokens" else 16)
    caches = vectorized(call.k, call.v) if layout == "vectorized" else (call.k.squeeze(1), call.v.squeeze(1))
    keywords = {} if (layout, table) == ("tokens", "sglang") else getattr(call, table)
    call.assert_matches(call(caches, keywords, causal=True, backend=backend.name))


def test_default_is_not_causal():
    call = Call()
    call.assert_matches(call(), causal=False)


def test_options_and_lse(backend):
    call = Call(backend.device)
    sinks = torch.linspace(-1, 3, Q_HEADS, device=backend.device).bfloat16()
    slopes = torch.linspace(0.01, 0.2, Q_HEADS, device=backend.device)
    given = torch.full_like(call.q, torch.nan)
    out, lse, probabilities = call(
        softmax_scale=0.2,
        logits_soft_cap=3.0,
        causal=True,
        window_size=(20, -1),
        sink_size=3,
        sink_ptr=sinks,
        alibi_slopes=slopes,
        out=given,
        return_lse=True,
        return_attn_probs=True,
        backend=backend.name,
    )
    options = {"scale": 0.2, "softcap": 3.0, "window": (20, 0), "sink_tokens": 3}
    options |= {"sink_logits": sinks, "alibi_slopes": slopes}
    assert out is given and probabilities.numel() == 0
    call.assert_matches(out, **options)
    _, expected = reference.attention(call.q, call.k, call.v, call.batch, return_lse=True, **options)
    assert lse.is_contiguous()
    torch.testing.assert_close(lse, expected.t().float(), rtol=1e-3, atol=5e-3)


def test_a_window_holds_as_given_whatever_the_longest_request():
    call = Call(requests=[(12, 3)])
    for right in (2, 3, 5):
        call.assert_matches(call(window_size=torch.tensor([-1, right])), causal=False, window=(-1, right))


def test_longest_lengths_as_tensors_are_never_read():
    call = Call()
    call.tables[-2:] = torch.empty(2, dtype=torch.int32, device="meta")
    call.assert_matches(call(window_size=(7, 2)), causal=False, window=(7, 2))


def test_a_models_window_holds_exactly_its_keys():
    call = Call(dtype=torch.float32, requests=[(1, 5000)])
    call.q.zero_()  # so that lse counts the keys
    assert call(causal=True, window_size=(4095, -1), return_lse=True)[1].exp().round().unique().tolist() == [
        4096
    ]


def test_q_may_have_any_strides():
    call = Call()
    call.q = call.q.mT.contiguous().mT
    call.assert_matches(call(causal=True))


@pytest.mark.parametrize("method", ["pertensor", "kv_blockscale"])
def test_fp8_scales_are_applied(backend, method):
    call = Call(backend.device, dtype=FP8)
    q_scale, k_scale, v_scale = torch.tensor([[1.5], [0.25], [0.5]], device=backend.device)
    descales = {"k_descale": k_scale, "v_descale": v_scale}
    if method == "kv_blockscale":
        blocks = torch.rand(len(call.k), HEADS, 2, generator=torch.Generator().manual_seed(1)) + 0.1
        descales = {"kv_block_descale": blocks.to(backend.device)}
        k_scale, v_scale = blocks.unsqueeze(1).unbind(-1)
    out = call(vectorized(call.k, call.v), causal=True, q_descale=q_scale, backend=backend.name, **descales)
    assert out.dtype == torch.bfloat16
    call.assert_matches(out, 0.055, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("name", "dtype", "keywords"),
    [
        ("dropout_p", torch.bfloat16, {"dropout_p": 0.1}),
        ("kv_last_page_lens", torch.bfloat16, {"table": {}}),
        ("seqlen_k", torch.bfloat16, {"table": {"block_table": torch.zeros(5, 10, dtype=torch.int32)}}),
        ("window_size", torch.bfloat16, {"window_size": 4}),
        ("logits_soft_cap", torch.bfloat16, {"logits_soft_cap": "30"}),
        ("backend", torch.bfloat16, {"backend": "ck"}),
        ("q_descale", FP8, {"k_descale": ONE, "v_descale": ONE}),
        ("v_descale", FP8, {"q_descale": ONE, "k_descale": ONE}),
        ("kv_block_descale", FP8, {"q_descale": ONE, "k_descale": ONE, "kv_block_descale": ONE}),
        ("kv_block_descale", FP8, {"q_descale": ONE, "kv_block_descale": torch.ones(1, HEADS, 2)}),
    ],
)
def test_refusal_names_the_argument_and_writes_nothing(name, dtype, keywords):
    call = Call(dtype=dtype)
    out = torch.zeros(call.q.shape, dtype=torch.bfloat16)
    with pytest.raises(pagefill.PagefillError, match=name):
        call(out=out, **keywords)
    assert not out.any()
