"""Memory that kernels need only during a call. Calls on one stream cannot overlap, so they share it."""

import threading
import weakref

import torch

from pagefill.spec.batch_state import Stream


class Scratch:
    """It lasts while some batch has a use for it. Hold `lock` from reading `address` to the last launch."""

    def __init__(self) -> None:
        self.lock, self.address = threading.Lock(), 0
        self._memory: torch.Tensor | None = None
        self._nbytes = 0

    def grown(self, like: torch.Tensor, nbytes: int) -> "Scratch":
        if nbytes > self._nbytes:
            with self.lock:
                if nbytes > self._nbytes:
                    self._memory = like.new_empty(nbytes, dtype=torch.int8)
                    self.address, self._nbytes = self._memory.data_ptr(), nbytes
        return self


_of_streams: weakref.WeakValueDictionary[Stream, Scratch] = weakref.WeakValueDictionary()


def shared_scratch(like: torch.Tensor, stream: Stream, nbytes: int) -> Scratch | None:
    """None while a graph is captured. Each call then takes its own from the graph's pool and gives it back,
    so that a batch that is kept for the graph holds none."""
    if stream[0] < 0 or stream[2] is not None:
        return None
    return (_of_streams.get(stream) or _of_streams.setdefault(stream, Scratch())).grown(like, nbytes)
