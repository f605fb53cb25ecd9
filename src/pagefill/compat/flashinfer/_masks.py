"""FlashInfer's two forms of a custom mask, as a batch's `mask`."""

import torch

from pagefill.compat._tokens import is_checked, locate
from pagefill.errors import refusal, shown


def flattened(mask: torch.Tensor, q_lens: list[int], kv_lens: list[int]) -> torch.Tensor:
    """A mask of several axes, which has no padding only if every request's block fills them."""
    blocks = {(rows, keys) for rows, keys in zip(q_lens, kv_lens, strict=True) if rows * keys}
    fits = mask.dim() > 1 and mask.numel() == sum(map(int.__mul__, q_lens, kv_lens))
    if fits and mask.dim() == 2:  # a row for each query, or for each request, or one for all
        width = mask.shape[1]
        fits = len(mask) == 1 or all(width in (keys, rows * keys) for rows, keys in blocks)
    elif fits:
        fits = blocks <= {(mask.shape[-2], mask.shape[-1])}
    if not fits:
        accepted = "flat values: each request's [q_len, kv_len] block in turn, with no padding"
        raise refusal("custom_mask", shown(mask), accepted)
    return mask.flatten()


def unpacked(packed: torch.Tensor, block_sizes: torch.Tensor) -> torch.Tensor:
    """Each request's bits start on a byte, the lowest first."""
    if packed.dtype != torch.uint8 or packed.dim() != 1:
        raise refusal("packed_custom_mask", shown(packed), "flat uint8 values")
    sizes = block_sizes, (block_sizes + 7) // 8
    bits, starts = (torch.nn.functional.pad(n.cumsum(0), (1, 0)) for n in sizes)
    if is_checked(packed) and starts[-1] > len(packed):
        accepted = f"at least the {int(starts[-1])} bytes of the requests' blocks"
        raise refusal("packed_custom_mask", shown(packed), accepted)
    owner, bit, _ = locate(bits, 8 * len(packed))
    byte = (starts[owner] + bit // 8).clamp(0, len(packed) - 1)
    return (packed[byte] >> bit % 8 & 1).bool()
