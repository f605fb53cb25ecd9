"""Loads and launches built kernels through the CUDA driver, on PyTorch's current stream."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import torch

# CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their count.
_CONFIG = struct.Struct("3I 3I I P P I 4x")
# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, set.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
_ATTRIBUTES = ctypes.addressof(_EARLY_START), 1


class MapShape(NamedTuple):
    """A tensor map over bytes, apart from its address. Axes go from innermost to outermost."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """Of every axis but the first."""
    box: tuple[int, ...]
    swizzled: bool


class Function:
    """A kernel that takes one struct, loaded on one device for the life of the process."""

    def __init__(
        self, cubin: bytes, name: str, layout: struct.Struct, shared_bytes: int, device: int
    ) -> None:
        self._pack, self._shared_bytes, self._device = layout.pack, shared_bytes, device
        # Of the driver's entry points, this has the fewest arguments to convert.
        self._launch = _library().cuLaunchKernelEx
        _bind_context(device)
        handle = _call("cuModuleGetFunction", _call("cuModuleLoadData", cubin), name.encode())
        limit = _cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", handle, limit, shared_bytes)
        self._handle = ctypes.c_void_p(int(handle))

    def launch(self, blocks: int, threads: int, *fields: object) -> None:
        """The function's device must be PyTorch's current one.

        The kernel may start while the one before it runs, and must itself wait before it touches memory.
        """
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, self._shared_bytes, stream, *_ATTRIBUTES)
        parameters = ctypes.byref(ctypes.c_char_p(self._pack(*fields)))
        if self._launch(config, self._handle, parameters, None):
            _bind_context(self._device)
            if status := self._launch(config, self._handle, parameters, None):
                raise RuntimeError(f"cuLaunchKernelEx failed with {_cuda().CUresult(status).name}")


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, shape: MapShape) -> bytes:
    """The 128 bytes that tell the copy engine of `shape` at `address`, on the current device."""
    cuda = _cuda()
    swizzle = cuda.CUtensorMapSwizzle
    _bind_context(torch.cuda.current_device())
    encoded = _call(
        "cuTensorMapEncodeTiled",
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(shape.sizes),
        address,
        [cuda.cuuint64_t(size) for size in shape.sizes],
        [cuda.cuuint64_t(stride) for stride in shape.strides],
        [cuda.cuuint32_t(size) for size in shape.box],
        [cuda.cuuint32_t(1)] * len(shape.sizes),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle.CU_TENSOR_MAP_SWIZZLE_128B if shape.swizzled else swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def _bind_context(device: int) -> None:
    """PyTorch binds a thread to its device's context only when it first needs to, which may be after us."""
    _call("cuCtxSetCurrent", _primary_context(device))


@functools.cache
def _primary_context(device: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_cuda(), function)(*arguments)
    if int(status):
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
