"""`key_indices`: each token attends to the slots that it lists, and the batch only says what is padding."""

import pytest
import torch

import pagefill
from cases import E4M3, FP16, Case, assert_only_nan, build, check, check_call, draw
from pagefill import Batch, PagefillError
from serving_support import captured

BASE = Case([(9, 700), (1, 333), (0, 40), (2, 0), (4, 257)], padding=2, top_k=200)
LATENT = BASE.but(layout="latent", head_size=576, value_size=512, q_heads=16, kv_heads=1, q_split=512)
CASES = {
    "gqa": BASE,
    "by_head": BASE.but(indices_by_head=True),
    "one_key": BASE.but(top_k=1),
    "no_keys": BASE.but(top_k=0),
    "whole_tiles": BASE.but(top_k=256),
    "enough_keys_to_split": BASE.but(requests=[(2, 9000)], top_k=6001),
    "many_tokens": BASE.but(requests=[(300, 400)], top_k=70),
    "int64": BASE.but(holder="int64"),
    "strided": BASE.but(holder="strided", strided_q=True, indices_by_head=True),
    "odd_pages": BASE.but(page_size=5, layout="padded", form="page_list"),
    "no_pages": BASE.but(layout="slots", form="varlen"),
    "token_runs": BASE.but(layout="slots", form="token_table", run=16),
    "vectorized": BASE.but(layout="vectorized"),
    "other_heads": BASE.but(q_heads=7, kv_heads=1, head_size=192, value_size=128, dtype=FP16),
    "softcap_and_sink_logits": BASE.but(softcap=2.0, sink_logits=True, scale=0.3),
    "fp8_cache": BASE.but(cache_dtype=E4M3, k_scale="token", v_scale="page"),
    "all_fp8": BASE.but(dtype=E4M3, head_size=128, q_scale="token", k_scale="head", v_scale="number"),
    "latent": LATENT,
    "latent_with_5_heads": LATENT.but(q_heads=5, padding=9, softcap=2.0, sink_logits=True, q_scale="token"),
    "latent_of_odd_sizes": LATENT.but(head_size=328, value_size=264, q_split=None, dtype=FP16),
    "latent_by_head": LATENT.but(kv_heads=2, indices_by_head=True, scale=-0.05),
    "latent_in_fp8": LATENT.but(cache_dtype=E4M3, k_scale="token", v_scale="token"),
    "latent_many_tokens": LATENT.but(requests=[(500, 600)], top_k=20),
    "latent_enough_keys_to_split": LATENT.but(requests=[(2, 9000)], top_k=6001),
    "latent_with_128_heads": LATENT.but(q_heads=128),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_key_indices(backend, case):
    check(case, backend, "direct")


def test_they_give_what_a_table_of_the_same_slots_does():
    """Which holds the reference's reading of them to its reading of a table."""
    call = build(BASE.but(layout="slots", form="varlen", padding=0), "cpu")
    listed = (indices := call.options["key_indices"]) >= 0
    assert not listed.any(1).all() and any(len(row[row >= 0].unique()) < (row >= 0).sum() for row in indices)
    batch = Batch.from_page_list(range(17), [0, *listed.sum(1).cumsum(0).tolist()], indices[listed])
    torch.testing.assert_close(call.reference(), pagefill.reference.attention(*call.plain, batch))


@pytest.mark.parametrize("name", ["gqa", "latent"])
def test_keys_after_a_long_stretch_of_none(backend, name):
    case = CASES[name].but(top_k=3000, softcap=2.0, sink_logits=True)
    data = draw(case, backend.device)
    data.options["key_indices"][::2, :-3] = -1
    data.options["key_indices"][1::2, 3:] = -1
    check(case, backend, "direct", data)


def test_the_batchs_lengths_and_causal_do_not_count(backend):
    call = build(BASE, backend.device)
    wanted = call.run(backend, "direct")
    call.table["kv_lens"].zero_()
    call.options["causal"] = False
    assert all(map(torch.equal, call.run(backend, "auto"), wanted))


def test_layers_of_one_batch_differ_in_their_indices(backend):
    """Some have none, and read the table."""
    call = build(BASE.but(poison=0.5, keeps_unseen_entries=True), backend.device)
    batch, indices = call.batch(), call.options["key_indices"]
    for layer in (indices, None, indices.flip(1)[:, :70], indices[:, :3], None, indices):
        call.options["key_indices"] = layer
        check_call(call, backend, "direct", batch)


@pytest.mark.parametrize("name", ["gqa", "int64", "by_head", "enough_keys_to_split", "latent"])
@pytest.mark.parametrize("column", [0, -1])
def test_a_slot_beyond_the_pool_harms_only_its_token(backend, name, column, monkeypatch):
    monkeypatch.delenv("PAGEFILL_CHECK", raising=False)
    if backend.name == "triton":  # which the interpreter gives tensors on the host, where they are checked
        monkeypatch.setattr("pagefill.runtime.dispatch.check_key_indices", lambda *_: None)
    call = build(CASES[name], backend.device)
    expected, indices = call.expected(), call.options["key_indices"]
    pool = len(call.k_cache) * call.case.page_size
    for slot in (pool, 2**31 - 1, *[2**32 + 1, 2**62] * (name == "int64")):
        indices[1, ..., column] = slot
        if backend.name == "cpu":
            with pytest.raises(PagefillError, match=rf"^key_indices\[1, .*{slot}"):
                call.run(backend, "direct")
            assert call.out.isnan().all(), "a refused call wrote to out"
        else:
            assert_only_nan(call, backend, expected, 1)


def test_invariant_bits_do_not_depend_on_other_tokens(backend):
    call = build(BASE.but(requests=[(200, 3000)], top_k=2048, padding=0, invariant=True), backend.device)
    together = call.run(backend, "direct")
    call.q, call.out, call.options["key_indices"] = (
        call.q[7:8],
        call.out[7:8],
        call.options["key_indices"][7:8],
    )
    call.table["cu_seqlens_q"][1] = 1
    alone = check_call(call, backend, "direct")
    assert all(torch.equal(one, many[7:8]) for one, many in zip(alone, together, strict=True))


@pytest.mark.parametrize(
    ("changes", "path", "name"),
    [
        ({"window": (7, 0)}, "auto", "window"),
        ({"window": (7, 0), "sink_tokens": 4}, "auto", "window|sink_tokens"),
        ({"alibi": "head"}, "auto", "alibi_slopes"),
        *(({"rule": rule}, "auto", rule) for rule in ("mask", "tree_mask", "key_ranges")),
        ({}, "gather", "path"),
    ],
)
def test_what_needs_a_keys_position_is_refused(backend, changes, path, name):
    with pytest.raises(PagefillError, match=name) as caught:
        build(BASE.but(**changes), backend.device).run(backend, path)
    assert "key_indices" in str(caught.value)


@pytest.mark.parametrize("shape", [(18,), (17, 5), (18, 4, 5), (18, 2, 1, 5)], ids=str)
def test_other_shapes_are_refused(backend, shape):
    call = build(BASE, backend.device)
    call.options["key_indices"] = torch.zeros(shape, dtype=torch.int32, device=backend.device)
    with pytest.raises(PagefillError, match=r"^key_indices"):
        call.run(backend, "auto")


@pytest.mark.parametrize("name", ["gqa", "latent"])
def test_one_graph_replays_other_indices_and_other_padding(backend, name):
    call = build(CASES[name].but(poison=0.5), backend.device)
    replay = captured(lambda: call.run(backend, "direct"), backend.device)
    indices, pool = call.options["key_indices"], len(call.k_cache) * 16
    for tokens in (16, 3, 12):
        indices.random_(-pool // tokens, pool, generator=torch.Generator(backend.device).manual_seed(tokens))
        call.table["cu_seqlens_q"].copy_(torch.tensor([0, 1, 1, 2, 2, tokens]))
        call.assert_right(*replay())


@pytest.mark.parametrize("name", ["by_head", "latent"])
def test_under_torch_compile(backend, name):
    torch.compiler.reset()
    call = build(CASES[name], backend.device)

    def layer(q, indices):
        options = call.options | {"key_indices": indices, "backend": backend.name}
        return pagefill.attention(q, call.k_cache, call.v_cache, call.batch(), **options, return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    call.assert_right(*compiled(call.queries, call.options["key_indices"]))
