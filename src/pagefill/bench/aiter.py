"""AITER's paged prefill as a contender. It follows AITER's source and tests, and has not been run."""

from functools import partial

import torch

from pagefill.bench.contender import NotApplicableError, Run, decline
from pagefill.bench.inputs import FP8_SCALE, Inputs, vectorized
from pagefill.bench.setups import is_fp8
from pagefill.spec.cache import VECTOR_BYTES

_SPARE_ENTRIES = 128
"""Its kernels read past the end of a page list."""


def batch_prefill(inputs: Inputs, layout: str) -> Run:
    """The call that `compat.aiter` mirrors, with a page list. A vectorized cache is copied untimed."""
    decline(inputs, "16-bit queries over FP8", "a latent cache", "chunks")
    setup, caches = inputs.setup, (inputs.k, inputs.v)
    if layout == "vectorized":
        if setup.page_size * setup.kv_dtype.itemsize % VECTOR_BYTES:
            raise NotApplicableError(f"a page is not made of whole {VECTOR_BYTES}-byte vectors")
        caches = vectorized(*caches)
    from aiter import mha_batch_prefill_func

    descale = torch.full((1,), FP8_SCALE, device=inputs.q.device) if is_fp8(setup.q_dtype) else None
    return partial(
        mha_batch_prefill_func,
        inputs.q,
        *caches,
        inputs.cu_seqlens_q,
        inputs.kv_indptr,
        torch.nn.functional.pad(inputs.page_indices, (0, _SPARE_ENTRIES)),
        **inputs.longest,
        kv_last_page_lens=inputs.last_page_lens,
        causal=setup.causal,
        window_size=inputs.window,
        logits_soft_cap=setup.softcap or 0.0,
        alibi_slopes=inputs.options.get("alibi_slopes"),
        sink_ptr=inputs.options.get("sink_logits"),
        out=inputs.blank_output(),
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale),
    )
