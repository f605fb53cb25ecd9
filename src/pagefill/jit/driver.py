"""Loads and launches built kernels through the CUDA driver, on PyTorch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Iterable
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from pagefill.jit.structs import I64, U32, Struct, make_struct

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = (c_uint64 * 9)(6, 1)  # a CUlaunchAttribute, set
_SWIZZLE_128B, _L2_PROMOTION_128B = 3, 2

_SPARE_PARAMETERS = 4
"""Triton adds parameters of its own, for scratch that these kernels do not use. They get zeros."""


class _LaunchConfig(Struct):
    blocks: U32
    grid_y: U32
    grid_z: U32
    threads: U32
    block_y: U32
    block_z: U32
    shared_bytes: U32
    stream: I64
    attributes: I64
    attribute_count: U32


class MapShape(NamedTuple):
    """A TMA tensor map over bytes, apart from its address. Axes go from innermost to outermost."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """Of every axis but the first."""
    box: tuple[int, ...]
    swizzled: bool


class Function:
    """A kernel, loaded on one device for the life of the process.

    Its parameters lie at `offsets` in an `arguments` struct. With `pdl` (programmatic dependent launch) it
    may start while the kernel before it runs, and must itself wait for that one.
    """

    def __init__(
        self,
        cubin: bytes,
        name: str,
        device: int,
        *,
        arguments: type,
        offsets: Iterable[int],
        threads: int,
        shared_bytes: int,
        pdl: bool,
    ) -> None:
        self._device, self._lock, self._launch = device, threading.Lock(), _library().cuLaunchKernelEx
        module, self._handle = c_void_p(), c_void_p()
        _bind_context(device)
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
        _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

        attributes = ctypes.addressof(_PROGRAMMATIC_STREAM_SERIALIZATION)
        self._config = _LaunchConfig(1, 1, 1, threads, 1, 1, shared_bytes, 0, attributes, pdl)
        self._config_at = byref(self._config)
        # The zeros also cover the padding by which CUDA's struct may be longer.
        holder = make_struct("Holder", {"arguments": arguments, "zeros": c_uint64 * 8})
        self._held = holder()
        offsets = [*offsets, *[holder.zeros.offset] * _SPARE_PARAMETERS]
        self._parameters = (c_void_p * len(offsets))(*(ctypes.addressof(self._held) + at for at in offsets))

    def __call__(self, blocks: int, arguments: Struct, stream: int | None = None) -> None:
        """The function's device must be PyTorch's current one, and `stream` its current stream, if given."""
        config = self._config
        with self._lock:
            config.blocks = blocks
            config.stream = torch._C._cuda_getCurrentRawStream(self._device) if stream is None else stream
            self._held.arguments = arguments
            if self._launch(self._config_at, self._handle, self._parameters, None):
                _bind_context(self._device)
                _call("cuLaunchKernelEx", self._config_at, self._handle, self._parameters, None)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, shape: MapShape) -> bytes:
    """The 128 bytes that tell TMA of `shape` at `address`, on the current device."""
    rank, room = len(shape.sizes), ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(room) // 64) * 64
    sizes, strides = ((c_uint64 * rank)(*values) for values in (shape.sizes, shape.strides))
    box, steps = ((c_uint32 * rank)(*values) for values in (shape.box, [1] * rank))
    _bind_context(torch.cuda.current_device())
    _call(
        "cuTensorMapEncodeTiled",
        *(c_void_p(aligned), 0, rank, c_void_p(address), sizes, strides, box, steps),  # 0: of uint8
        *(0, _SWIZZLE_128B * shape.swizzled, _L2_PROMOTION_128B, 0),  # 0: not interleaved, filled with zeros
    )
    return ctypes.string_at(aligned, 128)


def _bind_context(device: int) -> None:
    """PyTorch binds a thread to its device's context only when it first needs to, which may be after us."""
    _call("cuCtxSetCurrent", _primary_context(device))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed with {(name.value or b'%d' % status).decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
