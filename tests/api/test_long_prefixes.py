"""A few tokens over a long prefix, whose keys a GPU splits among its blocks and merges again."""

import pytest
import torch

from cases import E4M3, Case, build, check, check_call, draw

LONG = Case([(3, 20_011)])
CASES = {
    "plain": LONG,
    "not_causal": LONG.but(causal=False),
    "one_kv_head": LONG.but(q_heads=7, kv_heads=1),
    "many_rows_of_many_parts": Case([(64, 8000)], q_heads=32, head_size=128),
    "among_others": Case([(1, 9000), (130, 130), (0, 5), (70, 12_000), (2, 0), (1, 64)], padding=3),
    "decodes_aside": Case([(1, 130 + 7 * n) for n in range(40)] + [(900, 1000)], q_heads=32, kv_heads=16),
    "window_and_sink_tokens": LONG.but(window=(9000, 0), sink_tokens=4),
    "alibi": LONG.but(alibi="head"),
    "mask": LONG.but(rule="mask"),
    "tree_mask": Case([(16, 20_011)], rule="tree_mask"),
    "key_ranges": Case([(16, 20_011)], rule="key_ranges"),
    "fp8": LONG.but(dtype=E4M3, head_size=128, k_scale="number", v_scale="number"),
    "latent": Case([(2, 4000)], layout="latent", head_size=576, value_size=512),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_few_tokens_over_a_long_prefix(backend, path, case):
    check(case, backend, path)


@pytest.mark.parametrize("first_key", [0, 15_000])
def test_the_sink_counts_once(backend, path, first_key):
    """The sink weighs as much as all the keys. One row may see nothing of the first splits."""
    case = LONG.but(sink_logits=True, rule="key_ranges")
    data = draw(case, backend.device)
    data.options["sink_logits"].fill_(10)
    data.rule = torch.tensor([[first_key, 20_011], [0, 20_011], [0, 0]])
    check(case, backend, path, data)


def test_runs_repeat_bit_for_bit(backend, path):
    call = build(CASES["among_others"], backend.device)
    first, batch = check_call(call, backend, path), call.batch()
    for _ in range(3):
        assert all(map(torch.equal, call.run(backend, path, batch), first))
