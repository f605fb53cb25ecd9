"""A build: everything that shapes the kernel's code, and nothing that varies by batch."""

import ctypes
import functools
from importlib import resources
from typing import Annotated, Any, NamedTuple

import torch

from pagefill.backends.gpu import Args, key_words
from pagefill.backends.hopper import wgmma
from pagefill.backends.hopper.tiling import Tiling, choose_tiling
from pagefill.backends.hopper.tma import TmaLoads, choose_tma_loads
from pagefill.jit.nvrtc import Program
from pagefill.jit.structs import U32, Struct, cuda_source, fields, make_struct
from pagefill.planner.plan_format import Header, Listed, Merge, Record, RowMask, row_merge_rows
from pagefill.spec.cache import VECTOR_BYTES, dtype_name
from pagefill.spec.problem import Problem
from pagefill.spec.table import Form, Rule

# Only written multiply-adds are fused. Copies of one expression then round alike, as `invariant` needs.
_FLAGS = ("-std=c++20", "-default-device", "--fmad=false", "--ptxas-options=-v")


class MapSteps(Struct):
    """A cache's strides along its tensor map's last axis."""

    page: U32
    box: U32
    head: U32


_MAPS = dict.fromkeys(("k_map", "v_map"), Annotated[Any, ctypes.c_ubyte * 128, "TensorMap"])
Arguments = make_struct(
    "Arguments",
    _MAPS | fields(Args) | dict.fromkeys(("k_steps", "v_steps"), MapSteps) | {"plan_is_ready": U32},
)


class Build(NamedTuple):
    """The kernel sees each field after the key, and those of the last two, as constants in capitals."""

    key: str

    q_type: torch.dtype
    kv_type: torch.dtype
    out_type: torch.dtype
    head_size: int
    value_size: int
    group: int
    row_merge_rows: int

    form: Form
    vectorized: bool
    page_size: int
    box: int
    """Keys a TMA load; 0 for none."""
    adjacent_keys: bool
    """Whether each 16 bytes of a vectorized V can be copied at once."""
    v_transposed: bool
    packed_channels: int
    """Those of a packed cache that are quantised; 0 for another cache."""
    scale_block: int
    alignment: int

    rule: Rule
    features: Any
    tiling: Tiling

    def program(self) -> Program:
        tiling = self.tiling
        widths = [
            tiling.tile_keys,
            tiling.tile_keys // 2,
            tiling.product_width,
            tiling.product_width + 8 * tiling.fp8_loop,
        ]
        constants = self._asdict() | self.features._asdict() | tiling._asdict()
        del constants["key"], constants["features"], constants["tiling"]
        lines = [f"constexpr auto {name.upper()} = {_literal(value)};" for name, value in constants.items()]
        headers = _sources() | {
            "build.cuh": "\n".join(["#pragma once", *lines]),
            "wgmma.cuh": wgmma.header(self.q_type, widths),
        }
        return Program(self.key, headers.pop("attend.cu"), headers, _FLAGS, "sm_90a")


def choose_build(problem: Problem, source: Problem) -> tuple[Build, TmaLoads | None]:
    """The build that runs `problem`, and its TMA loads. `source` is as for `kernel_for`."""
    # A row's bits depend on the width of the key tiles, which must then depend on neither path nor addresses.
    keys = choose_tiling(source._replace(latent=False)).tile_keys if problem.features.invariant else None
    tiling = choose_tiling(problem, keys)
    boxes = choose_tma_loads(problem, tiling)
    return _describe_build(problem, tiling, boxes), boxes


def _describe_build(problem: Problem, tiling: Tiling, boxes: TmaLoads | None) -> Build:
    cache = problem.cache
    vectorized = cache.layout == "vectorized"
    chunks_are_whole = problem.adjacent_keys % (VECTOR_BYTES // cache.dtype.itemsize) == 0
    words = [
        "hopper",
        *key_words(problem),
        *["v_transposed"] * problem.v_transposed,
        *["latent"] * tiling.latent,
        f"tile={tiling.tile_rows}x{tiling.tile_keys}",
        f"copies={boxes.keys}_keys" if boxes else f"copies={problem.alignment}_bytes",
    ]
    return Build(
        key=" ".join(words),
        q_type=problem.q_dtype,
        kv_type=cache.dtype,
        out_type=problem.out_dtype,
        head_size=cache.head_size,
        value_size=cache.value_size,
        group=problem.group,
        row_merge_rows=row_merge_rows(problem.group, tiling.tile_rows),
        form=problem.form,
        vectorized=vectorized,
        page_size=cache.page_size,
        box=boxes.keys if boxes else 0,
        adjacent_keys=vectorized and chunks_are_whole and problem.alignment >= VECTOR_BYTES,
        v_transposed=problem.v_transposed,
        packed_channels=cache.packed.quantised if cache.packed else 0,
        scale_block=cache.packed.block if cache.packed else 1,
        alignment=problem.alignment,
        rule=problem.rule,
        features=problem.features,
        tiling=tiling,
    )


def _literal(value: object) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value).upper()
    return value.upper() if isinstance(value, str) else str(value).lower()


@functools.cache
def _sources() -> dict[str, str]:
    files = (resources.files(__package__) / "csrc").iterdir()
    sources = {file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}
    structs = cuda_source(Header, Record, Merge, Listed, RowMask, alignment=16), cuda_source(Arguments)
    return sources | {"structs.cuh": "\n".join(["#pragma once", '#include "ptx.cuh"', *structs])}
