"""The write to a latent cache, in place of the operator that vLLM compiles."""

import torch
from vllm import _custom_ops


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale=False):
    rows, kept = torch.cat([kv_c, k_pe], 1)[: len(slot_mapping)], slot_mapping >= 0
    if kv_cache_dtype == "fp8":
        rows = (rows / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    slots, size = slot_mapping[kept], kv_cache.shape[1]
    kv_cache[slots // size, slots % size] = rows[kept]


_custom_ops.concat_and_cache_mla = concat_and_cache_mla
