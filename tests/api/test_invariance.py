"""With `invariant=True`, a row's bits depend on its own query and keys alone."""

from itertools import pairwise

import pytest
import torch

from cases import E4M3, Case, Data, build, check, draw

LENGTH = 700
WHOLE = Case([(LENGTH, LENGTH)], invariant=True)
CASES = {
    "plain": WHOLE,
    "every_option": WHOLE.but(
        q_heads=6, window=(300, 0), sink_tokens=4, softcap=20.0, alibi="head", sink_logits=True
    ),
    "fp8": WHOLE.but(dtype=E4M3, head_size=128, k_scale="number", v_scale="number"),
    "wide": WHOLE.but(head_size=576, value_size=512),
    "fp8_cache": WHOLE.but(cache_dtype=E4M3, k_scale="token", v_scale="token"),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_same_bits(case, backend, path, pieces, whole=None):
    """Each piece `(start, stop)` of one sequence, as a request of one batch, against the whole at once."""
    whole = whole or case
    data = draw(whole, backend.device)
    wanted = build(whole, backend.device, data).run(backend, "direct")

    rows = torch.cat([torch.arange(start, stop) for start, stop in pieces]).to(backend.device)
    keys = torch.cat([torch.arange(stop) for _, stop in pieces]).to(backend.device)
    by_key = {
        name: data.options[name][keys] for name in ("k_scale", "v_scale") if getattr(case, name) == "token"
    }
    data = Data(data.q[rows], data.k[keys], data.v[keys], None, data.options | by_key)
    case = case.but(requests=[(stop - start, stop) for start, stop in pieces], seed=1)
    found = build(case, backend.device, data).run(backend, path)

    for name, ours, theirs in zip(("out", "lse"), found, wanted, strict=True):
        differing = rows[(ours != theirs[rows]).flatten(1).any(1)].tolist()
        assert not differing, f"{name} differs at positions {differing[:20]} in {case}"


@each_case
def test_invariant_results_are_right(backend, path, case):
    check(case.but(requests=Case.requests, padding=2), backend, path)


@each_case
def test_chunked_prefill(backend, path, case):
    assert_same_bits(case, backend, path, list(pairwise([0, 1, 37, 256, 300, 555, 556, LENGTH])))


@each_case
def test_decodes_alone(backend, case):
    for position in (0, 128, 511, LENGTH - 1):
        assert_same_bits(case, backend, "direct", [(position, position + 1)])


@each_case
def test_among_neighbours(backend, path, case):
    decodes = [(position, position + 1) for position in range(3, LENGTH, 41)]
    assert_same_bits(case, backend, path, [*decodes[:5], (90, 690), (40, 40), *decodes[5:], (600, 604)])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("plain", {"page_size": 5, "form": "page_list"}),
        ("plain", {"page_size": 528, "layout": "vllm"}),
        ("plain", {"layout": "slots", "form": "token_table"}),
        ("plain", {"layout": "slots", "form": "varlen"}),
        ("plain", {"layout": "vectorized"}),
        ("fp8", {"layout": "vectorized"}),
    ],
    ids=str,
)
def test_any_page_size_layout_or_table(backend, path, name, changes):
    assert_same_bits(CASES[name].but(**changes), backend, path, [(0, 200), (450, LENGTH)], CASES[name])


def test_a_latent_cache_or_a_copy_of_its_values(backend, path):
    call = build(CASES["wide"].but(layout="latent"), backend.device)
    wanted = call.run(backend, path)
    call.v_cache = call.v_cache.clone()
    assert all(map(torch.equal, call.run(backend, path), wanted))


def test_a_long_prefix_alone_and_in_a_full_batch(backend, path):
    """Alone, these keys would be split."""
    case = Case([(2, 12_000), *[(40, 300)] * 40], invariant=True)
    data = draw(case, backend.device)
    crowded = build(case, backend.device, data).run(backend, path)
    data = Data(data.q[:2], data.k[:12_000], data.v[:12_000], None, data.options)
    alone = build(case.but(requests=case.requests[:1]), backend.device, data).run(backend, path)
    assert all(torch.equal(one, many[:2]) for one, many in zip(alone, crowded, strict=True))


def test_other_rows_of_a_mask_do_not_matter(backend, path):
    case = Case([(100, 900)], rule="mask", invariant=True)
    data, rows = draw(case, backend.device), [97, 3, 50]
    together = build(case, backend.device, data).run(backend, path)
    data = Data(
        data.q[rows], data.k, data.v, data.rule[: 100 * 900].view(100, 900)[rows].flatten(), data.options
    )
    apart = build(case.but(requests=[(3, 900)]), backend.device, data).run(backend, path)
    assert all(torch.equal(few, many[rows]) for few, many in zip(apart, together, strict=True))
