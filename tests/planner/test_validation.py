"""The host's reading of a table. Refusals that reach `attention` are in test_bad_tables."""

import random

import pytest
import torch

from pagefill import Batch, PagefillError, reference
from pagefill.planner.row_mask import RowMask
from pagefill.planner.validation import Request, check_table
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import describe_masking

CACHE = describe_cache(torch.empty(10, 4, 1, 8), None)
CAUSAL = describe_masking(True, None, 0, "none")


def test_requests_are_described():
    batch = Batch.from_page_list([0, 2, 2, 3], [1, 3, 3, 4], [-1, 7, 2, 5], [1, 0, 4], mask=[True] * 15)
    assert check_table(batch._table, 9, CACHE, describe_masking(True, None, 0, "mask")) == [
        Request(number=0, q_start=0, q_len=2, kv_len=5, start=1, mask_start=0),
        Request(number=1, q_start=2, q_len=0, kv_len=0, start=3, mask_start=10),
        Request(number=2, q_start=2, q_len=1, kv_len=4, start=3, mask_start=10),
    ]


def test_without_masking_every_key_counts_and_no_query():
    table = Batch.from_block_table([0, 1, 1], [[3, 4], [5, -1]], [8, 5])._table
    assert len(check_table(table, 1, CACHE, CAUSAL)) == 2
    with pytest.raises(PagefillError, match=r"block_table\[1, 1\] is -1, in request 1"):
        check_table(table, 0, CACHE, None)


def test_a_length_of_2_30_is_refused():
    table = Batch.from_block_table(
        [0, 1], torch.zeros(1, 1, dtype=torch.int32).expand(1, 2**28), [2**30]
    )._table
    with pytest.raises(PagefillError, match=f"kv_lens gives request 0 {2**30} keys"):
        check_table(table, 1, CACHE, CAUSAL)


def test_key_ranges_need_a_row_a_query():
    table = Batch.from_block_table([0, 2], [[3]], [4], key_ranges=[[0, 4]])._table
    with pytest.raises(PagefillError, match=r"key_ranges.*2 queries"):
        check_table(table, 2, CACHE, describe_masking(True, None, 0, "key_ranges"))


@pytest.mark.parametrize("rule", ["none", "mask", "tree_mask", "key_ranges"])
def test_blocks_cover_exactly_what_the_reference_sees(rule):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(400):
        q_len, kv_len, causal, sinks = (
            rng.randint(1, 12),
            rng.randint(1, 24),
            rng.random() < 0.6,
            rng.randint(0, 4),
        )
        window = rng.choice([None, (rng.randint(-1, 12), rng.randint(-1, 5))])
        data = {
            "mask": torch.rand(q_len, kv_len, generator=generator) < rng.random(),
            "tree_mask": torch.rand(q_len, q_len, generator=generator) < rng.random(),
            "key_ranges": torch.randint(-3, 14, (q_len, 2), generator=generator) + torch.tensor([0, 12]),
        }.get(rule)
        wanted, _ = reference._row_mask(torch.arange(q_len), q_len, kv_len, rule, data, causal, window, sinks)
        row_mask = RowMask(q_len, kv_len, describe_masking(causal, window, sinks, rule), rule, data)
        assert torch.equal(row_mask.seen(), wanted.any(0).nonzero().flatten())

        rows = range(first := rng.randrange(q_len), rng.randint(first + 1, q_len))
        counts = torch.zeros(len(rows), kv_len)
        for keys, shape in row_mask.blocks(rows, 5):
            block = torch.ones(len(rows), len(keys))
            shapes = {"unmasked": block, "triangle": block.tril(), "ragged": row_mask.visible(rows, keys)}
            counts[:, keys.start : keys.stop] += shapes[shape]
        assert torch.equal(counts, wanted[rows.start : rows.stop].float())
