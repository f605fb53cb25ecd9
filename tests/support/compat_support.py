"""A ragged batch in each form that the peers take, for the tests of the drop-ins."""

import contextlib
import inspect
import itertools

import pytest
import torch

import pagefill
from case_bounds import expect, faults

FP8 = torch.float8_e4m3fn
REQUESTS = [(5, 70), (0, 16), (33, 33), (9, 4), (1, 150)]  # new tokens, total tokens
EVEN = [(3, 70), (3, 3), (3, 150), (3, 17)]
Q_HEADS, HEADS, SIZE = 8, 2, 128

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Ragged:
    """`k` and `v` lie end to end. `k_cache` and `v_cache` hold them in shuffled pages, among `spare`."""

    def __init__(self, device, requests=REQUESTS, page=16, dtype=torch.bfloat16, spare=torch.nan, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.device, self.page, self.requests = device, page, requests
        self.new, self.totals = zip(*requests, strict=True)
        counts = [-(-total // page) for total in self.totals]
        pages = torch.randperm(sum(counts) + 1, generator=generator)[1:].int()
        self.q = torch.randn(sum(self.new), Q_HEADS, SIZE, generator=generator).to(device, dtype)
        keys = torch.randn(2, sum(self.totals), HEADS, SIZE, generator=generator)
        slots = [(own[:, None] * page + torch.arange(page)).flatten() for own in pages.split(counts)]
        slots = [own[:total] for own, total in zip(slots, self.totals, strict=True)]
        caches = torch.full((2, len(pages) + 1, page, HEADS, SIZE), spare)
        caches.flatten(1, 2)[:, torch.cat(slots)] = keys
        (self.k, self.v), (self.k_cache, self.v_cache) = keys.to(device, dtype), caches.to(device, dtype)
        self.slots = [own.to(device) for own in slots]

        self.cu_q, self.cu_k, self.indptr = (self.bounds(sizes) for sizes in (self.new, self.totals, counts))
        self.lens, self.indices = self.integers(self.totals), pages.to(device)
        self.last = self.integers([total and (total - 1) % page + 1 for total in self.totals])
        self.table = torch.nn.utils.rnn.pad_sequence(pages.split(counts), True).to(device)
        self.longest = max(self.new), max(self.totals)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def bounds(self, sizes):
        return self.integers([0, *itertools.accumulate(sizes)])

    def take_newest(self, counts):
        """Erase each request's last tokens from the caches, and return their K and V."""
        slots = torch.cat([own[len(own) - count :] for own, count in zip(self.slots, counts, strict=True)])
        flat = self.k_cache.flatten(0, 1), self.v_cache.flatten(0, 1)
        newest = [cache[slots] for cache in flat]
        for cache in flat:
            cache[slots] = 0
        return newest

    def check(self, out, lse=None, mask=None, roundings=1, **options):
        """Fail unless `out`, and lse `[T, Hq]` in natural logs, are within a kernel's bounds."""
        batch = pagefill.Batch.from_varlen(self.cu_q, self.cu_k, mask=mask)
        product = float(self.q.float().norm(dim=-1).max() * self.k.float().norm(dim=-1).max())
        expected = expect(self.q, self.k, self.v, batch, {"causal": False} | options, out.dtype, product)
        assert out.shape == expected.out.shape
        assert not faults(out, expected.out, roundings * expected.out_bound).any()
        if lse is not None:
            assert (lse.shape, lse.dtype) == (expected.lse.shape, torch.float32)
            assert not faults(lse, expected.lse, expected.lse_bound).any()


def spelt(function):
    """A signature without its types."""
    parameters = inspect.signature(function).parameters.values()
    return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)


@contextlib.contextmanager
def no_waiting():
    """Whatever waits for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Unreadable(torch.Tensor):
    """Stands for a 0-d tensor on a GPU, of which any use could wait."""

    @classmethod
    def __torch_function__(cls, function, *_, **__):
        raise AssertionError(f"{function} read the tensor")
