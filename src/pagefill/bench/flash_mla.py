"""DeepSeek's FlashMLA as a peer, in vLLM's build: dense decode, sparse prefill and sparse FP8 decode."""

from functools import partial

from torch.nn import functional

from pagefill.bench.contender import MODELS_OPTIONS, NotApplicableError, Planned, Run, decline
from pagefill.bench.inputs import Inputs

_HEADS_A_TILE = 64


def flash_mla(inputs: Inputs, padded: bool = False) -> Run | Planned:
    """It takes q whole. Joining q's parts, and padding its heads to a tile's, are not timed.

    Sparse prefill also has a kernel for few heads, which `padded` avoids. Sparse decode has none.
    """
    setup, q = inputs.setup, inputs.q
    heads, scale = setup.q_heads, setup.head_size**-0.5
    sparse_prefill = setup.top_k and not setup.packed
    if not setup.latent or (setup.kv_heads, setup.value_size) != (1, 512):
        raise NotApplicableError("it needs a latent cache")
    if padded and not (sparse_prefill and heads % _HEADS_A_TILE):
        raise NotApplicableError("it differs only for sparse prefill with few heads")
    decline(inputs, *MODELS_OPTIONS, "an FP8 cache", "a window")
    from vllm.third_party.flashmla import flash_mla_interface as mla

    if padded or setup.packed:
        q = functional.pad(q, (0, 0, 0, -heads % _HEADS_A_TILE))
    if sparse_prefill:
        attend = partial(mla.flash_mla_sparse_fwd, q, inputs.k.flatten(0, 1), inputs.key_indices[:, None])
        return lambda: attend(scale)[0][:, :heads]

    if len({new for new, _ in setup.requests}) > 1:
        raise NotApplicableError("its decode needs as many new tokens in every request")
    by_request = len(setup.requests), -1
    attend = partial(mla.flash_mla_with_kvcache, q.unflatten(0, by_request), softmax_scale=scale)
    if setup.packed:
        indices = inputs.key_indices.unflatten(0, by_request)
        attend = partial(attend, inputs.packed, None, None, is_fp8_kvcache=True, indices=indices)
    else:
        attend = partial(attend, inputs.k, inputs.block_table, inputs.kv_lens, causal=True)
    # The metadata starts empty, and a step's first layer fills it.
    return Planned(
        lambda metadata: attend(setup.value_size, metadata)[0].flatten(0, 1)[:, :heads],
        lambda: mla.get_mla_metadata()[0],
    )
