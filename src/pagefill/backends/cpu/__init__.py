"""The CPU backend: PyTorch operators over bounded blocks of keys."""

import torch

from pagefill.backends.cpu.kernel import CpuKernel
from pagefill.planner.host import CpuPlanner
from pagefill.spec.problem import Problem


def unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes tensors on the CPU, and these are on {device}"


def require_supported(problem: Problem) -> None:
    """It takes all that the checks do."""


def kernel_for(problem: Problem, source: Problem) -> CpuKernel:
    return CpuKernel(
        problem,
        CpuPlanner(source.cache.pages, source.cache.page_size, source.masking, source.key_count is not None),
    )


def transposes_v(problem: Problem) -> bool:
    return False
