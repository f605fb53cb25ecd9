"""vLLM's hooks, called in its order with buffers shaped as its are; on a GPU, in graphs."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, HEADS, Q_HEADS, Ragged, on_each_device
from engine_stubs import BF16, fill, marked_at_the_windows_edge, recorded
from vllm_stubs import Vllm, local_lens


def captured(engine, **changes):
    """A CPU's batch keeps its plan, which a graph makes anew at each replay."""
    metadata = engine.build(**changes)
    return recorded(
        engine.device, lambda: engine.forward(engine.build(**changes) if engine.device == "cpu" else metadata)
    )


def mask_of(r, sees):
    """From `sees(request, positions, keys)`."""
    blocks = [
        sees(request, torch.arange(total - new, total)[:, None], torch.arange(total)).expand(new, total)
        for request, (new, total) in enumerate(r.requests)
    ]
    return torch.cat([block.flatten() for block in blocks]).to(r.device)


@on_each_device
@pytest.mark.parametrize(
    ("layout", "cache"), [("NHD", "auto"), ("HND", "fp8"), ("shuffled", "auto"), ("shuffled", "fp8")]
)
def test_replays_other_batches(device, layout, cache):
    engine = Vllm(device, layout, cache, graphs="FULL")
    engine.load(Ragged(device, [(8, 8)] * 8))
    replay = captured(engine)
    for seed, requests in enumerate([[(1, 900), (40, 700), (4, 33)], [(1, 300)] * 8, [(64, 2000)]]):
        r = Ragged(device, requests, seed=seed)
        options = engine.load(r)
        engine.build()
        out = replay()
        r.check(out[: len(r.q)], **options)
        assert not out[len(r.q) :].any()


@pytest.mark.parametrize(
    ("graphs", "new", "bound"), [("FULL", 40, None), ("NONE", 1, None), ("NONE", 40, 70)]
)
def test_only_a_step_that_fits_no_graph_may_be_gathered(graphs, new, bound):
    engine = Vllm("cpu", graphs=graphs)
    engine.load(Ragged("cpu", [(new, 70)]))
    assert engine.build().batch._table.max_kv_tokens == bound


@pytest.mark.parametrize(("value", "shares"), [("", True), ("1", True), ("0", False)])
def test_sharing_can_be_turned_off(value, shares, monkeypatch):
    monkeypatch.setenv("PAGEFILL_SHARE_PREFIXES", value)
    assert Vllm("cpu").build().batch._table.share_prefixes == shares


@on_each_device
def test_options(device):
    sinks = torch.nn.Parameter(torch.zeros(Q_HEADS, dtype=BF16, device=device), requires_grad=False)
    slopes = torch.linspace(0.01, 0.1, Q_HEADS)
    engine = Vllm(device, sliding_window=20, sinks=sinks, logits_soft_cap=2.0, alibi_slopes=slopes.tolist())
    theirs = {"window": (19, 19), "sink_logits": sinks, "softcap": 2.0, "alibi_slopes": slopes.to(device)}
    for causal in (True, False):
        sinks.data.copy_(torch.linspace(0, 5 + causal, Q_HEADS))  # as when weights are updated
        r = Ragged(device, [(1, 90), (40, 70)])
        options = engine.load(r) | theirs | {"causal": causal}
        r.check(engine.forward(engine.build(causal=causal))[:41], **options)


def test_window_holds_exactly_its_keys():
    engine = Vllm("cpu", sliding_window=4096)
    engine.load(marked_at_the_windows_edge())
    assert engine.forward(engine.build())[0, 0, :2].tolist() == [1, 0]


def test_views_follow_the_cache_and_let_it_go():
    engine = Vllm("cpu")
    for seed in range(2):
        engine.allocate()
        r = Ragged("cpu", [(9, 70)], seed=seed)
        options = engine.load(r)
        r.check(engine.forward(engine.build())[:9], **options)
    cache = weakref.ref(engine.cache)
    engine.cache = engine.halves = engine.impl._kv_view_cache = None  # as vLLM's clear_layer_kv_caches does
    assert cache() is None


