"""The backend for every GPU that Triton supports: AMD's, and NVIDIA's from sm_80 on."""

import torch

from pagefill.backends.triton import chips
from pagefill.backends.triton.launch import TritonKernel
from pagefill.errors import refusal
from pagefill.jit import recording
from pagefill.spec.problem import Problem

_MAX_HEAD_SIZE, _MAX_VALUE_SIZE = 576, 512


def unavailable(device: torch.device) -> str | None:
    chip = recording.gpu_of(device).chip
    is_old = chip.startswith("sm_") and int(chip[3:]) < 80
    return f"it needs compute capability 8.0 or more, and the chip is {chip}" if is_old else None


def kernel_for(problem: Problem, source: Problem) -> TritonKernel:
    chip, multiprocessors = recording.gpu_of(problem.device)
    return TritonKernel(problem, source, chips.named(chip), multiprocessors)


def transposes_v(problem: Problem) -> bool:
    return False


def require_supported(problem: Problem) -> None:
    cache = problem.cache
    sizes = ("k_cache", cache.head_size, _MAX_HEAD_SIZE), ("v_cache", cache.value_size, _MAX_VALUE_SIZE)
    for name, size, most in sizes:
        if size > most:
            raise refusal(name, f"of head size {size}", f"at most {most} on the triton backend")
