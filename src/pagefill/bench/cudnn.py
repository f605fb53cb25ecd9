"""The peer that needs only PyTorch: copy the pages end to end, then call cuDNN's dense attention.

PyTorch gives cuDNN a causal mask aligned to the top left, which is right only where all keys are new. So the
prefix is attended with no mask and the new keys with that one, and the two are merged by their lse.
"""

import torch

from pagefill.bench.contender import MODELS_OPTIONS, NotApplicableError, Run, decline
from pagefill.bench.inputs import Inputs
from pagefill.bench.setups import is_fp8


def gather_then_cudnn(inputs: Inputs) -> Run:
    """The copy, any widening of FP8, and the merge are all timed."""
    decline(inputs, *MODELS_OPTIONS, "a window", "a latent cache")
    setup, options = inputs.setup, inputs.options
    (new, total), count = setup.requests[0], len(setup.requests)
    prefix = total - new
    if len(set(setup.requests)) > 1:
        # PyTorch builds a cuDNN plan for each dense shape, and does not keep those of ragged batches.
        raise NotApplicableError("it is raced only where all requests have the same lengths")
    if 1 in (new, prefix):
        raise NotApplicableError("it is not raced with a single query or key")
    pages, dtype = inputs.page_indices.long(), setup.out_dtype
    scale = setup.head_size**-0.5 * options.get("q_scale", 1) * options.get("k_scale", 1)

    def dense(cache: torch.Tensor) -> torch.Tensor:
        stored = cache.view(torch.uint8) if is_fp8(cache.dtype) else cache
        copy = stored.index_select(0, pages).view(cache.dtype).to(dtype)
        return copy.view(count, -1, *cache.shape[2:]).transpose(1, 2)

    def run() -> torch.Tensor:
        q = inputs.q.to(dtype).unflatten(0, (count, new)).transpose(1, 2)
        k, v = dense(inputs.k), dense(inputs.v)
        out, lse = attend(q, k[:, :, prefix:total], v[:, :, prefix:total], True, scale, prefix > 0)
        if prefix:
            earlier, earlier_lse = attend(q, k[:, :, :prefix], v[:, :, :prefix], False, scale, True)
            # From the prefix's side, where the weight is mostly small and so loses least to rounding.
            weight = torch.sigmoid(lse - earlier_lse).view(*out.shape[:3], 1)
            out = earlier.lerp_(out, weight.to(dtype))
        if "v_scale" in options:
            out.mul_(options["v_scale"])
        return out.transpose(1, 2).flatten(0, 1)

    return run


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operator behind `scaled_dot_product_attention`, which itself keeps lse back."""
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse, *_ = operator(q, k, v, None, with_lse, is_causal=causal, scale=scale)
    return out, lse
