"""SGLang's hooks, called in its order with buffers shaped as its are; on a GPU, in graphs."""

from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, Q_HEADS, SIZE, Ragged, on_each_device
from engine_stubs import BF16, PAGE, WIDTH, fill, marked_at_the_windows_edge, recorded
from sglang_stubs import Algorithm, ForwardMode, Sglang, TreeMaskMode


def mask_of(r, rule):
    """`rule(request, position, key)`, as the flat mask of all requests."""
    blocks = [
        rule(request, torch.arange(total - new, total)[:, None], torch.arange(total)).flatten()
        for request, (new, total) in enumerate(r.requests)
    ]
    return torch.cat(blocks).to(r.device)


@on_each_device
@pytest.mark.parametrize(("dtype", "window", "page"), [(BF16, -1, PAGE), (FP8, 20, PAGE), (BF16, 20, 1)])
def test_sglang_extends_then_replays_decodes(device, dtype, window, page):
    engine, sinks = (
        Sglang(device, dtype, window, page_size=page),
        torch.linspace(0, 5, Q_HEADS, device=device),
    )
    r, out = Ragged(device, [(1, 900), (40, 700), (4, 4)]), engine.qkv.new_empty(45, Q_HEADS * SIZE)
    options, step = engine.load(r), engine.step(ForwardMode.EXTEND, 45, _attn_output=out)
    engine.backend.init_forward_metadata_out_graph(step)
    assert engine.forward(step, sinks=sinks).data_ptr() == out.data_ptr()
    r.check(out.view(r.q.shape), **options, sink_logits=sinks)

    engine.load(Ragged(device, [(1, 1)] * 4))
    replay = engine.captured(engine.step(ForwardMode.DECODE, 4))
    for seed, lens in enumerate([[900, 17, 300], [WIDTH * PAGE, 1, 64, 65]]):
        r = Ragged(device, [(1, n) for n in lens], seed=seed)
        options = engine.load(r)
        r.check(replay()[: len(lens)], **options)


@on_each_device
@pytest.mark.parametrize("form", ["wide", "square", "ours"])
def test_sglang_replays_other_trees(device, form):
    """N-gram drafts bring a mask, which on a GPU is as wide as the prefix. EAGLE fills in the backend's."""
    algorithm, size = Algorithm.EAGLE if form == "ours" else Algorithm.NGRAM, 5
    mask_mode = TreeMaskMode.QLEN_ONLY if form == "square" else TreeMaskMode.FULL_MASK
    engine = Sglang(device, spec_algorithm=algorithm, speculative_eagle_topk=2, mask_mode=mask_mode)
    engine.load(Ragged(device, [(size, size + 1)] * 4), size)
    unset = Names(draft_token_num=size, custom_mask=torch.ones(9999, dtype=torch.bool, device=device))
    replay = engine.captured(engine.step(ForwardMode.TARGET_VERIFY, 4 * size, unset))
    for seed, (lens, branching) in enumerate(
        [([900, 17, 300], True), ([70, 6, 64, 65], True), ([33], False)]
    ):
        r, generator = (
            Ragged(device, [(size, n) for n in lens], seed=seed),
            torch.Generator().manual_seed(seed),
        )
        trees = torch.eye(size, dtype=torch.bool).repeat(len(lens), 1, 1)
        for tree in trees:
            for token in range(1, size):
                tree[token] |= tree[
                    int(torch.randint(token, (), generator=generator)) if branching else token - 1
                ]
        blocks = [
            torch.nn.functional.pad(t, (n - size, 0), value=True) for t, n in zip(trees, lens, strict=True)
        ]
        full = torch.cat([block.flatten() for block in blocks]).to(device)
        mask = full if form == "wide" else trees.flatten().to(device)
        if form == "ours":
            fill(mask := engine.backend.verify_mask.buffer, trees.flatten(), True)
        options, drafts = (
            engine.load(r, size),
            Names(draft_token_num=size, custom_mask=mask if branching else None),
        )
        engine.backend.init_forward_metadata_out_graph(
            engine.step(ForwardMode.TARGET_VERIFY, 4 * size, drafts)
        )
        out = replay()
        r.check(out[: len(r.q)], **options, mask=full)
        assert not out[len(r.q) :].any()


