"""SGLang's hooks, called in its order with buffers shaped as its are; on a GPU, in graphs."""

from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, HEADS, Q_HEADS, SIZE, Ragged, on_each_device
from engine_stubs import BF16, PAGE, PAGES, SCALES, WIDTH, cached, fill, marked_at_the_windows_edge, recorded
from sglang_stubs import ForwardMode, TreeMaskMode, sglang_backend


class Sglang:
    """A layer, its pools and the graph runner's fixed buffers. A window's pool has the pages in reverse."""

    def __init__(self, device, dtype=BF16, window=-1, mask_mode=TreeMaskMode.FULL_MASK, **changes):
        self.device, self.dtype, self.windowed = device, dtype, window >= 0
        with torch.device(device):
            self.pool = torch.zeros(2, PAGES * PAGE, HEADS, SIZE, dtype=dtype)
            self.table = torch.zeros(10, WIDTH * PAGE, dtype=torch.int32)
            self.to_window = torch.arange(PAGES * PAGE).view(PAGES, PAGE).flip(0).flatten()
            self.qkv = torch.zeros(64, Q_HEADS + 2 * HEADS, SIZE, dtype=BF16)
            self.rows, self.lens, self.new, self.slots = (
                torch.zeros(n, dtype=torch.int64) for n in (4, 4, 4, 64)
            )
        scales = {name: torch.tensor(scale, device=device) for name, scale in SCALES.items()}
        scales |= {f"{name}_float": scale for name, scale in SCALES.items()}
        self.layer = Names(
            layer_id=0, tp_q_head_num=Q_HEADS, qk_head_dim=SIZE, scaling=0.1, logit_cap=0.0, **scales
        )
        vars(self.layer).update(sliding_window_size=window, is_cross_attention=False, xai_temperature_len=-1)
        vars(self.layer).update(
            window_anchor_at_start=False, out_dtype=None, attn_type=Names(value="decoder")
        )
        vars(self.layer).update({"pos_encoding_mode": "NONE", "logit_capping_method": "tanh"} | changes)
        pool = Names(kv=self.pool.unbind, store=self.store, owner=not self.windowed)
        runner = Names(
            use_mla_backend=False, attention_chunk_size=None, kv_cache_dtype_str="auto", page_size=PAGE
        )
        runner.runner_ids = Names(is_translating=False, ids_in=lambda _, ids: self.to_window[ids])
        runner.req_to_token_pool = Names(req_to_token=self.table)
        runner.token_to_kv_pool = Names(
            layer_router=Names(read=lambda _: pool, routes_to=lambda _: self.windowed)
        )
        self.backend = sglang_backend(mask_mode).PagefillBackend(runner)

    def store(self, layer, slots, k, v, k_scale=None, v_scale=None):
        where = slots.window if self.windowed else slots.loc
        pagefill.write_kv(k, v, *self.pool, where, k_scale=k_scale, v_scale=v_scale)

    def load(self, r, drafts=0):
        k, v, slots, scales = cached(r, self.dtype)
        old = r.k_cache.flatten(0, 1), r.v_cache.flatten(0, 1)
        places = torch.arange(len(old[0]), device=self.device) + PAGE  # page 0 takes the padding's writes
        pagefill.write_kv(*old, *self.pool, self.to_window[places] if self.windowed else places)
        rows = 9 - torch.arange(len(r.new), device=self.device)
        for row, own in zip(rows, r.slots, strict=True):
            self.table[row, : len(own)] = own + PAGE
        fill(self.qkv, torch.cat([r.q, k, v], 1), 0)
        fill(self.lens, r.lens - drafts, self.backend.get_cuda_graph_seq_len_fill_value())
        for buffer, values in ((self.rows, rows), (self.new, r.cu_q.diff()), (self.slots, slots + PAGE)):
            fill(buffer, values, 0)
        return scales | {"scale": 0.1, "causal": True, "window": (self.layer.sliding_window_size, -1)}

    def step(self, mode, tokens, spec_info=None):
        step = Names(forward_mode=mode, spec_info=spec_info, ragged_verify_layout=None, bidir_blocks=None)
        vars(step).update(req_pool_indices=self.rows, seq_lens=self.lens, seq_lens_cpu=self.lens.cpu())
        vars(step).update(extend_seq_lens=self.new, out_cache_loc=self.slots[:tokens])
        return step

    def forward(self, step, **keywords):
        self.backend.init_forward_metadata_in_graph(step)
        q, k, v = self.qkv[: len(step.out_cache_loc)].split([Q_HEADS, HEADS, HEADS], 1)
        return self.backend.forward_extend(q.flatten(1), k, v, self.layer, step, **keywords).view(q.shape)

    def captured(self, step):
        self.backend.init_cuda_graph_state(4, 64)
        self.backend.init_forward_metadata_out_graph(step, in_capture=True)
        return recorded(self.device, lambda: self.forward(step))


