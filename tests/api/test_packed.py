"""A latent model's operands as they lie: `q` in two parts, and DeepSeek V3.2's cache of 656-byte tokens."""

import pytest
import torch

import pagefill
from api_support import assert_same, everywhere, running
from case_layouts import unpacked
from case_tables import Shared
from cases import BF16, E4M3, FP16, Case, build, check
from pagefill import Batch, PagefillError, packed_view, reference
from serving_support import captured

FORMAT = "deepseek_v32"
LATENT = Case(
    [(9, 700), (1, 333), (0, 40), (2, 0), (4, 257)],
    padding=2,
    q_heads=16,
    kv_heads=1,
    head_size=576,
    value_size=512,
    layout="latent",
    page_size=64,
    q_split=512,
)
PACKED = LATENT.but(layout="packed")
SPARSE = PACKED.but(top_k=200)
PARTS = {
    "latent": LATENT,
    "strided": LATENT.but(strided_q=True),
    "prefill": Case(head_size=192, value_size=128, q_split=128),
    "uneven": Case(q_split=8, strided_q=True, dtype=FP16),
    "fp8": Case(head_size=128, q_split=64, dtype=E4M3, q_scale="token"),
}
CACHES = {
    "dense": PACKED,
    "sparse": SPARSE,
    "whole_q": SPARSE.but(q_split=None),
    "128_heads": SPARSE.but(q_heads=128),
    "enough_keys_to_split": SPARSE.but(requests=[(1, 5000)], top_k=2048),
    "softcap_and_sink_logits": SPARSE.but(softcap=2.0, sink_logits=True, q_scale="head"),
    "pages_of_one_token": PACKED.but(page_size=1, form="token_table"),
    "a_shared_prefix": PACKED.but(requests=[(1, 1100), (2, 1030)] * 4, shared=[Shared(range(8), 1024)]),
}


@pytest.mark.parametrize("case", PARTS.values(), ids=PARTS)
def test_q_in_two_parts(backend, path, case):
    check(case, backend, path)


@pytest.mark.parametrize(
    "harm",
    [
        lambda a, b: (a,),
        lambda a, b: (a, b, b),
        lambda a, b: (a, None),
        lambda a, b: (a, b[1:]),
        lambda a, b: (a, b[:, 1:]),
        lambda a, b: (a, b[..., 8:]),
        lambda a, b: (a, b.half()),
    ],
)
def test_parts_that_do_not_join_are_refused(backend, harm):
    call = build(LATENT.but(requests=[(2, 9)]), backend.device)
    with pytest.raises(PagefillError, match=r"\bq\b"):
        pagefill.attention(
            harm(*call.queries), call.k_cache, call.v_cache, call.batch(), backend=backend.name
        )


@pytest.mark.parametrize("case", CACHES.values(), ids=CACHES)
def test_packed_caches(backend, case):
    check(case, backend, "direct")


def test_the_gather_path(backend):
    check(PACKED, backend, "gather")


@pytest.mark.parametrize("case", [PACKED, SPARSE], ids=["dense", "sparse"])
def test_the_reference_reads_parts_and_packed_caches(case):
    call = build(case, "cpu")
    found = reference.attention(call.queries, call.k_cache, call.v_cache, call.batch(), **call.options)
    torch.testing.assert_close(found, call.reference())


