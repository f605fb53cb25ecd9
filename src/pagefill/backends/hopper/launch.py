"""Runs the kernel for one problem."""

import functools
from typing import Any

from pagefill.backends.gpu import GpuKernel, Units
from pagefill.backends.hopper.build import Arguments, Build, choose_build
from pagefill.backends.hopper.tiling import SHARED_BYTES
from pagefill.jit import driver, recording, store
from pagefill.planner.layout import PlanNotes
from pagefill.spec.batch_state import Stream
from pagefill.spec.problem import Operands, Problem


class HopperKernel(GpuKernel):
    arguments = Arguments

    def __init__(self, problem: Problem, source: Problem) -> None:
        self._build, self._tma = choose_build(problem, source)
        tiling, workers = self._build.tiling, recording.gpu_of(problem.device).multiprocessors
        tile = tiling.tile_rows, tiling.tile_keys
        super().__init__(problem, source, tile, workers, Units(1, 1, 1), has_decode_queue=True)
        self._function: driver.Function | None = None

    @property
    def build(self) -> str:
        return self._build.key

    def describe_layer(self, operands: Operands) -> Any:
        a, tma = super().describe_layer(operands), self._tma
        if tma and self.problem.device.type != "meta":
            a.k_map[:], a.v_map[:] = (
                driver.tensor_map(a.k.data, tma.k.shape),
                driver.tensor_map(a.v.data, tma.v.shape),
            )
            a.k_steps, a.v_steps = tma.k.steps, tma.v.steps
        return a

    def launch(self, stream: Stream, a: Any, plan: PlanNotes) -> None:
        device, handle, _ = stream
        if device < 0:
            make = functools.partial(store.build, self._build.program())
            recording.required().jobs[self._build] = recording.Job(self.build, make, is_attention=True)
            return
        if self._function is None:
            self._function = _load(self._build, device)
        a.plan_is_ready = plan.is_ready
        self._function(self.planner.workers, a, handle)


@functools.cache
def _load(build: Build, device: int) -> driver.Function:
    cubin, threads = store.build(build.program()).cubin, 128 * build.tiling.warpgroups
    return driver.Function(
        cubin,
        "attend",
        device,
        arguments=Arguments,
        offsets=[0],
        threads=threads,
        shared_bytes=SHARED_BYTES,
        pdl=True,
    )
