"""The inputs of sparse attention as DeepSeek V3.2 has it: each token's chosen keys, and a packed cache."""

import torch
from torch.nn import functional

from pagefill.bench.setups import FP8

_QUANTISED, _BLOCK = 512, 128


def chosen_slots(slots: torch.Tensor, new: int, top_k: int, generator: torch.Generator) -> torch.Tensor:
    """`[new, top_k]`: for each of a request's new tokens, any of the `slots` up to its own, and then -1."""
    total = len(slots)
    scores = (1 + torch.rand(new, total, device=slots.device, generator=generator)).tril(total - new)
    best, keys = scores.topk(min(top_k, total))
    return functional.pad(torch.where(best > 0, slots[keys], -1), (0, top_k - keys.shape[1]), value=-1).int()


def _quantised(k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales are powers of two, so that bf16 holds the real values exactly."""
    blocks = k[..., :_QUANTISED].unflatten(-1, (-1, _BLOCK))
    least = blocks.abs().amax(-1, keepdim=True).float() / torch.finfo(FP8).max
    scales = least.log2().ceil().exp2().to(k.dtype)
    return (blocks / scales).to(FP8), scales


def round_for_packing(k: torch.Tensor) -> None:
    values, scales = _quantised(k)
    k[..., :_QUANTISED] = (values.to(k.dtype) * scales).flatten(-2)


def pack(k: torch.Tensor) -> torch.Tensor:
    """`[..., 576]` as `[..., 656]` bytes, with no loss after `round_for_packing`."""
    values, scales = _quantised(k)
    fields = values.flatten(-2), scales.float().flatten(-2), k[..., _QUANTISED:].contiguous()
    return torch.cat([field.view(torch.uint8) for field in fields], -1)
