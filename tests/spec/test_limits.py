"""Calls at each limit are right, and those past it are refused from shapes alone. Most tensors are views."""

import re
from pathlib import Path

import pytest
import torch

import pagefill
from case_bounds import faults
from cases import Case, build, check_call
from pagefill import Batch, PagefillError
from pagefill.planner.layout import lay_out
from pagefill.planner.scheduler import Scheduler
from pagefill.spec import limits
from pagefill.spec.masking import FAR, describe_masking
from pagefill.spec.options import MAX_SOFTCAP


def vast(*shape, dtype=torch.bfloat16):
    """It has the memory of one row, or of one integer."""
    return torch.zeros(shape[-1] if dtype.is_floating_point else 1, dtype=dtype).expand(shape)


def attend(q=(1, 1, 8), k=(1, 1, 1, 8), v=None, batch=None, **options):
    batch = batch or Batch.from_block_table([0, 1], [[0]], [1])
    tensors = (x if isinstance(x, torch.Tensor) else vast(*x) for x in (q, k, v or k))
    return pagefill.attention(*tensors, batch, **options)


def many_requests():
    return Batch.from_varlen(vast(2**18 + 2, dtype=torch.int32))


def long_pages():
    page = torch.empty(1, 1, 1, 2**16 + 8, 8, dtype=torch.bfloat16)
    return pagefill.gather(page, page.view(1, 1, -1, 8, 8), Batch.from_block_table([0, 1], [[0]], [1]))


def block_table(entries):
    return Batch.from_block_table([0, 1], entries, [1])


BEYOND = {
    "q .* tokens;": lambda: attend(q=(2**24 + 1, 1, 8)),
    "q .* heads;": lambda: attend(q=(1, 1025, 8)),
    r"q .* tokens \* heads": lambda: attend(q=(2**20 + 1, 1024, 8)),
    "k_cache .* heads": lambda: pagefill.gather(vast(1, 1025, 8), None, Batch.from_varlen([0, 1])),
    "k_cache .* channels": lambda: attend(q=(1, 1, 4097), k=(1, 1, 1, 4097)),
    "v_cache .* channels": lambda: attend(v=(1, 1, 1, 4097)),
    "k_cache .* slots": lambda: attend(k=(2**21, 2**10, 1, 8)),
    "k_cache .* a paged page": lambda: attend(k=(0, 2**31, 1, 8)),
    "k_cache .* a vectorized page": long_pages,
    "cu_seqlens_q .* requests": lambda: attend(k=(1, 1, 8), batch=many_requests()),
    "cu_seqlens_q is": lambda: pagefill.gather(vast(1, 1, 8), None, many_requests()),
    "block_table .* a row": lambda: attend(batch=block_table(vast(1, 2**31, dtype=torch.int32))),
    "block_table .* to the next": lambda: attend(
        batch=block_table(torch.tensor(0).as_strided((1, 1), (1, 2**28 + 1)))
    ),
    "page_size": lambda: attend(batch=Batch.from_token_table([0, 1], [[0]], [0], [1], page_size=2**31)),
    "mask": lambda: attend(
        k=(1, 1, 8), batch=Batch.from_varlen([0, 1], mask=vast(2**34 + 1, dtype=torch.bool))
    ),
    "max_kv_tokens is 2147483646.*at most 2147483645": lambda: attend(
        k=(1, 1, 8), batch=Batch.from_varlen([0, 1], max_kv_tokens=2**31 - 2), path="gather"
    ),
    "slots": lambda: pagefill.write_kv(
        vast(2**24 + 1, 1, 8), None, vast(1, 1, 8), None, vast(2**24 + 1, dtype=torch.int32)
    ),
    "outs .* parts": lambda: pagefill.merge(vast(129, 1, 1, 8), torch.zeros(129, 1, 1)),
    r"outs\[0\] .* tokens": lambda: pagefill.merge(vast(1, 2**24 + 1, 1, 8), torch.zeros(1, 1, 1)),
    "softcap is 1e.30": lambda: attend(softcap=1e30),
    "softcap is 1e-30": lambda: attend(softcap=1e-30),
    r"scale \* q_scale \* k_scale": lambda: attend(scale=1e10, k_scale=-1e10),
    "v_scale": lambda: attend(v_scale=1e39),
    "sink_tokens": lambda: attend(sink_tokens=2**63),
}


