"""The benchmark's latent and sparse inputs, and FlashMLA's calls, made here on a stand-in with its checks."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from case_layouts import unpacked
from pagefill.bench import peers, workloads
from pagefill.bench.contender import Planned
from pagefill.bench.inputs import make_inputs

LATENT = {workload.name: workload.setup for workload in workloads.select(["latent"])}


def small(name):
    setup = LATENT[name].shrunk(128)
    return make_inputs(replace(setup, requests=setup.requests[:3]), torch.device("cpu"))


def sparse_fwd(q, kv, indices, sm_scale):
    assert q.shape[1] in (8, 16, 32, 64, 128) and kv.shape[1:] == (1, 576)
    assert indices.dtype == torch.int32 and indices.shape[:2] == (len(q), 1)
    keys = kv[indices[:, 0], 0].float()
    scores = (q.float() @ keys.mT * sm_scale).masked_fill(indices < 0, -torch.inf)
    return scores.softmax(-1) @ keys[..., :512], None, None


def with_kvcache(q, cache, table, lens, value_size, metadata, *, softmax_scale, **rest):
    assert (q.dim(), cache.shape[1], value_size, metadata) == (4, 64, 512, "metadata")
    if "indices" in rest:
        assert q.shape[2] in (64, 128) and rest["is_fp8_kvcache"] and "causal" not in rest
        cache, indices = unpacked(cache), rest["indices"]
    else:
        assert rest == {"causal": True}
        slots = (table[..., None] * 64 + torch.arange(64)).flatten(1)[:, None].int()
        last = lens[:, None, None] - q.shape[1] + torch.arange(q.shape[1])[:, None]
        indices = torch.where(torch.arange(slots.shape[-1]) <= last, slots, -1)
    out, *_ = sparse_fwd(q.flatten(0, 1), cache.flatten(0, 1), indices.flatten(0, 1)[:, None], softmax_scale)
    return out.unflatten(0, q.shape[:2]), None


@pytest.mark.parametrize(
    ("peer", "name"),
    [("FlashMLA", name) for name in LATENT if "x1" not in name] + [("FlashMLA padded", "sparse-prefill-h16")],
)
def test_flash_mla_is_given_the_whole_workload(peer, name, monkeypatch):
    interface = SimpleNamespace(
        get_mla_metadata=lambda: ("metadata", None),
        flash_mla_with_kvcache=with_kvcache,
        flash_mla_sparse_fwd=sparse_fwd,
    )
    monkeypatch.setitem(
        sys.modules, "vllm.third_party.flashmla", SimpleNamespace(flash_mla_interface=interface)
    )
    inputs = small(name)
    made = peers.PEERS["flashmla"].contenders[peer](inputs)
    assert inputs.error(made.run(made.plan()) if isinstance(made, Planned) else made()) < 1e-5


def test_each_token_chooses_distinct_keys_up_to_itself():
    inputs = make_inputs(replace(LATENT["sparse-prefill-h16"], requests=((30, 30), (5, 90)), top_k=20), "cpu")
    visible = [inputs.slots(0)[:n] for n in range(1, 31)] + [inputs.slots(1)[:n] for n in range(86, 91)]
    for row, slots in zip(inputs.key_indices, visible, strict=True):
        chosen = row[row >= 0]
        assert len(chosen) == len(chosen.unique()) == min(len(slots), 20) and torch.isin(chosen, slots).all()
    assert inputs.setup.flops == 2 * (576 + 512) * 16 * int((inputs.key_indices >= 0).sum())


def test_the_packed_cache_holds_the_very_values_that_outputs_are_judged_by():
    inputs = small("sparse-decode-h16")
    assert unpacked(inputs.packed).equal(inputs.k.float())
    assert inputs.setup.bytes == 3 * (16 * 656 + 16 * 2 * (576 + 512))
