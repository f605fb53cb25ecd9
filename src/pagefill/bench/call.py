"""pagefill as a contender."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pagefill
from pagefill.bench.contender import Planned
from pagefill.bench.inputs import Inputs


def prepare(inputs: Inputs, backend: str, path: str, invariant: bool = False) -> Planned:
    """A step makes a new batch, which its first layer plans."""
    attend = partial(
        pagefill.attention, inputs.q, *inputs.caches, out=inputs.blank_output(), **inputs.options
    )
    return Planned(partial(attend, backend=backend, path=path, invariant=invariant), inputs.batch)


def writer(inputs: Inputs) -> Callable[[], None]:
    """A layer's `write_kv`, which overwrites the new tokens' keys and values."""
    setup, (k_cache, v_cache) = inputs.setup, inputs.caches
    k, v = (
        torch.ones(setup.new_tokens, setup.kv_heads, size, dtype=setup.out_dtype, device=inputs.q.device)
        for size in (setup.head_size, setup.value_size)
    )
    operands: tuple[Any, ...] = (k, None, k_cache, None) if setup.latent else (k, v, k_cache, v_cache)
    names = ["k_scale"] if setup.latent else ["k_scale", "v_scale"]
    scales: dict[str, Any] = {name: inputs.options.get(name) for name in names}
    return partial(pagefill.write_kv, *operands, inputs.new_slots(), **scales)