@pytest.mark.parametrize("message", BEYOND)
def test_beyond_a_limit(message):
    with pytest.raises(PagefillError, match=f"^{message}"):
        BEYOND[message]()


@pytest.mark.parametrize("kv_heads", [1, limits.MAX_HEADS])
@pytest.mark.parametrize("tokens", [limits.MAX_TOKENS, limits.MAX_ROWS // limits.MAX_HEADS])
def test_the_largest_plans_and_grids_fit_in_32_bits(tokens, kv_heads):
    """With the smallest tiles of any backend, and V in the most slices."""
    heads = limits.MAX_ROWS // tokens
    kv_heads, masking = min(kv_heads, heads), describe_masking(True, None, 0, "mask")
    bounds, mask = vast(limits.MAX_REQUESTS + 1, dtype=torch.int32), vast(limits.MAX_MASK, dtype=torch.bool)
    scheduler = Scheduler(kv_heads, heads // kv_heads, 16, 16, 1024, 1, 1, masking, True)
    layout = lay_out(scheduler, Batch.from_varlen(bounds, mask=mask)._table, tokens)
    assert max(layout.requests_at, layout.records * kv_heads * 4) < 2**31


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = {2 ** int(power) - bool(less) for power, less in re.findall(r"2\^(\d+)( - 1)?", page)}
    stated |= set(map(int, re.findall(r"\| (\d+) \|", page)))
    assert {value for name, value in vars(limits).items() if name.startswith("MAX_")} | {FAR - 1} <= stated


def assert_like(expected, out, lse):
    assert not faults(out, expected.out, expected.out_bound).any()
    assert not faults(lse, expected.lse, expected.lse_bound).any()


def on_one_page(case, device):
    """A call over one page of an interleaved cache, whose table names that page again and again."""
    call = build(case.but(layout="interleaved"), device)
    page = int(call.table["block_table"][0, 0])
    call.k_cache, call.v_cache = call.k_cache[page : page + 1], call.v_cache[page : page + 1]
    call.table["block_table"].zero_()
    return call


def test_the_last_slots_of_the_largest_pool(backend, path):
    """A copy of these views of `[pages, 2, page, heads, d]` would take a terabyte."""
    call, pages = on_one_page(Case([(20, 30), (1, 16)]), backend.device), limits.MAX_SLOTS // 16
    expected = call.expected()
    call.k_cache, call.v_cache = (x.expand(pages, -1, -1, -1) for x in (call.k_cache, call.v_cache))
    call.table["block_table"].fill_(pages - 1)
    assert_like(expected, *call.run(backend, path))


@pytest.mark.parametrize(("causal", "window"), [(True, (20, 0)), (False, (20, -1)), (False, (20, 3))])
def test_the_longest_request(backend, causal, window):
    """Through a window, it looks the same as a short one that ends at the same row of a page."""
    call = on_one_page(Case([(5, 47)], causal=causal, window=window, sink_tokens=16), backend.device)
    expected = call.expected()
    call.table["block_table"] = call.table["block_table"][:, :1].expand(1, FAR // 16)
    call.table["kv_lens"].fill_(FAR - 1)
    call.table["max_kv_tokens"] = None
    assert_like(expected, *call.run(backend, "direct"))


def test_the_most_requests(backend, path):
    """All but the last few are idle. The CPU takes them one by one, so it has fewer."""
    call = build(Case([(20, 70), (1, 300)]), backend.device)
    expected = call.expected()
    idle = (limits.MAX_REQUESTS if backend.device.type == "cuda" else 1500) - 2
    for name in ("cu_seqlens_q", "block_table", "kv_lens"):
        own = call.table[name]
        call.table[name] = torch.cat([own.new_zeros(idle, *own.shape[1:]), own])
    assert_like(expected, *call.run(backend, path))


def test_the_most_heads(backend):
    check_call(build(Case([(3, 40)], q_heads=1024, kv_heads=512), backend.device), backend, "direct")


@pytest.mark.parametrize("softcap", [MAX_SOFTCAP, 1 / MAX_SOFTCAP])
def test_the_largest_and_smallest_caps(backend, softcap):
    check_call(build(Case([(20, 300)], softcap=softcap), backend.device), backend, "direct")