@on_each_device
@pytest.mark.parametrize(("branches", "window"), [(1, -1), (1, 20), (3, -1), (3, 20)])
def test_sglang_drafts_each_branch_over_the_prefix(device, branches, window):
    """Token `branch * steps + depth` of a request sees the prefix, and its own branch up to itself."""
    steps, prefixes = 4, [300, 7]
    new = branches * steps
    engine = Sglang(device, window=window, spec_algorithm=Algorithm.EAGLE, is_draft_worker=True)
    r, drafter = (
        Ragged(device, [(new, n + new) for n in prefixes]),
        engine.plugin.DraftBackend(engine.runner, branches, steps),
    )
    engine.load(r, new)
    step = engine.step(ForwardMode.DECODE, 4 * new, seq_lens_cpu=None)

    def draft():
        drafter.init_forward_metadata_in_graph(step)
        slots, qkv = engine.slots[: 4 * new], engine.qkv[: 4 * new]
        outs = [
            engine.attend(
                Names(out_cache_loc=slots[depth::steps], _attn_output=None), qkv[depth::steps], backend
            )
            for depth, backend in enumerate(drafter.attn_backends)
        ]
        return torch.stack([*outs, torch.zeros_like(outs[0])], 1).flatten(0, 1)  # the last step only samples

    def sees(request, position, key):
        branch, depth = (position - prefixes[request]) // steps, (position - prefixes[request]) % steps
        own = ((key - prefixes[request]) // steps == branch) & (key <= position)
        near = (key >= prefixes[request] + depth - window) | (window < 0)
        return (own | ((key < prefixes[request]) & near)) & (depth < steps - 1)

    r.check(recorded(device, draft)()[: len(r.q)], mask=mask_of(r, sees), scale=0.1, roundings=2)


@on_each_device
def test_sglang_chunks(device):
    engine, r = Sglang(device, attention_chunk_size=24), Ragged(device, [(1, 900), (40, 700), (4, 4)])
    options = engine.load(r) | {"mask": mask_of(r, lambda _, p, j: (j <= p) & (j // 24 == p // 24))}
    r.check(engine.forward(engine.step(ForwardMode.EXTEND, 45)), **options)


@on_each_device
@pytest.mark.parametrize("window", [-1, 20])
def test_sglang_images(device, window):
    engine, r = Sglang(device, window=window, model_type="gemma3"), Ragged(device, [(9, 70), (40, 700)])
    image = Names(is_image=lambda: True, offsets=[(100, 123), (650, 673), (676, 699)])  # one is cached

    def sees(request, p, j):
        whole = [(min(span) <= p) & (j <= max(span)) for span in image.offsets if request]
        return sum(whole, j <= p).bool()

    options = engine.load(r) | {"mask": mask_of(r, sees)}
    lens = {"extend_prefix_lens_cpu": [61, 660], "extend_seq_lens_cpu": [9, 40]}
    step = engine.step(ForwardMode.EXTEND, 49, mm_inputs=[None, Names(mm_items=[image])], **lens)
    r.check(engine.forward(step), **options)


@on_each_device
def test_sglang_fp8_queries(device, monkeypatch):
    monkeypatch.setenv("PAGEFILL_FP8_QUERIES", "1")
    engine, r = Sglang(device, FP8, layer={"q_scale_float": 0.5}), Ragged(device, [(1, 90), (40, 70)])
    options = engine.load(r)
    r.q = (r.q / 0.5).to(FP8)
    r.check(engine.forward(engine.step(ForwardMode.EXTEND, 41)), **options, q_scale=0.5)


@on_each_device
@pytest.mark.parametrize("window", [-1, 20])
def test_sglang_idle_ranks_give_finite_rows(device, window):
    """Their made-up request lies on row 0, which is all zeros, and their tree mask is empty."""
    engine = Sglang(device, window=window, spec_algorithm=Algorithm.EAGLE, speculative_eagle_topk=2)
    engine.lens[0] = engine.new[0] = 40
    drafts = Names(draft_token_num=5, custom_mask=torch.ones(0, dtype=torch.bool, device=device))
    for step in (engine.step(ForwardMode.EXTEND, 40), engine.step(ForwardMode.TARGET_VERIFY, 20, drafts)):
        engine.backend.init_forward_metadata_out_graph(step)
        assert not engine.forward(step).any()


def test_sglang_verifies_blocks_of_drafts_with_no_mask():
    engine, r = Sglang("cpu", spec_algorithm=Algorithm.DFLASH_FAMILY), Ragged("cpu", [(5, 70), (5, 9)])
    options = engine.load(r, 5)
    step = engine.step(ForwardMode.TARGET_VERIFY, 20, Names(draft_token_num=5, custom_mask=None))
    r.check(engine.captured(step)()[:10], **options)
    assert engine.backend.forward_metadata.trees is None


def test_sglang_translates_only_the_windows_slots():
    engine, r = Sglang("cpu", window=20), Ragged("cpu", [(1, 3000)])
    options = engine.load(r)
    engine.table[9, :2900] = engine.table[9, 3100:] = 2**30  # which no translation survives
    r.check(engine.captured(engine.step(ForwardMode.DECODE, 4))()[:1], **options)


def test_sglang_may_cut_padding_after_the_metadata_is_made():
    engine, r = Sglang("cpu", window=20), Ragged("cpu", [(9, 70)])
    options, step = engine.load(r), engine.step(ForwardMode.EXTEND, 16)
    engine.backend.init_forward_metadata_in_graph(step)
    step.out_cache_loc = step.out_cache_loc[:9]
    r.check(engine.attend(step), **options)


@pytest.mark.parametrize("window", [-1, 20])
def test_sglang_drafts_that_only_read_bring_no_slots(window):
    engine, r = Sglang("cpu", window=window), Ragged("cpu", [(1, 70), (1, 9)])
    options = engine.load(r)
    engine.forward(engine.step(ForwardMode.DECODE, 4))  # the target writes the keys
    step = engine.step(ForwardMode.DECODE, 4, out_cache_loc=None)
    r.check(engine.forward(step, qkv=engine.qkv[:4], save_kv_cache=False)[:2], **options)


def test_sglang_window_holds_exactly_its_keys():
    engine = Sglang("cpu", window=4095)  # as SGLang's models pass a window of 4096
    engine.load(marked_at_the_windows_edge())
    assert engine.forward(engine.step(ForwardMode.EXTEND, 1))[0, 0, :2].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype_str": "nvfp4"}, "nvfp4.*pass auto"),
        ({"attn_dcp_size": 2}, "context parallelism.*--tp-size"),
        ({"attn_dp_size": 2, "layer": {"tp_k_head_num": 1}}, "data-parallel.*--dp-size"),
        ({"model_type": "gemma3", "chunked_prefill_size": 32}, "an image.*at least 39"),
        ({"attention_chunk_size": 24, "spec_algorithm": Algorithm.NGRAM}, "trees.*topk 1"),
        ({"layer": {"is_cross_attention": True}}, "cross-attention"),
        ({"layer": {"xai_temperature_len": 8}}, "temperature"),
        ({"layer": {"attn_type": Names(value="encoder_only")}}, "bidirectional.*--disable-radix-cache"),
    ],
)
def test_sglang_refuses_at_the_start(settings, message):
    with pytest.raises(pagefill.PagefillError, match=message):
        Sglang("cpu", **settings)


def test_sglang_ignores_nothing_unforeseen():
    engine = Sglang("cpu")
    with pytest.raises(pagefill.PagefillError, match=r"^k_rope "):
        engine.forward(engine.step(ForwardMode.DECODE, 4), k_rope=engine.qkv)
    with pytest.raises(pagefill.PagefillError, match=r"^forward_mode "):
        engine.forward(engine.step(ForwardMode.DLLM_EXTEND, 4))
