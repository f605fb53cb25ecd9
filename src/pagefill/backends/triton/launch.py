"""Builds and runs the kernels for one problem."""

import functools
import re
from typing import Any

from pagefill.backends.gpu import GpuKernel, Units, key_words
from pagefill.backends.triton import chips
from pagefill.backends.triton.build import Build, MergeBuild, describe_build
from pagefill.backends.triton.chips import Chip
from pagefill.backends.triton.device.attend import attend
from pagefill.backends.triton.device.merge import merge_splits
from pagefill.backends.triton.tiling import Tiling, choose_tiling
from pagefill.errors import PagefillError
from pagefill.jit.triton_kernel import Variant, variant
from pagefill.planner.layout import PlanNotes
from pagefill.spec.batch_state import Stream
from pagefill.spec.problem import Problem

_MERGERS = 16  # programs of one warp, for each multiprocessor
_SIMDS = 4  # of an AMD compute unit
_MAX_SPILLED = 128  # bytes a lane. Of the builds that were read, none with fewer spills in its unmasked loop


class TritonKernel(GpuKernel):
    def __init__(self, problem: Problem, source: Problem, chip: Chip, multiprocessors: int) -> None:
        tiling = choose_tiling(problem, chip)
        build = describe_build(problem, chip, tiling)
        workers = max(multiprocessors * tiling.residents // build.slices, 1)
        units = Units(max(build.alignment, problem.q_dtype.itemsize), build.alignment, build.out_alignment)
        super().__init__(problem, source, (tiling.tile_rows, tiling.tile_keys), workers, units, False)
        tile = f"tile={build.tile_rows}x{build.tile_keys}"
        loads = f"look_up={build.grain}_keys loads={build.alignment}_bytes"
        self.build = " ".join([f"triton {chip.name}", *key_words(problem), tile, loads])
        self.attend = _attend(build, tiling, self.build)
        self.merge = variant(merge_splits, MergeBuild.of(build), num_warps=1, enable_fp_fusion=False)
        self._programs, self._mergers = problem.cache.heads * build.slices, multiprocessors * _MERGERS

    def launch(self, stream: Stream, a: Any, plan: PlanNotes) -> None:
        # A program for every item that there can be. The GPU starts them in order, as the planner assumes.
        self.attend(stream[0], plan.layout.records * self._programs, a)
        if plan.layout.partial_rows:
            self.merge(stream[0], self._mergers, a)


class _Attend(Variant):
    """With the stages that fit in shared memory and, on AMD's chips, the waves that fit in the registers.

    They change neither the plan nor a bit.
    """

    def __init__(self, build: Build, tiling: Tiling, key: str) -> None:
        super().__init__(attend, build)
        self._tiling, self.key = tiling, key

    def build(self, chip: str) -> Any:
        tiling = self._tiling
        if chips.named(chip).family != "amd":
            return self._fit(chip, maxnreg=tiling.registers)
        if (waves := tiling.residents * tiling.warps // _SIMDS) > 1:
            binary = self._fit(chip, matrix_instr_nonkdim=tiling.mfma_size, waves_per_eu=waves)
            if _spilled(binary) <= _MAX_SPILLED:
                return binary
        return self._fit(chip, matrix_instr_nonkdim=tiling.mfma_size)

    def _fit(self, chip: str, **tuning: int | None) -> Any:
        build, tiling, room = self.constants, self._tiling, chips.named(chip).shared_bytes
        for stages in range(_max_stages(build, tiling, chips.named(chip)), 0, -1):
            # Only written multiply-adds are fused. Both loops then round alike, as `invariant` needs.
            options = {"num_warps": tiling.warps, "enable_fp_fusion": False, **tuning}
            fitted = build._replace(edge_stages=min(build.edge_stages, stages))
            attempt = Variant(attend, fitted, None, num_stages=stages, **options)
            attempt.key = self.key
            if (binary := attempt.build(chip)).metadata.shared <= room:
                return binary
        raise PagefillError(
            f"k_cache and v_cache have head sizes {build.head_size} and {build.value_size}, whose tiles need "
            f"{binary.metadata.shared} bytes of shared memory; {chip} has {room}"
        )


_attend = functools.cache(_Attend)


def _spilled(binary: Any) -> int:
    """In bytes a lane; 0 if Triton is set to keep no assembly."""
    return max(map(int, re.findall(r"; ScratchSize: (\d+)", binary.asm.get("amdgcn", ""))), default=0)


def _max_stages(build: Build, tiling: Tiling, chip: Chip) -> int:
    """Saves compiling what surely does not fit: Hopper keeps Q and every stage in shared memory."""
    if chip.family != "hopper":
        return tiling.stages
    depth = build.main_width + build.rest_width
    queries = build.tile_rows * depth * build.dot_type.primitive_bitwidth // 8
    stage = build.tile_keys * (depth + build.value_width) * build.kv_format.width // 8
    return max(min(int((chip.shared_bytes - queries) // stage), tiling.stages), 1)
