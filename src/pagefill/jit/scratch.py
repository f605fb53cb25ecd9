"""Memory that kernels need only during a call. Calls on one stream cannot overlap, so they share it."""

import threading
import weakref

import torch

from pagefill.spec.batch_state import Stream


class Scratch:
    """Hold `lock` from reading `address` to the last launch."""

    def __init__(self, stream: Stream | None = None) -> None:
        self.stream, self.lock, self.address = stream, threading.Lock(), 0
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
"""Each lasts while some batch has a use for it."""
_latest = Scratch()
"""And this one until another stream needs one, since the next batch is likely to."""


def shared_scratch(like: torch.Tensor, stream: Stream, nbytes: int) -> Scratch | None:
    """None while a graph is captured. Each call then takes its own from the graph's pool and gives it back,
    so that a batch that is kept for the graph holds none."""
    global _latest
    if (scratch := _latest).stream != stream:
        if stream[0] < 0 or stream[2] is not None:
            return None
        _latest = scratch = _of_streams.setdefault(stream, Scratch(stream))
    return scratch.grown(like, nbytes)
