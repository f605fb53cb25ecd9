"""Tensor subclasses that have no address of their own, as collectives and offloading return them."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import pagefill
from cases import Case, build, check_call


def wrapped(value):
    return AsyncCollectiveTensor(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "caches", "sink_logits", "table"])
def test_attention(backend, path, name):
    call = build(Case([(5, 70), (1, 40)], sink_logits=True), backend.device)
    wanted, _ = check_call(call, backend, path)
    if name == "table":
        call.table = {key: wrapped(value) for key, value in call.table.items()}
    elif name == "sink_logits":
        call.options[name] = wrapped(call.options[name])
    else:
        for field in ("k_cache", "v_cache") if name == "caches" else (name,):
            setattr(call, field, wrapped(getattr(call, field)))
    assert torch.equal(call.run(backend, path)[0], wanted)


@pytest.mark.parametrize("name", ["alibi_slopes", "q_scale", "k_scale", "v_scale", "out"])
def test_options_and_out(backend, name):
    case = Case([(5, 70), (1, 40)], alibi="head", q_scale="head", k_scale="head", v_scale="head")
    call = build(case, backend.device)
    wanted, _ = check_call(call, backend, "direct")
    given = call.options | {"out": call.out.zero_(), "backend": backend.name}
    given[name] = wrapped(given[name])
    pagefill.attention(call.q, call.k_cache, call.v_cache, call.batch(), **given)
    assert torch.equal(call.out, wanted)


def test_slots(backend):
    table = wrapped(torch.tensor([[5, 2]], device=backend.device))
    assert pagefill.Batch.from_block_table([0, 2], table, [5]).slots(2, 4).tolist() == [23, 8]


def test_write_gather_and_merge(backend):
    k, v = torch.randn(2, 3, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(backend.device)
    caches = torch.zeros_like(k), torch.zeros_like(v)
    slots = torch.arange(3, device=backend.device)
    pagefill.write_kv(wrapped(k), wrapped(v), *caches, wrapped(slots))
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)

    batch = pagefill.Batch.from_block_table([0, 1], [[0, 1, 2]], [3], max_kv_tokens=3)
    gathered = pagefill.gather(*map(wrapped, caches), batch)
    assert torch.equal(gathered[0][:3], k) and torch.equal(gathered[1][:3], v)

    lses = torch.zeros(2, 3, 2, device=backend.device)
    merged, _ = pagefill.merge([wrapped(k), wrapped(v)], wrapped(lses))
    assert torch.equal(merged, pagefill.merge([k, v], lses)[0])
