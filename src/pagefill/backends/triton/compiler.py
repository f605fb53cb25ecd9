"""Compiles the kernels with a fixed signature, so that no length or address ever calls for another build."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler import ASTSource

from pagefill import env
from pagefill.backends.triton.build import Build
from pagefill.backends.triton.chips import Chip
from pagefill.backends.triton.device.args import SIGNATURE, MergeBuild
from pagefill.backends.triton.device.attend import attend
from pagefill.backends.triton.device.merge import merge_splits
from pagefill.backends.triton.tiling import Tiling
from pagefill.errors import MissingBuild, PagefillError


class Binaries(NamedTuple):
    attend: Any
    merge: Any
    """None if the build never splits keys."""


class _CachedSource(ASTSource):  # type: ignore[misc]
    def make_ir(self, *_: object) -> None:
        """Triton asks for this only when its cache lacks the build."""
        raise MissingBuild


def compile_build(build: Build, tiling: Tiling, chip: Chip) -> Binaries:
    """From Triton's cache, or else compiled into it. This needs no GPU."""
    for stages in range(_max_stages(build, tiling, chip), 0, -1):  # they change neither the plan nor a bit
        options = {"num_warps": tiling.warps, "num_stages": stages, "maxnreg": tiling.registers}
        binary = _compile(attend, build._replace(edge_stages=min(build.edge_stages, stages)), chip, options)
        if binary.metadata.shared <= chip.shared_bytes:
            merge = (
                None
                if build.invariant
                else _compile(merge_splits, MergeBuild.of(build), chip, {"num_warps": 1})
            )
            return Binaries(binary, merge)
    raise PagefillError(
        f"k_cache and v_cache have head sizes {build.head_size} and {build.value_size}, whose tiles need "
        f"{binary.metadata.shared} bytes of shared memory; {chip.name} has {chip.shared_bytes}"
    )


def _max_stages(build: Build, tiling: Tiling, chip: Chip) -> int:
    """Saves compiling what surely does not fit: Hopper keeps Q and every stage in shared memory."""
    if chip.family != "hopper":
        return tiling.stages
    depth = build.main_width + build.rest_width
    queries = build.tile_rows * depth * build.dot_type.primitive_bitwidth // 8
    stage = build.tile_keys * (depth + build.value_width) * build.kv_format.width // 8
    return max(min(int((chip.shared_bytes - queries) // stage), tiling.stages), 1)


@functools.cache
def load(build: Build, tiling: Tiling, chip: Chip, device_index: int) -> Binaries:
    """A binary belongs to the device that first launches it, so each device has its own."""
    return compile_build(build, tiling, chip)


def _compile(kernel: Any, build: Build | MergeBuild, chip: Chip, options: dict[str, Any]) -> Any:
    constant = type(build)(*map(tl.constexpr, build))  # Triton does not wrap the fields that it reads
    source = (_CachedSource if env.forbids_jit() else ASTSource)(
        kernel, {"a": SIGNATURE, "B": "constexpr"}, {"B": constant}
    )
    # Only written multiply-adds are fused. Both loops then round alike, as `invariant` needs.
    return triton.compile(source, target=chip.target, options=options | {"enable_fp_fusion": False})
