"""An MLA layer's calls over each of SGLang's latent caches. tests/engines runs it in SGLang."""

import functools
from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, on_each_device
from engine_stubs import BF16, recorded
from pagefill import reference
from pagefill.engines._sglang import ahead
from pagefill.engines._sglang.latent import Sparse
from pagefill.engines._sglang.layers import scales
from pagefill.engines._sglang.steps import Kind
from sglang_stubs import ForwardMode, LatentPool, RadixAttention, sglang_backend, sglang_settings

HEADS, PAGE = 4, 16
CONFIG = {"num_attention_heads": HEADS, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": "bfloat16"}
CONFIG |= {"qk_nope_head_dim": 128, "v_head_dim": 128}


def started(cache):
    """A backend, and a layer in its two forms. The checkpoint has scales, which SGLang's writes leave out."""
    runner, device = sglang_settings(page_size=PAGE, use_mla_backend=True), cache.device
    runner.model = model = torch.nn.Module()
    form = functools.partial(RadixAttention, device, tp_q_head_num=HEADS)
    model.attn_mqa = form(tp_k_head_num=1, qk_head_dim=576, v_head_dim=512)
    model.attn_mha = form(tp_k_head_num=HEADS, qk_head_dim=192, v_head_dim=128)
    stored = Names(kv=lambda: (cache, cache[..., :512]), view=LatentPool(), owner=True)
    runner.token_to_kv_pool = Names(layer_router=Names(read=lambda _: stored, layer=lambda _: stored))
    runner.req_to_token_pool = Names(req_to_token=torch.arange(192, device=device).int().view(3, 64))
    return sglang_backend(runner).PagefillBackend(runner), model


@on_each_device
@pytest.mark.parametrize(("dtype", "fp8_queries"), [(BF16, "0"), (FP8, "0"), (FP8, "1")])
@pytest.mark.parametrize("joined", [False, True])
def test_replayed_decodes(device, monkeypatch, dtype, fp8_queries, joined):
    monkeypatch.setenv("PAGEFILL_FP8_QUERIES", fp8_queries)
    torch.manual_seed(0)
    with torch.device(device):
        cache, rows, lens = torch.randn(192, 1, 576).to(dtype), torch.tensor([2, 1]), torch.tensor([1, 1])
        q, k = (torch.randn(2, heads, 576).to(FP8).to(BF16) for heads in (HEADS, 1))
    backend, model = started(cache)
    step = Names(forward_mode=ForwardMode.DECODE, bidir_blocks=None, ragged_verify_layout=None)
    vars(step).update(req_pool_indices=rows, seq_lens=lens, out_cache_loc=rows * 64, _attn_output=None)
    absorbed = q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)  # as the model's product lies
    given = (q, k) if joined else (absorbed, k[..., :512])
    rotary = {} if joined else {"q_rope": q[..., 512:], "k_rope": k[..., 512:]}

    def decode():
        backend.init_forward_metadata_in_graph(step)
        return backend.forward_decode(*given, k[..., :512], model.attn_mqa, step, **rotary)

    backend.init_forward_metadata_out_graph(step, in_capture=True)
    replay = recorded(device, decode)
    lens.copy_(torch.tensor([50, 3]))
    step.out_cache_loc.copy_(rows * 64 + lens - 1)
    keys = cache.float().index_copy(0, step.out_cache_loc, k.float()).view(3, 64, 1, 576)
    batch = pagefill.Batch.from_block_table(rows.new_tensor([0, 1, 2]), rows[:, None], lens)
    expected = reference.attention(q.float(), keys, keys[..., :512], batch, scale=0.1).flatten(1)
    assert (replay() - expected).norm() < expected.norm() * (2**-4 if fp8_queries == "1" else 2**-7)
    assert torch.equal(cache.float(), keys.flatten(0, 1))


def sparse(dtype, device="cpu"):
    cache = torch.zeros(64, 1, 656 if dtype == torch.uint8 else 576, dtype=dtype, device=device)
    options = {"causal": True, "scale": 0.1, "window": (-1, -1)} | scales(dtype, None, None, None)
    return Sparse(Kind(), (-1, HEADS, 576), BF16, cache, cache[..., :512], options, topk=24)


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, FP8, torch.uint8])
def test_chosen_slots(device, dtype):
    torch.manual_seed(0)
    with torch.device(device):
        q, k = torch.randn(3, HEADS, 576, dtype=BF16), torch.randn(64, 1, 576, dtype=BF16)
        slots, chosen = torch.arange(64), torch.randint(-9, 64, (3, 24), dtype=torch.int32)
        batch = pagefill.Batch.from_varlen(torch.tensor([0, 3]))
    layer = sparse(dtype, device)
    layer.store(k.split([512, 64], -1), slots)
    out = layer.attend_to(q.split([512, 64], -1), batch, chosen)
    everything = pagefill.Batch.from_token_table(
        slots[:2], slots[None], slots[:1], slots[-1:] + 1, max_kv_tokens=64
    )
    stored = pagefill.gather(layer.views[0], None, everything)[0][:64].float()
    assert (stored - k).norm() <= k.float().norm() * 2**-4 * (dtype != BF16)
    expected = reference.attention(q.float(), stored, stored[..., :512], batch, scale=0.1, key_indices=chosen)
    assert (out - expected.flatten(1)).norm() < expected.norm() * 2**-7


@pytest.mark.parametrize(("name", "dtype"), [("auto", BF16), ("fp8_e4m3", FP8)])
def test_warm_builds_what_the_start_does(tmp_path, monkeypatch, name, dtype):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from engine_builds import builds_of, warmed_for

    backend, _ = started(torch.zeros(192, 1, 576, dtype=dtype))
    flags = f"--page-size {PAGE} --kv-cache-dtype {name}"
    assert builds_of(backend.calls()) == warmed_for("sglang", tmp_path, monkeypatch, CONFIG, flags)
    needed = builds_of(ahead.calls([sparse(torch.uint8 if dtype == FP8 else dtype)], 1))
    assert needed < warmed_for("sglang", tmp_path, monkeypatch, CONFIG | {"index_topk": 24}, flags)
