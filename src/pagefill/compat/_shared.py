"""What the translations have in common. Nothing here waits for a GPU."""

from collections.abc import Sequence

import torch

from pagefill.errors import PagefillError, refusal, require_number, shown


def refuse_given(**arguments: object) -> None:
    """Refuse the first of a peer's arguments that is switched on: anything but None, False, 0 or ()."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, (int, float, tuple)) or value):
            raise PagefillError(f"{name} is {shown(value)}, which pagefill does not support; leave it out")


def refuse_dropout(dropout_p: float) -> None:
    if require_number("dropout_p", dropout_p) != 0:
        raise refusal("dropout_p", dropout_p, "0, since pagefill is for inference")


def window_of(window_size: Sequence[int], max_seqlen_k: object = None) -> tuple[int, int]:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise refusal("window_size", shown(window_size), "(left, right), each a count of keys or -1")
    left, right = window_size
    # AITER and FlashAttention-2 lift a bound that reaches max_seqlen_k. That shows only on the right, and
    # only for queries that sit before the first key. The left one stays, so that a layer needs one build
    # whatever the lengths.
    if isinstance(max_seqlen_k, int) and isinstance(right, int) and right >= max_seqlen_k:
        right = -1
    return left, right


def locate(bounds: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each of `count` rows cut at `bounds`: its request, its place in that, and whether it has one."""
    rows = torch.arange(count, device=bounds.device)
    requests = torch.searchsorted(bounds[1:-1].long().contiguous(), rows, right=True)
    return requests, rows - bounds[requests], rows < bounds[-1]


def slots_at(
    entries: torch.Tensor,
    starts: torch.Tensor,
    stops: torch.Tensor,
    positions: torch.Tensor,
    wanted: torch.Tensor,
    page_size: int,
    table_name: str,
) -> torch.Tensor:
    """The slots of the `wanted` tokens, each at its position in the pages `entries[start:stop]`; else -1."""
    entry = starts + positions // page_size
    listed = (positions >= 0) & (entry >= 0) & (entry < stops.clamp(max=len(entries)))
    pages = entries[entry * listed].long() if len(entries) else entry
    listed &= pages >= 0
    if entries.is_cpu and (lost := wanted & ~listed).any():
        token = int(lost.nonzero()[0])
        raise PagefillError(
            f"{table_name} has no room for new token {token}, at position {int(positions[token])}"
        )
    return torch.where(wanted & listed, pages * page_size + positions % page_size, -1)
