"""The backend for H100 and H200: CUDA C++, built just in time by NVRTC."""

import torch

from pagefill.backends.hopper.launch import HopperKernel
from pagefill.backends.hopper.tiling import shares_rows
from pagefill.errors import PagefillError, refusal
from pagefill.jit import nvrtc, recording
from pagefill.spec.cache import dtype_name
from pagefill.spec.problem import Problem

_Q_TYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
_FP8_CACHE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_MAX_HEAD_SIZE, _MAX_VALUE_SIZE = 576, 512


def unavailable(device: torch.device) -> str | None:
    if (chip := recording.gpu_of(device).chip) != "sm_90":
        return f"it needs an H100 or H200, and the chip is {chip}"
    try:
        nvrtc.version()
    except PagefillError as error:
        return str(error)
    return None


def kernel_for(problem: Problem, source: Problem) -> HopperKernel:
    return HopperKernel(problem, source)


def transposes_v(problem: Problem) -> bool:
    return problem.q_dtype.itemsize == 1 and not problem.latent and not shares_rows(problem)


def require_supported(problem: Problem) -> None:
    cache, here = problem.cache, "on the hopper backend"
    if problem.q_dtype not in _Q_TYPES:
        raise refusal("q", dtype_name(problem.q_dtype), f"bfloat16, float16 or float8_e4m3fn {here}")
    if cache.dtype != problem.q_dtype and (
        problem.q_dtype.itemsize == 1 or cache.dtype not in _FP8_CACHE_TYPES
    ):
        accepted = f"q's dtype, or float8_e4m3fn or float8_e5m2 under 16-bit q, {here}"
        raise refusal("k_cache", dtype_name(cache.dtype), accepted)
    sizes = ("k_cache", cache.head_size, _MAX_HEAD_SIZE), ("v_cache", cache.value_size, _MAX_VALUE_SIZE)
    for name, size, most in sizes:
        if size % 8 or size > most:
            raise refusal(name, f"of head size {size}", f"a multiple of 8 up to {most} {here}")
    if problem.features.q_split * problem.q_dtype.itemsize % 16:
        raise refusal("q[0]", f"of size {problem.features.q_split}", f"a multiple of 16 bytes {here}")
    for name, alignment in ("q, k_cache or v_cache", problem.alignment), ("out", problem.out_alignment):
        if alignment < 8:
            raise refusal(name, f"aligned to {alignment} bytes", f"every row at a multiple of 8 bytes {here}")
