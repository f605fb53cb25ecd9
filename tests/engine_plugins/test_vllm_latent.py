"""An MLA layer's call over each of vLLM's latent caches. tests/engines runs it in vLLM."""

import itertools
import json
from types import SimpleNamespace as Names

import pytest
import torch

import pagefill
from compat_support import FP8, on_each_device
from pagefill import reference
from pagefill.cli import main, warm
from pagefill.engines._vllm.latent import PACKED, Latent, joined_keys

BF16 = torch.bfloat16


@on_each_device
@pytest.mark.parametrize(("nope", "rotary", "offset"), [(128, 64, 512), (128, 64, 3), (20, 8, 0)])
def test_joined_keys_keep_every_bit(device, nope, rotary, offset):
    def draw(*shape):
        return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)

    projected, rotated = draw(37, 5, 2 * nope)[..., :nope], draw(37, 1, offset + rotary)[..., offset:]
    found = joined_keys(projected.view(BF16), rotated.view(BF16))
    assert found.dtype == BF16 and found.is_contiguous()
    assert torch.equal(found.view(torch.int16), torch.cat([projected, rotated.expand(-1, 5, -1)], -1))


@on_each_device
@pytest.mark.parametrize("topk", [0, 24])
@pytest.mark.parametrize(("name", "q_dtype"), [("auto", BF16), ("fp8", BF16), ("fp8", FP8), (PACKED, BF16)])
def test_each_cache(device, name, q_dtype, topk):
    torch.manual_seed(0)
    kind = Latent(4, 512, 64, (192, 128), BF16, name, FP8, 16, topk, invariant=False)
    row, stored = {"auto": (576, BF16), "fp8": (576, FP8), PACKED: (656, torch.uint8)}[name]
    with torch.device(device):
        scales = Names(_q_scale=torch.tensor(0.25), _k_scale=torch.tensor(0.5))
        cache, q = torch.zeros(4, 16, row, dtype=stored), torch.randn(3, 4, 576).to(q_dtype)
        new, k_scale = torch.randn(64, 1, 576, dtype=BF16), 0.5 if name == "fp8" else None
        chosen = {"key_indices": torch.randint(-9, 64, (3, topk), dtype=torch.int32)} if topk else {}
    pages = kind.views(cache)[0]
    pagefill.write_kv(new, None, pages, None, range(64), k_scale=k_scale)
    batch = pagefill.Batch.from_block_table([0, 1, 3], [[2, 0], [3, 1]], [20, 32], max_kv_tokens=64)
    views = kind.views(cache.flatten(0, 1) if topk else cache)
    given = q if q_dtype == FP8 else q.split([512, 64], -1)
    out = kind.attend(
        given, *views, pagefill.Batch.from_varlen([0, 3]) if topk else batch, scales, scale=0.1, **chosen
    )

    everything = pagefill.Batch.from_block_table([0, 1], [range(4)], [64], max_kv_tokens=64)
    k = pagefill.gather(pages, None, everything)[0][:64].float().view(4, 16, 1, 576) * (k_scale or 1)
    q = q.float() * (0.25 if q_dtype == FP8 else 1)
    expected = reference.attention(q, k, k[..., :512], batch, scale=0.1, **chosen)
    assert out.dtype == BF16
    assert (out - expected).norm() < expected.norm() * (2**-4 if q_dtype == FP8 else 2**-7)


@pytest.mark.parametrize(("topk", "cache"), [(None, "fp8"), (2048, PACKED)])
def test_warm_builds_both_forms(tmp_path, monkeypatch, topk, cache):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    config = {"num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": topk}
    (tmp_path / "config.json").write_text(json.dumps(config | {"qk_nope_head_dim": 128, "v_head_dim": 128}))
    jobs = []
    monkeypatch.setattr(warm, "make_all", lambda found, threads: jobs.extend(found) or [])
    line = f"warm --engine vllm --chip sm_90 --config {tmp_path} --tp 8 --kv-cache-dtype {cache}"
    assert main(line.split()) == 0
    keys = [job.name for job in jobs if job.is_attention]
    latent = [key for key in keys if "head=576/512 group=16" in key]
    assert latent and all(("key_indices" in key) == bool(topk) for key in latent)
    projected = sorted(("not_causal" in key, "/float32" in key) for key in keys if "head=192/128" in key)
    assert projected == sorted(itertools.product([False, True], {False, not topk}))
    assert any("merge" in job.name for job in jobs) == (not topk)
