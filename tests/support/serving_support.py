"""A small engine, for the tests of serving and of concurrency."""

import random
from types import SimpleNamespace

import torch

import pagefill
from case_bounds import expect, faults
from case_tables import bounds_of
from pagefill import Batch

POOL_SLOTS = 4096
CPU = SimpleNamespace(name="cpu", device=torch.device("cpu"))  # as the `backend` fixture gives it


class Engine:
    """Buffers of fixed size, as a graph needs, that hold one random batch after another."""

    def __init__(self, backend, path, form="block_table", requests=8, tokens=96, longest=704, seed=0):
        self.how, self.device = {"backend": backend.name, "path": path}, backend.device
        self.form, self.requests, self.longest, self.rng = form, requests, longest, random.Random(seed)
        self.page_size = 16 if form == "block_table" else 1
        self.generator = torch.Generator().manual_seed(seed)
        pool = (POOL_SLOTS // 16, 16) if form == "block_table" else (POOL_SLOTS,)
        self.q, self.k, self.v = (
            self.normal(tokens, 4, 64),
            self.normal(*pool, 2, 64),
            self.normal(*pool, 2, 64),
        )
        self.table = [tensor.to(self.device) for tensor in self.draw_table(requests, tokens)]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, torch.bfloat16)

    def draw_table(self, requests, tokens):
        """Requests that are not in use have no queries and no keys."""
        spare = [0] * (self.requests - requests)
        cuts = sorted(self.rng.randint(0, tokens) for _ in range(requests - 1))
        cu_q = torch.tensor([0, *cuts, tokens] + [tokens] * len(spare))
        lens = torch.tensor([self.rng.randint(1, self.longest) for _ in range(requests)] + spare)
        width = self.longest // self.page_size
        entries = torch.randint(
            POOL_SLOTS // self.page_size, (self.requests, width), generator=self.generator
        )
        if self.form == "block_table":
            entries[torch.arange(width) * self.page_size >= lens[:, None]] = -1
            return [cu_q.int(), entries.int(), lens.int()]
        entries.view(-1)[lens.sum() :] = -1
        return [cu_q.int(), bounds_of(lens.tolist()).int(), entries.flatten().int()]

    def refill(self):
        table = self.draw_table(self.rng.randint(1, self.requests), self.rng.randint(1, len(self.q)))
        for buffer, new in zip([self.q, *self.table], [self.normal(*self.q.shape), *table], strict=True):
            buffer.copy_(new)

    def batch(self, table=None):
        make = Batch.from_block_table if self.form == "block_table" else Batch.from_page_list
        return make(*(table or self.table), max_kv_tokens=self.requests * self.longest)

    def layers(self, batch, count=2):
        return [
            pagefill.attention(self.q, self.k, self.v, batch, return_lse=True, **self.how)
            for _ in range(count)
        ]

    def check(self, results):
        product = float(self.q.float().norm(dim=-1).max() * self.k.float().norm(dim=-1).max())
        expected = expect(self.q, self.k, self.v, self.batch(), {}, self.q.dtype, product)
        for out, lse in results:
            assert not faults(out, expected.out, expected.out_bound).any()
            assert not faults(lse, expected.lse, expected.lse_bound).any()


def captured(function, device):
    """A function that replays `function`, and returns its results."""
    function()  # builds happen outside the capture
    if device.type == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return lambda: (graph.replay(), results)[1]


def hold_up(device):
    """Keep the current stream busy, so that what follows is all queued before any of it runs."""
    if device.type == "cuda":
        torch.cuda._sleep(50_000_000)


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
