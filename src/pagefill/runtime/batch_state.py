"""Finds a batch's state for the current stream, brings its table to the device, and notices a stale one."""

import torch

from pagefill import env
from pagefill.errors import PagefillError, error_about
from pagefill.jit.streams import is_capturing
from pagefill.spec.batch import Batch
from pagefill.spec.batch_state import BatchState, Stream
from pagefill.spec.table import Table, named_tensors


def state_of(batch: Batch, device: torch.device, stream: Stream, is_on_device: bool = False) -> BatchState:
    state = batch._states.get(stream)
    if state is None:
        state = BatchState(batch._table if is_on_device else moved(batch._table, device, stream))
        kind = "cuda" if is_on_device else device.type
        if kind == "cpu" or (env.checks_tables() and not is_capturing(stream)):
            state.table_snapshot = {name: tensor.clone() for name, tensor in _derived_from(batch, device)}
        if kind != "meta":  # every recording must see its launches
            state = batch._states.setdefault(stream, state)
    return state


def require_unchanged(batch: Batch, device: torch.device, stream: Stream) -> None:
    """For PAGEFILL_CHECK. This waits for the GPU."""
    state = batch._states.get(stream)
    if state is None or state.table_snapshot is None:  # then nothing vouches for what it holds
        batch._states.pop(stream, None)
        return
    for name, tensor in _derived_from(batch, device):
        if not tensor.equal(state.table_snapshot[name]):
            raise error_about(name, "has changed since its batch was planned; expected a new Batch")


def _derived_from(batch: Batch, device: torch.device) -> list[tuple[str, torch.Tensor]]:
    """Entries on the device are read afresh by every call, and other batches' may change meanwhile."""
    entries = batch._table.entries
    return [(name, x) for name, x in named_tensors(batch._table) if x is not entries or x.device != device]


def moved(table: Table, device: torch.device, stream: Stream) -> Table:
    on_host = [name for name, tensor in named_tensors(table) if tensor.is_cpu]
    if not on_host or device.type == "cpu":
        return table
    refuse_capture(on_host[0], stream)
    return Table._make(
        upload(field, device) if isinstance(field, torch.Tensor) and field.is_cpu else field
        for field in table
    )


def refuse_capture(name: str, stream: Stream) -> None:
    """Refuse the host tensor `name` if a graph is being captured."""
    if is_capturing(stream):
        raise PagefillError(
            f"{name} is on the host while a graph is being captured, so replays would not see its changes; "
            "expected a tensor on the GPU"
        )


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on the GPU, without waiting for it. The caller may change `tensor` at once, even if pinned."""
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.copy_(tensor).to(device, non_blocking=True)
