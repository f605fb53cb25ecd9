"""pagefill as a contender."""

from collections.abc import Callable
from functools import partial

import torch

import pagefill
from pagefill.bench.contender import Planned
from pagefill.bench.inputs import Inputs


def prepare(inputs: Inputs, backend: str, path: str, share_prefixes: bool = True, **choices: bool) -> Planned:
    """A step makes a new batch, which its first layer plans."""
    attend = partial(
        pagefill.attention, inputs.queries, *inputs.caches, out=inputs.blank_output(), **inputs.options
    )
    run = partial(attend, backend=backend, path=path, **choices)
    return Planned(run, partial(inputs.batch, share_prefixes))


def writer(inputs: Inputs) -> Callable[[], None]:
    """A layer's `write_kv`, which overwrites the new tokens' keys and values."""
    setup, (k_cache, v_cache) = inputs.setup, inputs.caches
    k, v = (
        torch.ones(setup.new_tokens, setup.kv_heads, size, dtype=setup.out_dtype, device=inputs.q.device)
        for size in (setup.head_size, setup.value_size)
    )
    scale = inputs.options.get("k_scale")  # and V's
    write = partial(pagefill.write_kv, slots=inputs.new_slots(), k_scale=scale)
    if setup.latent:
        return partial(write, k, None, k_cache, None)
    return partial(write, k, v, k_cache, v_cache, v_scale=scale)
