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
    ("amd", 64): Tiling(128, 64, 4, 2, 2),
    ("amd", 128): Tiling(128, 64, 4, 2, 1),
    ("amd", 256): Tiling(64, 32, 4, 2, 1),
    ("amd", 576): Tiling(16, 32, 4, 1, 1),
}

_FP32 = Tiling(16, 16, 4, 1, 2)  # NVIDIA's matrix units would round it, so its products are plain arithmetic


def choose_tiling(problem: Problem, chip: Chip) -> Tiling:
    """A row's bits depend on the tiling, so nothing has a say here that path, layout or page size changes."""
    if problem.q_dtype == torch.float32:
        return _FP32
    size = max(problem.cache.head_size, problem.cache.value_size)
    tiling = TILINGS[chip.family, next(most for most in (64, 128, 256, 576) if size <= most)]
    if _is_busy(problem):
        return tiling._replace(tile_keys=min(tiling.tile_keys, 64), registers=None)
    return tiling


def _is_busy(problem: Problem) -> bool:
    """Whether the loop keeps more in registers than scores, weights and the output."""
    keyed = "token" in (problem.features.k_scale, problem.features.v_scale)
    return keyed or problem.features.alibi or problem.rule != "none" or problem.q_dtype.itemsize == 1
