"""vLLM's hooks, called in its order with buffers shaped as its are; on a GPU, in graphs."""

from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, HEADS, Q_HEADS, SIZE, Ragged, on_each_device
from engine_stubs import BF16, PAGE, PAGES, WIDTH, cached, fill, marked_at_the_windows_edge, recorded
from vllm_stubs import CommonAttentionMetadata, vllm_backend


class Vllm:
    """A layer and the runner's fixed buffers, padded to 8 requests and 64 tokens."""

    def __init__(self, device, layout="NHD", dtype=BF16, **options):
        self.device, self.dtype, module = device, dtype, vllm_backend(layout == "shuffled")
        self.builder = module.PagefillBuilder()
        with torch.device(device):
            self.impl = module.PagefillImpl(
                Q_HEADS, SIZE, 0.1, HEADS, kv_cache_dtype="fp8" if dtype == FP8 else "auto", **options
            )
            self.layer = Names(_k_scale=torch.tensor(0.25), _v_scale=torch.tensor(0.5))
            self.qkv, self.out = (
                torch.zeros(64, Q_HEADS + 2 * HEADS, SIZE, dtype=BF16),
                torch.zeros(64, Q_HEADS, SIZE, dtype=BF16),
            )
            self.starts, self.lens, self.table = (
                torch.zeros(n, dtype=torch.int32) for n in (9, 8, (8, WIDTH))
            )
            self.slots = torch.full((64,), -1)
            stored = torch.uint8 if dtype == FP8 else dtype
            if layout == "shuffled":
                self.cache = torch.zeros(2, PAGES, PAGE, HEADS * SIZE, dtype=stored).transpose(0, 1)
                self.halves = pagefill.vectorized_view(
                    *self.cache.view(dtype).unflatten(3, (HEADS, SIZE)).unbind(1)
                )
            else:
                self.cache = torch.zeros(PAGES, PAGE, HEADS, 2 * SIZE, dtype=stored).transpose(1, 2)
                self.cache = self.cache.contiguous() if layout == "HND" else self.cache
                self.halves = self.cache.view(dtype).transpose(1, 2).split(SIZE, -1)

    def common(self):
        return CommonAttentionMetadata(self.starts, self.lens, self.table, 64, self.lens.cpu())

    def load(self, r):
        k, v, slots, scales = cached(r, self.dtype)
        old = r.k_cache.flatten(0, 1), r.v_cache.flatten(0, 1)
        pagefill.write_kv(*old, *self.halves, torch.arange(len(old[0]), device=self.device))
        fill(self.qkv, torch.cat([r.q, k, v], 1), 0)
        for buffer, values, rest in (
            (self.starts, r.cu_q, len(r.q)),
            (self.lens, r.lens, 0),
            (self.table, r.table, 0),
            (self.slots, slots, -1),
        ):
            fill(buffer, values, rest)
        return scales | {"scale": 0.1, "causal": True}

    def forward(self, metadata):
        q, k, v = self.qkv.split([Q_HEADS, HEADS, HEADS], 1)
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, self.slots)
        return self.impl.forward(self.layer, q, k, v, self.cache, metadata, self.out)


@on_each_device
@pytest.mark.parametrize(
    ("layout", "dtype"), [("NHD", BF16), ("HND", FP8), ("shuffled", BF16), ("shuffled", FP8)]
)
def test_vllm_replays_other_batches(device, layout, dtype):
    engine = Vllm(device, layout, dtype)
    engine.load(Ragged(device, [(8, 8)] * 8))
    common = engine.common()
    metadata = engine.builder.build_for_cudagraph_capture(common)
    # A CPU's batch keeps its plan, which a graph makes anew at each replay.
    replay = recorded(
        device,
        lambda: engine.forward(
            engine.builder.build_for_cudagraph_capture(common) if device == "cpu" else metadata
        ),
    )
    for seed, requests in enumerate([[(1, 900), (40, 700), (4, 33)], [(1, 300)] * 8, [(64, 2000)]]):
        r = Ragged(device, requests, seed=seed)
        options = engine.load(r)
        engine.builder.build(0, engine.common())
        r.check(replay()[: len(r.q)], **options)


@on_each_device
def test_vllm_options(device):
    sinks, slopes = torch.linspace(0, 5, Q_HEADS).to(device, BF16), torch.linspace(0.01, 0.1, Q_HEADS)
    engine = Vllm(device, sliding_window=20, sinks=sinks, logits_soft_cap=2.0, alibi_slopes=slopes.tolist())
    theirs = {
        "window": (19, 19),
        "sink_logits": sinks.float(),
        "softcap": 2.0,
        "alibi_slopes": slopes.to(device),
    }
    for causal in (True, False):
        r = Ragged(device, [(1, 90), (40, 70)])
        options = engine.load(r) | theirs | {"causal": causal}
        r.check(
            engine.forward(engine.builder.build(0, engine.common().replace(causal=causal)))[:41], **options
        )


def test_vllm_window_holds_exactly_its_keys():
    engine = Vllm("cpu", sliding_window=4096)
    engine.load(marked_at_the_windows_edge())
    assert engine.forward(engine.builder.build(0, engine.common()))[0, 0, :2].tolist() == [1, 0]


def test_vllm_refusals():
    for name, value in {"chunk_lookback": 1, "attn_type": "encoder", "use_alibi_sqrt": True}.items():
        with pytest.raises(pagefill.PagefillError, match=f"^{name} "):
            Vllm("cpu", **{name: value})
    engine = Vllm("cpu")
    for name, value in {"causal": torch.ones(8), "mm_req_doc_ranges": {0: [(1, 5)]}}.items():
        with pytest.raises(pagefill.PagefillError, match=f"^{name} "):
            engine.builder.build(0, engine.common().replace(**{name: value}))
