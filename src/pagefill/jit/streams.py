"""Where work is queued just now: a device, a stream and perhaps a graph that is being captured."""

import contextlib
import ctypes
import functools
from collections.abc import Callable

import torch

from pagefill.spec.batch_state import Stream

HOST: Stream = (-1, 0, None)


def stream_of(index: int) -> Stream | None:
    """For tensors whose `get_device()` is `index`; None if that GPU is not the current one."""
    if index < 0:
        return HOST
    if torch._C._cuda_getDevice() != index:
        return None
    stream = torch._C._cuda_getCurrentRawStream(index)
    if stream and torch._C._cuda_isCurrentStreamCapturing():  # the default stream cannot be captured
        return index, stream, _capture_id(stream)
    return index, stream, None


def current_stream(device: torch.device) -> Stream:
    """Inside `made_current(device)`."""
    stream = stream_of(device.index if device.type == "cuda" else -1)
    assert stream is not None
    return stream


def is_capturing(stream: Stream) -> bool:
    return stream[2] is not None


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


def _capture_id(stream: int) -> int:
    """A number that no other capture in this process has."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    error = _capture_query()(
        ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number), None, None, None
    )
    if error:
        raise RuntimeError(f"Asking the GPU's driver about the graph capture failed with error {error}")
    return number.value


@functools.cache
def _capture_query() -> Callable[..., int]:
    if torch.version.hip:
        # Looking the name up through PyTorch's own library finds the copy of HIP that it loaded.
        return ctypes.CDLL(torch._C.__file__).hipStreamGetCaptureInfo_v2
    return ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
