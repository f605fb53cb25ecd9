"""Where work is queued just now: a device, a stream and perhaps a graph that is being captured."""

import contextlib
import ctypes
import functools
from collections.abc import Callable

import torch

Place = tuple[int, int, int | None]
"""The device's index, its current stream, and the capture's id. What is derived in one place stays there."""

HOST: Place = (-1, 0, None)


def place_of(index: int) -> Place | None:
    """The place for tensors whose `get_device()` is `index`, or None if that GPU is not the current one."""
    if index < 0:
        return HOST
    if torch._C._cuda_getDevice() != index:
        return None
    stream = torch._C._cuda_getCurrentRawStream(index)
    if stream and torch._C._cuda_isCurrentStreamCapturing():  # the default stream cannot be captured
        return index, stream, _capture_id(stream)
    return index, stream, None


def current_place(device: torch.device) -> Place:
    """The place for `device`, inside `made_current(device)`."""
    place = place_of(-1 if device.type == "cpu" else device.index)
    assert place is not None
    return place


def is_capturing(place: Place) -> bool:
    return place[2] is not None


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