@on_each_device
@pytest.mark.parametrize(("dtype", "window"), [(BF16, -1), (FP8, 20)])
def test_sglang_extends_then_replays_decodes(device, dtype, window):
    engine, sinks = Sglang(device, dtype, window), torch.linspace(0, 5, Q_HEADS, device=device)
    r = Ragged(device, [(1, 900), (40, 700), (4, 4)])
    options, step = engine.load(r), engine.step(ForwardMode.EXTEND, 45)
    engine.backend.init_forward_metadata_out_graph(step)
    r.check(engine.forward(step, sinks=sinks), **options, sink_logits=sinks)

    engine.load(Ragged(device, [(1, 1)] * 4))
    replay = engine.captured(engine.step(ForwardMode.DECODE, 4))
    for seed, lens in enumerate([[900, 17, 300], [1200, 1, 64, 65]]):
        r = Ragged(device, [(1, n) for n in lens], seed=seed)
        options = engine.load(r)
        engine.backend.init_forward_metadata_out_graph(engine.step(ForwardMode.DECODE, 4))
        r.check(replay()[: len(lens)], **options)


@on_each_device
@pytest.mark.parametrize("mask_mode", TreeMaskMode)
def test_sglang_replays_other_trees(device, mask_mode):
    engine, size = Sglang(device, mask_mode=mask_mode), 5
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
        mask = full if mask_mode == TreeMaskMode.FULL_MASK else trees.flatten().to(device)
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


def test_sglang_may_cut_padding_after_the_metadata_is_made():
    engine, r = Sglang("cpu", window=20), Ragged("cpu", [(9, 70)])
    options, step = engine.load(r), engine.step(ForwardMode.EXTEND, 16)
    engine.backend.init_forward_metadata_in_graph(step)
    step.out_cache_loc = step.out_cache_loc[:9]
    q, k, v = engine.qkv[:9].split([Q_HEADS, HEADS, HEADS], 1)
    r.check(engine.backend.forward_extend(q, k, v, engine.layer, step).view(q.shape), **options)


def test_sglang_window_holds_exactly_its_keys():
    engine = Sglang("cpu", window=4095)  # as SGLang's models pass a window of 4096
    engine.load(marked_at_the_windows_edge())
    assert engine.forward(engine.step(ForwardMode.EXTEND, 1))[0, 0, :2].tolist() == [1, 0]


def test_sglang_refusals():
    for name, value in {
        "is_cross_attention": True,
        "xai_temperature_len": 8,
        "attn_type": Names(value="decoder_bidirectional"),
    }.items():
        engine = Sglang("cpu", **{name: value})
        with pytest.raises(pagefill.PagefillError, match=f"^{name} "):
            engine.forward(engine.step(ForwardMode.DECODE, 4))
    engine = Sglang("cpu")
    with pytest.raises(pagefill.PagefillError, match=r"^k_rope "):
        engine.forward(engine.step(ForwardMode.DECODE, 4), k_rope=engine.qkv)
    with pytest.raises(pagefill.PagefillError, match=r"^forward_mode "):
        engine.forward(engine.step(ForwardMode.DLLM_EXTEND, 4))
