"""What the layers of a batch share. Each thing is derived on first use in a place, and kept on the batch."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import torch

from pagefill.errors import PagefillError
from pagefill.jit.streams import Place, is_capturing
from pagefill.spec.batch import Batch
from pagefill.spec.table import Table, named_tensors

T = TypeVar("T")


def kept(batch: Batch, key: Hashable, derive: Callable[[], T]) -> T:
    if key not in batch._derived:
        batch._derived[key] = derive()
    return cast(T, batch._derived[key])


def device_table(batch: Batch, device: torch.device, place: Place) -> Table:
    """The batch's table, with all of its tensors on `device`."""
    return kept(batch, ("table", place), lambda: moved(batch._table, device, place))


def moved(table: Table, device: torch.device, place: Place) -> Table:
    on_host = [name for name, tensor in named_tensors(table) if tensor.is_cpu]
    if device.type == "cpu" or not on_host:
        return table
    refuse_capture(on_host[0], place)
    return Table._make(
        upload(field, device) if isinstance(field, torch.Tensor) and field.is_cpu else field
        for field in table
    )


def refuse_capture(name: str, place: Place) -> None:
    """Refuse the host tensor `name` if a graph is being captured."""
    if is_capturing(place):
        raise PagefillError(
            f"{name} is on the host while a graph is being captured, so replays would not see its changes; "
            "expected a tensor on the GPU"
        )


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on the GPU, without waiting for it. The caller may change `tensor` at once, even if pinned."""
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)
