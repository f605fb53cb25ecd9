"""The benchmark's trees of shared prefixes, and the contenders that are given them by hand."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pagefill import Batch, reference
from pagefill.bench import by_hand, peers, workloads
from pagefill.bench.inputs import make_inputs
from pagefill.cli import main

CPU = torch.device("cpu")
SHARING = {workload.name: workload.setup for workload in workloads.select(["sharing"])}


def small(name):
    setup = SHARING[name].shrunk(64)
    return replace(setup, requests=setup.requests[:40], q_heads=4, kv_heads=2, head_size=32, value_size=32)


@pytest.mark.parametrize(
    ("name", "requests", "distinct"),
    [
        ("system-prompt", 256, [1] * 256),
        ("samples", 256, [16] * 512),
        ("documents", 48, [2] * 2048),
        ("tree", 128, [1] * 128 + [8] * 512 + [32] * 128),
    ],
)
def test_tables_share_the_pages_of_the_tree_in_shuffled_order(name, requests, distinct):
    setup = replace(SHARING[name], q_heads=1, kv_heads=1, head_size=1, value_size=1)
    inputs = make_inputs(setup, CPU)
    columns = inputs.block_table.T[: len(distinct) + 1]
    assert [len(column.unique()) for column in columns] == [*distinct, requests]
    assert distinct[-1] == 1 or len(columns[-2].unique_consecutive()) > 4 * distinct[-1] - 10
    slots = torch.cat([inputs.slots(request) for request in range(requests)]).unique()
    assert setup.bytes == 4 * (len(slots) + setup.new_tokens)


@pytest.mark.parametrize("name", SHARING)
def test_our_calls_by_hand_give_the_whole_batchs_result(name):
    inputs = make_inputs(small(name), CPU)
    run, plan, _ = by_hand.ours(inputs)
    assert len(plan()) == len(inputs.setup.prefixes) + 1
    assert inputs.error(run(plan())) < 5e-3


@pytest.fixture
def fa3(monkeypatch):
    """The reference in FA3's place, and torch in the fused merge's."""

    def attend(q, k, v, *, cu_seqlens_q, block_table, seqused_k, causal, out, return_softmax_lse, **rest):
        assert rest.get("scheduler_metadata", seqused_k) is seqused_k and block_table.is_contiguous()
        if "q_v" in rest:
            q, k = torch.cat([rest["q_v"], q], -1), torch.cat([v, k], -1)
        batch = Batch.from_block_table(cu_seqlens_q, block_table, seqused_k)
        found, lse = reference.attention(q, k, v, batch, causal=causal, return_lse=True)
        return (out.copy_(found), lse.T.float()) if return_softmax_lse else out.copy_(found)

    def merge_in_order(own, shared, places, out):
        outs = torch.stack([own[0], *(part[places] for part, _ in shared)])
        lses = torch.stack([own[1].T, *(lse.T[places] for _, lse in shared)])
        out.copy_((lses.softmax(0)[..., None] * outs).sum(0))

    interface = SimpleNamespace(
        FA3_AVAILABLE=True,
        flash_attn_varlen_func=attend,
        get_scheduler_metadata=lambda cache_seqlens, **_: cache_seqlens,
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(flash_attn_interface=interface))
    merging = SimpleNamespace(merge_in_order=merge_in_order)
    monkeypatch.setitem(sys.modules, "pagefill.bench.fused_merge", merging)


@pytest.mark.parametrize("name", SHARING)
def test_fa3_by_hand_gives_the_whole_batchs_result(name, fa3):
    inputs = make_inputs(small(name), CPU)
    run, plan, _ = peers.PEERS["fa3"].contenders["FA3 by hand"](inputs)
    assert inputs.error(run(plan())) < 5e-3


def test_fa3_takes_key_indices_as_a_request_for_each_token(fa3):
    inputs = make_inputs(workloads.WORKLOADS["sparse-prefill-h16"].setup.shrunk(256), CPU)
    assert inputs.error(peers.PEERS["fa3"].contenders["FA3 unsplit, no metadata"](inputs)()) < 5e-3


def test_a_peer_by_hand_races_only_over_prefixes_and_has_its_own_summary(fa3, monkeypatch, capsys):
    two = {name: peers.PEERS["fa3"].contenders[name] for name in ("FA3", "FA3 by hand")}
    monkeypatch.setitem(peers.PEERS, "fa3", peers.PEERS["fa3"]._replace(contenders=two))
    flags = "--backend=cpu --shrink=512 --rounds=1 --layers=1 --peers=fa3 --markdown"
    assert main(["bench", "prompt-64", "documents", *flags.split()]) == 0
    plain, shared, summary, summary_by_hand = capsys.readouterr().out.split("### ")[1:]
    assert ["FA3 by hand" in text for text in (plain, shared, summary, summary_by_hand)] == [False, True] * 2


@pytest.mark.gpu
def test_the_fused_merge_restores_the_order():
    from pagefill.bench.fused_merge import merge_in_order

    outs, lses = torch.randn(3, 7, 5, 24, device="cuda"), 9 * torch.randn(3, 5, 7, device="cuda")
    places, out = torch.randperm(7, device="cuda"), torch.empty_like(outs[0])
    own, *shared = zip(outs, lses, strict=True)
    merge_in_order(own, shared, places, out)
    outs[1:], lses[1:] = outs[1:, places], lses[1:, :, places]
    torch.testing.assert_close(out, (lses.softmax(0).mT[..., None] * outs).sum(0))
