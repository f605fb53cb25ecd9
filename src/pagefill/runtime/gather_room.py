"""The memory that the gather path copies into: PyTorch's, or a room that an engine's plugin has set aside."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

MAX_GATHER_BYTES = 2**30
"""path="auto" copies no more."""


@dataclass
class _Room:
    memory: torch.Tensor
    last_user: torch.cuda.Stream
    lock: threading.Lock = field(default_factory=threading.Lock)


_rooms: dict[torch.device, _Room] = {}


def reserve_gather_room(device: torch.device, nbytes: int | None = None) -> None:
    """Take the memory now, for the life of the process, so that an engine counts it and cannot run out."""
    if device.type == "cuda":
        with torch.cuda.device(device), torch.inference_mode(False):
            device, size = torch.device("cuda", torch.cuda.current_device()), nbytes or MAX_GATHER_BYTES
            if device not in _rooms or len(_rooms[device].memory) < size:
                memory = torch.empty(size, dtype=torch.int8, device=device)
                _rooms[device] = _Room(memory, torch.cuda.current_stream())


Shapes = Sequence[tuple[torch.dtype, tuple[int, ...]]]


def sizes_of(shapes: Shapes) -> list[int]:
    """In bytes, each a whole number of cache lines."""
    return [-(-math.prod(shape) * dtype.itemsize // 128) * 128 for dtype, shape in shapes]


@contextlib.contextmanager
def divided(device: torch.device, shapes: Shapes) -> Iterator[list[torch.Tensor]]:
    """Borrowed bytes, as tensors of these types and shapes."""
    starts = [0, *itertools.accumulate(sizes_of(shapes))]
    with borrowed(device, starts[-1]) as memory:
        yield [
            memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for start, (dtype, shape) in zip(starts, shapes, strict=False)
        ]


@contextlib.contextmanager
def borrowed(device: torch.device, nbytes: int) -> Iterator[torch.Tensor]:
    """Bytes for the launches made inside. Graphs may be replayed side by side, so each takes its pool's."""
    room = _rooms.get(device)
    if room is None or nbytes > len(room.memory) or torch.cuda.is_current_stream_capturing():
        yield torch.empty(nbytes, dtype=torch.int8, device=device)
        return
    with room.lock:
        if (stream := torch.cuda.current_stream()) != room.last_user:
            stream.wait_stream(room.last_user)
            room.memory.record_stream(stream)
            room.last_user = stream
        yield room.memory
