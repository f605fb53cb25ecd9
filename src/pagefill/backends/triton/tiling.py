"""Tile shapes, by chip and head size. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from pagefill.backends.triton.chips import Chip, Family
from pagefill.spec.problem import Problem


class Tiling(NamedTuple):
    tile_rows: int
    """Packed query rows."""
    tile_keys: int
    warps: int
    stages: int
    """Of the loop over unmasked tiles. A build that would not fit in shared memory gets fewer."""
    residents: int
    """The programs that share a multiprocessor, as the planner counts them."""
    registers: int | None = None
    """A cap for each thread, on NVIDIA's chips."""
    edge_stages: int = 1
    """Of the loop over the tiles that need a mask."""
    mfma_size: int | None = None
    """The rows and columns of one matrix instruction, on AMD's chips. Triton's own choice is mostly 32."""


# By chip and the larger head size. The columns are Tiling's.
TILINGS: dict[tuple[Family, int], Tiling] = {
    ("hopper", 64): Tiling(64, 128, 4, 3, 2),
    ("hopper", 128): Tiling(64, 64, 4, 3, 2),
    ("hopper", 256): Tiling(128, 64, 8, 3, 1),
    ("hopper", 576): Tiling(64, 32, 4, 2, 1),
    ("blackwell", 64): Tiling(128, 64, 4, 3, 2),
    ("blackwell", 128): Tiling(128, 64, 8, 3, 1),
    ("blackwell", 256): Tiling(128, 64, 8, 2, 1),
    ("blackwell", 576): Tiling(64, 32, 4, 2, 1),
    ("ampere", 64): Tiling(128, 64, 4, 3, 2),
    ("ampere", 128): Tiling(128, 64, 8, 3, 1),
    ("ampere", 256): Tiling(64, 32, 4, 2, 2),
    ("ampere", 576): Tiling(32, 32, 4, 2, 1),
    ("ada", 64): Tiling(128, 64, 4, 3, 2),
    ("ada", 128): Tiling(128, 64, 8, 3, 1),
    ("ada", 256): Tiling(64, 32, 4, 2, 1),
    ("ada", 576): Tiling(32, 32, 4, 1, 1),
    # AMD's are chosen by the disassembly, and not timed. Two residents are two waves a SIMD, each with 256
    # registers and 32 KiB of LDS. A wave that is let have all 512 keeps its sums in AGPRs, and spends about
    # 150 copies a tile on them.
    ("amd", 64): Tiling(128, 64, 4, 2, 2),
    # As AITER's MHA is set for MI300X and MI350X. A second stage would spill more.
    ("amd", 128): Tiling(128, 64, 4, 1, 2),
    # Under MFMAs of 32, two waves would share each row: both take its Q K^T, and P crosses LDS.
    ("amd", 256): Tiling(64, 32, 4, 2, 2, mfma_size=16),
    # Likewise with fewer than 16 rows a wave. Q and the output alone take 200 registers, so one resident.
    ("amd", 576): Tiling(64, 32, 4, 1, 1, mfma_size=16),
}

_FP32 = Tiling(16, 16, 4, 1, 2)  # NVIDIA's matrix units would round it, so its products are plain arithmetic


def choose_tiling(problem: Problem, chip: Chip) -> Tiling:
    """A row's bits depend on the tiling, so nothing has a say here that path, layout or page size changes."""
    if problem.q_dtype == torch.float32:
        return _FP32
    size = max(problem.cache.head_size, problem.cache.value_size)
    size = next(most for most in (64, 128, 256, 576) if size <= most)
    tiling = TILINGS[chip.family, size]
    if chip.family == "amd":
        if size == 256 and problem.q_dtype == chip.fp8:  # twice the keys take the same room
            return tiling._replace(tile_keys=64)
        if size == 128 and problem.q_dtype != chip.fp8 and problem.features.window:  # 64 keys would spill
            return tiling._replace(tile_keys=32, stages=2)
    if _is_busy(problem):
        return tiling._replace(tile_keys=min(tiling.tile_keys, 64), registers=None)
    return tiling


def _is_busy(problem: Problem) -> bool:
    """Whether the loop keeps more in registers than scores, weights and the output."""
    keyed = "token" in (problem.features.k_scale, problem.features.v_scale)
    return keyed or problem.features.alibi or problem.rule != "none" or problem.q_dtype.itemsize == 1
