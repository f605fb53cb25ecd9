"""Any whole GQA group and every head size, as accurately as PyTorch's own attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from cases import BF16, E4M3, FP16, Case, build, check, draw

REQUESTS = [(75, 400), (1, 140), (6, 6)]


@pytest.mark.parametrize(("q_heads", "kv_heads"), [(3, 3), (10, 2), (7, 1), (48, 2), (160, 1)])
def test_groups(backend, path, q_heads, kv_heads):
    check(Case(REQUESTS, q_heads=q_heads, kv_heads=kv_heads), backend, path)


@pytest.mark.parametrize("head_size", [8, 72, 80, 96, 112, 128, 136, 256, 512, 1, 33, 300])
def test_head_sizes(backend, path, head_size):
    check(Case(REQUESTS, head_size=head_size), backend, path)


@pytest.mark.parametrize(
    ("layout", "head_size", "value_size"),
    [("paged", 192, 128), ("vectorized", 72, 136), ("latent", 576, 512)],
)
def test_values_of_another_size(backend, path, layout, head_size, value_size):
    check(Case(REQUESTS, layout=layout, head_size=head_size, value_size=value_size), backend, path)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": FP16, "page_size": 1, "sink_logits": True, "window": (100, 0), "sink_tokens": 3},
        {"cache_dtype": E4M3, "k_scale": "token", "v_scale": "token", "page_size": 64},
        {"rule": "tree_mask", "alibi": "head", "softcap": 20.0},
        {"head_size": 320, "value_size": 264, "invariant": True},
    ],
    ids=["window", "fp8_cache", "tree_mask", "odd_sizes"],
)
def test_a_latent_cache_with_options(backend, path, changes):
    check(Case(REQUESTS, layout="latent", head_size=576, value_size=512).but(**changes), backend, path)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
@pytest.mark.parametrize(("q_heads", "window"), [(8, None), (32, None), (32, (200, 0))])
def test_many_prompts_that_end_anywhere_in_a_tile(backend, q_heads, window):
    """More items than a GPU has blocks, so that each runs on from one into the next."""
    requests = [(40 + 13 * n, 40 + 13 * n + n % 3 * 64) for n in range(24)] + [(1030, 1030)]
    case = Case(requests, q_heads=q_heads, kv_heads=8, head_size=128, window=window)
    check(case, backend, "direct")


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_size": 64, "window": (200, 0), "sink_logits": True},
        {"head_size": 192, "value_size": 192, "layout": "vectorized", "dtype": FP16},
        {"head_size": 256, "rule": "tree_mask", "alibi": "head"},
        {"cache_dtype": E4M3, "k_scale": "token", "v_scale": "token"},
        {"head_size": 576, "value_size": 512, "layout": "latent"},
        {"head_size": 320, "value_size": 264, "top_k": 100},
    ],
    ids=["plain", "window", "vectorized", "tree_mask", "fp8_cache", "latent", "key_indices"],
)
def test_items_of_few_rows_and_of_many_by_turns(backend, changes):
    """To head size 256, short items of up to 16 rows have their own loop, and blocks go between the two."""
    requests = [((1, 16, 17, 3, 129, 70, 144)[n % 7], 150 + 37 * n % 400) for n in range(56)]
    check(Case(requests, q_heads=8, kv_heads=8, head_size=128).but(**changes), backend, "direct")


@pytest.mark.parametrize(
    ("head_size", "value_size", "rule"), [(128, 32, "mask"), (64, 16, None), (32, 16, None)]
)
def test_narrow_values(backend, head_size, value_size, rule):
    check(Case(REQUESTS, head_size=head_size, value_size=value_size, rule=rule), backend, "direct")


@pytest.mark.parametrize(("dtype", "head_size"), [(BF16, 64), (BF16, 128), (BF16, 256), (FP16, 64)], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len", "sharpness"), [(300, 300, 1), (200, 2500, 3), (16, 9000, 1)])
def test_error_is_at_most_twice_pytorchs(backend, path, dtype, head_size, q_len, kv_len, sharpness):
    case = Case([(q_len, kv_len)], dtype=dtype, head_size=head_size)
    data = draw(case, backend.device)
    data.q *= sharpness
    call = build(case, backend.device, data)
    ours, _ = call.run(backend, path)

    q, k, v = (x.to(dtype).transpose(0, 1)[None] for x in (data.q, data.k, data.v))
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=backend.device).tril(kv_len - q_len)
    theirs = scaled_dot_product_attention(q, k, v, attn_mask=visible)[0].transpose(0, 1)

    exact = call.reference()
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
