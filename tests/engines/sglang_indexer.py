"""Stands in for SGLang's indexer, which has kernels only for GPUs. It reads the same metadata."""

import torch

from vllm_latent import chosen_keys


def choose(_forward, _indexer, forward_batch, layer_id, **_):
    from sglang.srt.model_executor.forward_context import get_attn_backend

    metadata = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
    keys, table = chosen_keys(metadata.get_seqlens_expanded() - 1), metadata.get_page_table_1()
    if forward_batch.forward_mode.is_extend_without_speculative():
        table = table[metadata.get_token_to_batch_idx()]
    return torch.where(keys < 0, -1, table.gather(1, keys.clamp(min=0).long())).int()


def lengths_by_token(_expand, new, lens, _tokens, _most):
    return torch.cat([torch.arange(n - m, n) + 1 for m, n in zip(new, lens, strict=True)]).int()


def stand_in():
    from sglang.srt.arg_groups import model_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    torch.cuda.get_device_capability = lambda *_: (9, 0)  # which SGLang asks for any sparse model
    # It would round the cache of this fp32 model to bf16.
    model_hook._dsa_kv_cache_dtype_default = lambda _: {}
    indexer = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"
    HookRegistry.register(f"{indexer}.forward_native", choose, HookType.AROUND)
    expand = "sglang.srt.layers.attention.dsa_backend.seqlens_expand_triton"
    HookRegistry.register(expand, lengths_by_token, HookType.AROUND)