def test_scales_that_are_no_powers_of_two(backend):
    """A kernel may round the real values to bf16, as it does the weights and the output: 2^-9 each."""
    call = build(SPARSE, backend.device)
    scales = call.packed[..., 512:528].view(torch.float32)
    scales *= 0.5 + torch.rand(scales.shape, generator=torch.Generator().manual_seed(0)).to(scales)
    real = unpacked(call.packed)
    wanted = reference.attention(call.q, real, real[..., :512], call.batch(), **call.options)
    out, _ = call.run(backend, "direct")
    assert ((out - wanted).norm(dim=-1) <= 4 * 2**-9 * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("shape", ["[P, S, 656]", "[slots, 1, 656]", "padded pages"])
def test_the_caches_other_shapes(backend, shape):
    call = build(SPARSE.but(form="token_table"), backend.device)
    cache = call.packed[:, :, 0] if shape == "[P, S, 656]" else call.packed.flatten(0, 1)
    if shape == "padded pages":
        cache = torch.cat([call.packed, call.packed[:, :3]], 1)[:, :64]
    call.k_cache, call.v_cache = packed_view(cache, FORMAT)
    call.assert_right(*call.run(backend, "direct"))


def new_tokens(count):
    """Each block of 128 has a magnitude of its own, and one is all zeros."""
    generator = torch.Generator().manual_seed(0)
    k = torch.randn(count, 1, 576, generator=generator)
    k[..., :512] *= 10 ** (6 * torch.rand(count, 1, 4, generator=generator) - 3).repeat_interleave(128, -1)
    k[0, :, 128:256] = 0
    return k.to(BF16)


@everywhere
def test_write_kv_quantises_and_gather_gives_bf16(where, request):
    if where == "interpreter":
        request.getfixturevalue("interpreter")  # which rounds to bf16 as a GPU does
    k, slots = new_tokens(6), torch.tensor([4, 5, 6, 7, -1, 0])
    with running(where) as device:
        cache = torch.full((3, 4, 1, 656), 255, dtype=torch.uint8, device=device)
        pair = packed_view(cache, FORMAT)
        pagefill.write_kv(k.to(device), None, *pair, slots.to(device))
        batch = Batch.from_block_table([0, 1], [[1, 0]], [5], max_kv_tokens=5)
        keys, values, _ = pagefill.gather(*pair, batch)
    tokens, k = cache.cpu().flatten(0, 1), k[slots >= 0]
    assert (tokens[[1, 2, 3, 8, 9, 10, 11]] == 255).all()
    real = unpacked(tokens[slots[slots >= 0]])
    assert real[..., 512:].equal(k[..., 512:].float())
    blocks, errors = (x[..., :512].unflatten(-1, (4, 128)).abs() for x in (k.float(), real - k))
    assert (errors <= 2**-4 * blocks + 2**-17 * blocks.amax(-1, keepdim=True)).all()
    assert_same(keys[:5], real.to(BF16))
    assert_same(values[:5], real[..., :512].to(BF16))


@pytest.mark.parametrize(
    ("cache", "name", "blamed"),
    [
        (torch.zeros(2, 4, 1, 656, dtype=torch.uint8), "deepseek_v4", "format"),
        (torch.zeros(2, 4, 1, 656, dtype=torch.uint8), None, "format"),
        (torch.zeros(2, 4, 1, 656), FORMAT, "cache"),
        (torch.zeros(2, 4, 1, 584, dtype=torch.uint8), FORMAT, "cache"),
        (torch.zeros(2, 4, 2, 656, dtype=torch.uint8), FORMAT, "cache"),
        (torch.zeros(656, dtype=torch.uint8), FORMAT, "cache"),
        (torch.zeros(2, 4, 1, 1312, dtype=torch.uint8)[..., ::2], FORMAT, "cache"),
        (None, FORMAT, "cache"),
    ],
)
def test_other_caches_and_formats_are_refused(cache, name, blamed):
    with pytest.raises(PagefillError, match=f"^{blamed}"):
        packed_view(cache, name)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_further_scales_are_refused(backend, name):
    call = build(PACKED.but(requests=[(2, 9)], **{name: "number"}), backend.device)
    with pytest.raises(PagefillError, match=f"^{name}"):
        call.run(backend, "auto")
    with pytest.raises(PagefillError, match=f"^{name}"):
        pagefill.write_kv(
            new_tokens(1).to(backend.device), None, call.k_cache, call.v_cache, [0], **{name: 2.0}
        )


@pytest.mark.parametrize("how", ["graph", "compiled", "compiled with the view"])
def test_a_layer_that_writes_and_attends(backend, how):
    torch.compiler.reset()
    call = build(SPARSE, backend.device)
    indices = call.options["key_indices"]
    slots = indices[0][indices[0] >= 0].unique()[:5]
    k = torch.zeros(5, 1, 576, dtype=BF16, device=backend.device)

    def layer(cache, pair):
        pair = pair or packed_view(cache, FORMAT)
        pagefill.write_kv(k, None, *pair, slots)
        options = call.options | {"backend": backend.name, "return_lse": True}
        return pagefill.attention(call.queries, *pair, call.batch(), **options)

    operands = (call.packed, None) if "view" in how else (None, (call.k_cache, call.v_cache))
    if how == "graph":
        step = captured(lambda: layer(*operands), backend.device)
    else:
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        step = lambda: compiled(*operands)  # noqa: E731
    for value in (0.875, -1.75):  # with any usual scale, e4m3 holds these exactly
        k.fill_(value)
        call.assert_right(*step())
        assert (unpacked(call.packed).flatten(0, 1)[slots] == value).all()
