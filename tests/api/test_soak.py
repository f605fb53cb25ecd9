"""Many random batches: no hang, no growth in memory, the same bits when repeated, and a sample is right.

The CPU runs a few small ones. A GPU runs it only when told how many, which are shared among the kinds:

    PAGEFILL_SOAK_BATCHES=10000 pytest tests/api/test_soak.py -m gpu
"""

import gc
import os
import random
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

import pagefill
from case_bounds import expect, faults
from cases import BF16, E4M3
from pagefill import Batch

Q_HEADS, KV_HEADS = 4, 2
SAMPLES = 4


class Kind(NamedTuple):
    q_dtype: torch.dtype
    cache_dtype: torch.dtype
    head_size: int
    page_size: int
    options: dict


# Other tests make the same builds.
KINDS = {
    "plain": Kind(BF16, BF16, 128, 16, {"path": "direct"}),
    "window": Kind(BF16, BF16, 64, 16, {"path": "direct", "window": (700, 0), "sink_tokens": 4}),
    "token_list": Kind(BF16, BF16, 64, 1, {"path": "gather"}),
    "fp8_cache": Kind(BF16, E4M3, 128, 16, {"path": "direct", "k_scale": 0.5, "v_scale": 0.25}),
    "all_fp8": Kind(E4M3, E4M3, 128, 16, {"path": "direct"}),
}


class Server:
    """One pool. A batch follows from its number, and is made of views, so that it costs little to draw."""

    def __init__(self, kind, backend):
        self.kind, self.backend, device = kind, backend, backend.device
        self.most_requests, self.most_tokens, self.max_keys = (
            (6, 64, 1024) if device.type == "cpu" else (128, 4096, 16384)
        )
        generator, pages = torch.Generator().manual_seed(0), self.max_keys // kind.page_size
        pool = (pages, kind.page_size) if kind.page_size > 1 else (pages,)
        q = torch.randn(2 * self.most_tokens, Q_HEADS, kind.head_size, generator=generator)
        k, v = torch.randn(2, *pool, KV_HEADS, kind.head_size, generator=generator)
        self.q = q.to(kind.q_dtype).to(device)
        self.k, self.v = (x.to(kind.cache_dtype).to(device) for x in (k, v))
        self.largest_product = float(q.norm(dim=-1).max() * k.norm(dim=-1).max())
        # Any stretch of these that is no longer than the pool has no page twice.
        order = torch.randperm(pages, generator=generator, dtype=torch.int32)
        self.entries, self.pages = order.repeat(self.most_requests + 2).to(device), pages

    def draw(self, number):
        """`q` and its batch: decodes, chunks, whole prompts and idle requests, with sizes of every order."""
        rng = random.Random(number)

        def size(most):
            return int((most + 1) ** rng.random())

        if number % 3 == 2:
            return self.draw_tree(rng, size)
        q_lens, kv_lens, room = [], [], self.most_tokens - 8
        for _ in range(size(self.most_requests)):
            q_len = min(rng.choice([0, 1, 1, size(16), size(room), size(room)]), room)
            room -= q_len
            q_lens.append(q_len)
            kv_lens.append(rng.choice([q_len, size(self.max_keys), max(q_len, size(self.max_keys))]))
        cu_q, entries = list(accumulate(q_lens, initial=0)), self.entries[rng.randrange(self.pages) :]
        q = self.q[rng.randrange(self.most_tokens) :][: cu_q[-1] + rng.choice([0, 0, 1, 8])]
        if self.kind.page_size == 1:
            return q, Batch.from_page_list(
                cu_q, list(accumulate(kv_lens, initial=0)), entries[: sum(kv_lens)]
            )
        table = entries.unfold(0, self.pages, self.pages - 1)[: len(q_lens)]
        return q, Batch.from_block_table(cu_q, table, kv_lens)

    def draw_tree(self, rng, size):
        """Decodes, drafts and a few chunks over nested prefixes, which some of them end inside."""
        count, page_size = rng.randint(2, self.most_requests), self.kind.page_size
        q_lens = [rng.choice([1, 1, 1, 4, size(self.most_tokens // count)]) for _ in range(count)]
        table = (
            self.entries[rng.randrange(self.pages) :].unfold(0, self.pages, self.pages - 1)[:count].clone()
        )
        prefixes, groups = [0] * count, [rng.sample(range(count), count)]
        for _ in range(size(12)):
            parent = rng.choice(groups)
            groups.append(members := rng.sample(parent, rng.randint(1, len(parent))))
            pages = min(prefixes[members[0]] // page_size + rng.randint(1, self.pages // 4), self.pages)
            table[members, :pages] = table[members[0], :pages].clone()
            for member in members:
                prefixes[member] = pages * page_size
        kv_lens = [min(max(prefix + rng.randint(-20, 400), 0), self.max_keys) for prefix in prefixes]
        cu_q = list(accumulate(q_lens, initial=0))
        q = self.q[rng.randrange(self.most_tokens) :][: cu_q[-1] + rng.choice([0, 8])]
        if page_size == 1:
            spans = list(range(0, table.numel() + 1, self.pages))
            return q, Batch.from_page_list(cu_q, spans, table.flatten(), kv_lens=kv_lens)
        return q, Batch.from_block_table(cu_q, table, kv_lens)

    def attend(self, q, batch):
        how = self.kind.options | {"backend": self.backend.name}
        return pagefill.attention(q, self.k, self.v, batch, return_lse=True, **how)

    def run(self, numbers, marks):
        """For each batch, note the sums of the bits of `out` and of lse. Nothing waits for the GPU."""
        for number in numbers:
            out, lse = self.attend(*self.draw(number))
            marks[number, 0], marks[number, 1] = out.view(torch.int32).sum(), lse.view(torch.int32).sum()
            marks[number, 2] = out.isfinite().all()

    def check(self, number):
        q, batch = self.draw(number)
        options = {name: value for name, value in self.kind.options.items() if name != "path"}
        expected = expect(q, self.k, self.v, batch, options, BF16, self.largest_product)
        out, lse = self.attend(q, batch)
        assert not faults(out, expected.out, expected.out_bound).any(), f"batch {number}"
        assert not faults(lse, expected.lse, expected.lse_bound).any(), f"batch {number}"


def held(device):
    """The tensors and batches that are alive, and the GPU's bytes in use."""
    gc.collect()
    alive = sum(type(thing) in (torch.Tensor, Batch) for thing in gc.get_objects())
    return alive, torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_soak(backend, kind):
    asked = os.environ.get("PAGEFILL_SOAK_BATCHES")
    if backend.name != "cpu" and not asked:
        pytest.skip("PAGEFILL_SOAK_BATCHES is not set")
    numbers = range(-(-int(asked or 50) // len(KINDS)))
    server = Server(kind, backend)
    first, again = torch.zeros(2, len(numbers), 3, dtype=torch.int64, device=backend.device)

    server.run(numbers[:5], first)
    before = held(backend.device)
    server.run(numbers[5:], first)
    server.run(reversed(numbers), again)
    assert all(now <= then for now, then in zip(held(backend.device), before, strict=True)), before

    assert (first[:, 2] == 0).nonzero().flatten().tolist() == [], "these batches have NaN or Inf"
    assert (first != again).any(1).nonzero().flatten().tolist() == [], "these batches changed when repeated"
    for number in random.Random(0).sample(numbers, min(SAMPLES + len(numbers) // 200, len(numbers))):
        server.check(number)
