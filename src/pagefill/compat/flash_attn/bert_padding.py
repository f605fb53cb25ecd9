"""Between padded batches `[B, length, ...]` and the tokens end to end that the varlen calls take."""

import functools

import torch

from pagefill.compat._shared import missing_name, peer_names
from pagefill.errors import refusal, require_integer, shown

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]
__getattr__ = functools.partial(missing_name, __name__)


@peer_names()
def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return input[indices]


@peer_names()
def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Zeros, but for `values` in the rows `indices`."""
    if indices.shape != values.shape[:1]:
        raise refusal("indices", shown(indices), f"one for each of the {len(values)} tokens")
    rows = values.new_zeros(require_integer("first_axis_dim", first_axis_dim, 0), *values.shape[1:])
    rows[indices] = values
    return rows


@peer_names()
def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    sizes = require_integer("batch", batch, 0), require_integer("seqlen", seqlen, 0)
    rows: torch.Tensor = index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, sizes)
    return rows


@peer_names()
def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The tokens in either mask, their flat indices, their bounds, the longest length, and `seqused`."""
    kept = used = _grid("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_grid("unused_mask", unused_mask, hidden_states) != 0)
    return *_unpad(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


@peer_names()
def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """Likewise where a row holds several sequences, whose lengths the mask's row lists before its zeros."""
    lens = _grid("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = torch.arange(lens.shape[1], device=lens.device) < lens.sum(1, keepdim=True)
    return _unpad(hidden_states, kept, lens[lens != 0])


def _grid(name: str, mask: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.shape != hidden_states.shape[:2]:
        raise refusal(name, shown(mask), f"the first two axes of hidden_states, {shown(hidden_states)}")
    return mask


def _unpad(
    hidden_states: torch.Tensor, kept: torch.Tensor, lens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    bounds = torch.nn.functional.pad(lens.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, bounds, int(lens.max()) if len(lens) else 0
