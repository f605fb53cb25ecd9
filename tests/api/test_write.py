"""`write_kv` and `vectorized_view`."""

import pytest
import torch

import pagefill
from api_support import assert_same, by_slot, everywhere, running
from case_layouts import FLAT, LAYOUTS, arrange
from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, FP32
from pagefill import PagefillError

SLOTS = [37, -1, 0, 47, 16, -7, 17]
TOKENS, USED = [0, 2, 3, 4, 6], [37, 0, 47, 16, 17]


def caches(layout, dtype, device):
    ones = torch.ones(3, 16, 2, 48, device=device)
    return arrange(layout, ones, ones[..., :24], dtype, 1.0)


def new_tokens(device, dtype=BF16):
    """Slices of one fused tensor, with more tokens than slots."""
    fused = torch.randn(9, 2, 80, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return fused[..., :48], fused[..., 56:]


def stored(real, dtype):
    largest = torch.finfo(dtype).max
    return real.cpu().clamp(-largest, largest).to(dtype)


def assert_holds(cache_pair, values, dtype):
    for found, value in zip(by_slot(*cache_pair), values, strict=True):
        wanted = torch.ones(found.shape)
        wanted[USED] = value.float().cpu()[TOKENS]
        assert_same(found, stored(wanted, dtype))


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(where, layout):
    with running(where) as device:
        (k, v), (k_cache, v_cache) = new_tokens(device), caches(layout, BF16, device)
        slots = torch.tensor(SLOTS, device=device).repeat_interleave(2)[::2]
        if layout == "latent":
            pagefill.write_kv(k, None, k_cache, None, slots)
        else:
            pagefill.write_kv(k, v, k_cache, v_cache, slots)
    assert_holds((k_cache, v_cache), (k, k[..., :24] if layout == "latent" else v), BF16)


@everywhere
@pytest.mark.parametrize("dtype", [E4M3, E4M3_UZ, E5M2, FP16, BF16, FP32])
def test_rounding_and_saturation_of_every_16_bit_number(where, dtype):
    source = dtype if dtype.itemsize > 1 else FP16
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = bits.view(FP16 if source == FP32 else source).to(source).view(64, 1, 1024)
    if where == "interpreter" and source == BF16:  # it reads subnormal bf16 as zero
        values = values.where(~(values.abs() < torch.finfo(BF16).tiny), 0)
    with running(where) as device:
        cache = torch.zeros(64, 1, 1024, device=device).to(dtype)
        pagefill.write_kv(values.to(device), None, cache, None, list(range(64)), k_scale=0.75)
    assert_same(cache, stored(values.float() / 0.75, dtype))


@everywhere
def test_equal_dtypes_are_copied_bit_for_bit(where):
    values = torch.arange(256, dtype=torch.uint8).view(2, 1, 128)
    with running(where) as device:
        cache = torch.zeros(2, 1, 128, dtype=torch.uint8, device=device)
        pagefill.write_kv(values.to(device).view(E5M2), None, cache.view(E5M2), None, [0, 1])
    assert cache.cpu().equal(values)


@everywhere
@pytest.mark.parametrize("shape", [(), (2,), (3, 1, 2), (3, 16, 1)], ids=str)
def test_given_scales(where, shape):
    scale = 0.002 + torch.rand(shape, generator=torch.Generator().manual_seed(1)) / 100
    with running(where) as device:
        (k, v), pair = new_tokens(device), caches("vectorized", E4M3, device)
        pagefill.write_kv(k, v, *pair, SLOTS, k_scale=scale.to(device))
    by_token = scale.expand(3, 16, 2).flatten(0, 1)[SLOTS]
    assert_holds(pair, (k[:7].cpu().float() / by_token[..., None], v), E4M3)


@everywhere
@pytest.mark.parametrize("layout", ["slots", "vectorized"])
def test_computed_scales(where, layout):
    with running(where) as device:
        (k, v), pair = new_tokens(device, FP32), caches(layout, E4M3, device)
        k[0, 0], k[2, 1, 5], k[3, 0, 1] = 0, torch.inf, torch.nan
        scales = torch.full((2, *((48, 1) if layout in FLAT else (3, 16)), 2), 5.0, device=device)
        pagefill.write_kv(k, v, *pair, SLOTS, k_scale=scales[0], v_scale=scales[1], compute_scales=True)
    scaled = []
    for scale, new in zip(scales.cpu().flatten(1, 2), (k[:7].cpu(), v[:7].cpu()), strict=True):
        by_token = (new.where(new.isfinite(), 0).abs().amax(-1) / 448).clamp(min=2.0**-64)
        assert_same(scale, torch.full((48, 2), 5.0).index_put((torch.tensor(USED),), by_token[TOKENS]))
        scaled.append(new / by_token[..., None])
    assert_holds(pair, scaled, E4M3)


def test_a_slot_past_the_pool_raises_before_anything_is_written():
    (k, v), pair = new_tokens("cpu"), caches("paged", BF16, "cpu")
    with pytest.raises(PagefillError, match=r"slots\[2\] is 48"):
        pagefill.write_kv(k, v, *pair, [0, 1, 48])
    assert all((cache == 1).all() for cache in pair)


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_kernel_skips_a_slot_past_the_pool(where, monkeypatch):
    monkeypatch.setattr("pagefill.runtime.write._check_slots", lambda *arguments: None)
    with running(where) as device:
        memory, k = torch.zeros(8, 1, 8, device=device), torch.ones(4, 1, 8, device=device)
        pagefill.write_kv(k, None, memory[2:6], None, torch.tensor([4, 2**32, 1, -2], device=device))
    assert memory.sum((1, 2)).tolist() == [0, 0, 0, 8, 0, 0, 0, 0]


def test_the_check_switch_reads_slots_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CHECK", "1")
    with pytest.raises(PagefillError, match=r"slots\[1\] is 48"):
        pagefill.write_kv(*new_tokens(gpu), *caches("paged", BF16, gpu), torch.tensor([0, 48], device=gpu))


@everywhere
@pytest.mark.parametrize("slots", [[], [-1, -1]])
def test_nothing_to_write(where, slots):
    with running(where) as device:
        pair = caches("paged", BF16, device)
        pagefill.write_kv(*new_tokens(device), *pair, slots)
    assert all((cache == 1).all() for cache in pair)


def test_vectorized_view_shares_the_bytes():
    typed = torch.ones(3, 16, 2, 48, dtype=BF16), torch.ones(3, 16, 2, 24, dtype=BF16)
    (k, v), views = new_tokens("cpu"), pagefill.vectorized_view(*typed)
    assert [view.shape for view in views] == [(3, 2, 6, 16, 8), (3, 2, 2, 24, 8)]
    pagefill.write_kv(k, v, *views, SLOTS)
    assert_holds([cache.view(view.shape) for cache, view in zip(typed, views, strict=True)], (k, v), BF16)