@on_each_device
def test_draft_steps_see_lengths_that_change_in_place(device):
    engine = Vllm(device)
    assert engine.builder.supports_draft_decode_metadata_update
    r = Ragged(device, [(1, 300), (1, 17)])
    options, growth = engine.load(r), torch.tensor([200, 1] + [0] * 6, dtype=torch.int32, device=device)
    metadata = engine.build()

    def two_steps():
        for change in (-growth, growth):
            engine.lens += change
            engine.builder.update_draft_decode_metadata(metadata)
            engine.forward(metadata)
        return engine.out

    r.check(recorded(device, two_steps)()[:2], **options)


@on_each_device
@pytest.mark.parametrize("scales", [[0.5], [0.5, 0.125]])
def test_fp8_queries(device, scales, monkeypatch):
    assert not Vllm(device, cache="fp8").impl.supports_quant_query_input
    monkeypatch.setenv("PAGEFILL_FP8_QUERIES", "1")
    assert not any(Vllm(device, cache=name).impl.supports_quant_query_input for name in ("auto", "fp8_e5m2"))
    engine = Vllm(device, cache="fp8")
    assert engine.impl.supports_quant_query_input
    engine.layer._q_scale = torch.tensor(scales, device=device)
    for _ in range(2):
        r = Ragged(device, [(1, 90), (40, 70)])
        options = engine.load(r) | {
            "q_scale": engine.layer._q_scale.repeat_interleave(Q_HEADS // len(scales))
        }
        r.q = r.q.to(FP8)
        with torch.inference_mode():
            out = engine.forward(engine.build(), engine.qkv[:, :Q_HEADS].to(FP8))
        r.check(out[:41], **options)
        engine.layer._q_scale *= 3
        engine.impl.process_weights_after_loading(BF16)


@on_each_device
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_scales_by_token(device, layout):
    engine, r = Vllm(device, layout, "fp8_per_token_head"), Ragged(device, [(24, 24), (40, 40)])
    sizes = torch.logspace(-3, 3, 64, device=device)[:, None, None]  # far more than one scale could span
    k, v = r.k, (r.v * sizes).to(BF16)
    engine.load(r)
    engine.qkv[:, Q_HEADS:] = torch.cat([k, v], 1)
    out = engine.forward(engine.build())
    scales = {f"{name}_scale": torch.ones(64, 1, HEADS, device=device) for name in "kv"}
    pagefill.write_kv(k, v, r.k, r.v, list(range(64)), compute_scales=True, **scales)
    r.check(out, scale=0.1, causal=True, **scales)


@on_each_device
@pytest.mark.parametrize("window", [None, 9])
def test_an_image_sees_itself_whole(device, window):
    engine, r = Vllm(device, sliding_window=window), Ragged(device, [(1, 90), (40, 70), (12, 12)])
    options = engine.load(r) | {"window": window and (window - 1, -1)}
    spans = {0: [(3, 20)], 1: [(2, 9), (25, 33), (40, 60)], 2: []}

    def sees(request, p, j):
        return (j <= p) | (sum((a <= p) & (p <= b) & (a <= j) & (j <= b) for a, b in spans[request]) > 0)

    metadata = engine.build(mm_req_doc_ranges=spans, num_actual_tokens=53)
    r.check(engine.forward(metadata)[:53], mask=mask_of(r, sees), **options)
    metadata.mm_prefix_range = None  # as Gemma 4 does for its full layers
    r.check(engine.forward(metadata)[:53], **options)


@on_each_device
def test_replays_causality_by_request(device):
    engine, flags = Vllm(device, sliding_window=9), torch.zeros(8, dtype=torch.int32, device=device)
    engine.load(Ragged(device, [(8, 8)] * 8))
    replay = captured(engine, causal=flags)
    for causal in ([1, 0, 0], [0, 1, 1]):
        r = Ragged(device, [(16, 90), (30, 70), (12, 12)], seed=causal[0])
        options = engine.load(r) | {"window": (8, 8)}
        fill(flags, torch.tensor(causal), 0)
        engine.build(causal=flags)
        mask = mask_of(r, lambda request, p, j, causal=causal: (j <= p) | (not causal[request]))
        r.check(replay()[:58], mask=mask, **options)


@on_each_device
def test_an_encoder_reads_no_cache(device):
    engine = Vllm(device, attn_type="encoder_only", sliding_window=9)
    r = Ragged(device, [(1, 1), (40, 40), (12, 12)])
    options = engine.load(r) | {"causal": False, "window": (8, 8)}
    engine.cache = torch.tensor([])
    r.check(engine.forward(engine.build())[:53], **options)


@pytest.mark.parametrize("requests", [[(1, 90), (40, 70), (3, 3)], [(1, 90), (1, 2)]])
def test_decode_context_parallelism(requests, monkeypatch):
    """Two threads are the ranks. Each holds runs of 4 keys in turn, and its own query heads."""
    barrier, offered = threading.Barrier(2, timeout=60), [None, None]

    def exchange(rank, tensor):
        offered[rank] = tensor
        barrier.wait()
        both = list(offered)
        barrier.wait()
        return both

    def all_to_all(received, sent, group):
        received.copy_(torch.stack([theirs[group] for theirs in exchange(group, sent)]))

    def rank_of(rank):
        group = Names(world_size=2, rank=rank, device_group=rank)
        group.all_gather = lambda tensor, dim: torch.cat(exchange(rank, tensor), dim)
        engine, r = Vllm("cpu", group=group, sinks=sinks[rank]), Ragged("cpu", requests)
        r.q = r.q.roll(rank, 2)
        r.k, r.v, r.k_cache, r.v_cache = (  # under DCP, the ranks share one KV head
            x[..., :1, :].expand_as(x).clone() for x in (r.k, r.v, r.k_cache, r.v_cache)
        )
        options = engine.load(r) | {"sink_logits": sinks[rank]}
        engine.slots.fill_(-1)
        for slots, k, v in zip(r.slots, r.k.split(r.totals), r.v.split(r.totals), strict=True):
            own = torch.arange(len(slots)) // 4 % 2 == rank
            pagefill.write_kv(k[own], v[own], *engine.halves, slots[: int(own.sum())])
        return engine, r, options, engine.build(dcp_local_seq_lens=local_lens(engine.lens, 2, rank, 4))

    monkeypatch.setattr(torch.distributed, "all_to_all_single", all_to_all)
    sinks = torch.linspace(0, 5, 2 * Q_HEADS).view(2, -1)
    ranks = [rank_of(rank) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        outs = list(pool.map(lambda rank: rank[0].forward(rank[3]), ranks))
    for out, (_, r, options, _) in zip(outs, ranks, strict=True):
        r.check(out[: len(r.q)], roundings=2, **options)


TWO_RANKS = Names(world_size=2, rank=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_lookback": 1}, "chunk_lookback; leave out --attention-backend"),
        ({"use_alibi_sqrt": True}, "use_alibi_sqrt; leave out --attention-backend"),
        ({"cache": "int8_per_token_head"}, "int8_per_token_head; choose among auto"),
        ({"cache": "fp8_per_token_head", "layout": "shuffled"}, "by token in the shuffled layout; unset"),
        ({"group": TWO_RANKS, "sliding_window": 9}, "window under decode context parallelism; leave out"),
        ({"group": TWO_RANKS, "alibi_slopes": [1.0] * Q_HEADS}, "ALiBi under decode"),
        ({"group": TWO_RANKS, "attn_type": "encoder_decoder"}, "cross-attention under decode"),
    ],
)
def test_a_layer_is_refused_as_it_is_made(options, message):
    with pytest.raises(pagefill.PagefillError, match=message):
        Vllm("cpu", **options)
