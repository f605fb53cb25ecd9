"""Runs `Batch.positions` and `Batch.slots`."""

import torch

from pagefill.jit.streams import made_current, stream_of
from pagefill.runtime.batch_state import moved
from pagefill.runtime.gather_indices import kernels_for
from pagefill.spec.call import check_table_tensors
from pagefill.spec.table import Table, named_tensors


def device_of(table: Table) -> torch.device:
    """The GPU, if any of the table's tensors is on one."""
    devices = [tensor.device for _, tensor in named_tensors(table) if not tensor.is_cpu]
    return devices[0] if devices else table.cu_seqlens_q.device


def locate(table: Table, tokens: int, page_size: int, as_slots: bool) -> torch.Tensor:
    device = device_of(table)
    check_table_tensors(table, device)
    kernels = kernels_for(device)
    out = torch.empty(tokens, dtype=torch.int64, device=device)
    stream = stream_of(out.get_device())
    if stream is None:
        with made_current(device):
            return locate(table, tokens, page_size, as_slots)
    if tokens:
        kernels.locate_tokens(moved(table, device, stream), page_size, as_slots, out)
    return out
