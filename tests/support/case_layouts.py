"""Lays a pool of pages out in memory as engines do."""

import torch

FLAT = ("slots", "fused_slots")
PAGED = ("paged", "padded", "head_major", "interleaved", "vllm", "latent")
VECTORIZED = ("vectorized", "vectorized_interleaved")
LAYOUTS = FLAT + PAGED + VECTORIZED  # and "packed", which has only one head of 576/512


def arrange(layout, k, v, dtype, poison):
    """`k_cache` and `v_cache` of `dtype`, holding the `[P, S, H, size]` pools. Gaps between hold `poison`."""
    pages, page_size, heads, d = k.shape
    dv, x = v.shape[-1], 16 // dtype.itemsize

    def memory(*shape):
        return torch.full(shape, poison, device=k.device).to(dtype)

    if layout in FLAT:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    elif layout in VECTORIZED:
        k = k.view(pages, page_size, heads, d // x, x).permute(0, 2, 3, 1, 4)
        v = v.view(pages, page_size // x, x, heads, dv).permute(0, 3, 1, 4, 2)

    match layout:
        case "slots" | "paged" | "vectorized":
            k_cache, v_cache = memory(*k.shape), memory(*v.shape)
        case "fused_slots" | "vectorized_interleaved":  # each token or page holds all its K, then all its V
            k_size, v_size = k[0].numel(), v[0].numel()
            k_cache, v_cache = memory(len(k), k_size + v_size).split([k_size, v_size], 1)
            k_cache, v_cache = k_cache.unflatten(1, k.shape[1:]), v_cache.unflatten(1, v.shape[1:])
        case "padded":
            k_cache = memory(pages, page_size + 1, heads + 1, d + 16)[:, :page_size, :heads, :d]
            v_cache = memory(pages, page_size + 3, heads, dv + 32)[:, :page_size, :, :dv]
        case "head_major":
            k_cache, v_cache = (memory(pages, heads, page_size, size).transpose(1, 2) for size in (d, dv))
        case "interleaved":
            both = memory(pages, 2, page_size, heads, max(d, dv))
            k_cache, v_cache = both[:, 0, ..., :d], both[:, 1, ..., :dv]
        case "vllm":
            k_cache, v_cache = memory(pages, heads, page_size, d + dv).transpose(1, 2).split([d, dv], -1)
        case "latent":
            k_cache = k.to(dtype)
            return k_cache, k_cache[..., :dv]
    return k_cache.copy_(k), v_cache.copy_(v)


def pack(k, generator):
    """`[P, S, 1, 576]` as DeepSeek V3.2's bytes. Scales are powers of two, so bf16 holds the real values."""
    scales = 2.0 ** torch.randint(-5, 0, (*k.shape[:3], 4), generator=generator).to(k.device)
    scales = torch.where(k[..., :4].isnan(), torch.nan, scales)
    values = (k[..., :512] / scales.repeat_interleave(128, -1)).to(torch.float8_e4m3fn)
    return torch.cat([x.view(torch.uint8) for x in (values, scales, k[..., 512:].bfloat16())], -1)


def unpacked(cache):
    """The real values, in fp32."""
    values, scales, rest = cache.split([512, 16, 128], -1)
    scaled = values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([scaled, rest.view(torch.bfloat16)], -1)
