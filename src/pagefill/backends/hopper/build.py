"""A build: everything that shapes the kernel's code, and nothing that varies by batch."""

import functools
from importlib import resources
from typing import NamedTuple

import torch

from pagefill.backends.base import option_words
from pagefill.backends.hopper import wgmma
from pagefill.backends.hopper.tiling import Tiling, choose_tiling
from pagefill.backends.hopper.tma import TmaLoads, choose_tma_loads
from pagefill.jit.nvrtc import Program
from pagefill.spec.cache import VECTOR_BYTES, dtype_name
from pagefill.spec.problem import Problem
from pagefill.spec.scales import ScaleKind
from pagefill.spec.table import Form, Rule

# Only written multiply-adds are fused. Copies of one expression then round alike, as `invariant` needs.
_FLAGS = ("-std=c++20", "-default-device", "--fmad=false", "--ptxas-options=-v")


class Build(NamedTuple):
    """The kernel sees each field, and each of the tiling's, as a constant in capitals."""

    q_type: torch.dtype
    kv_type: torch.dtype
    out_type: torch.dtype
    head_size: int
    value_size: int
    group: int

    form: Form
    vectorized: bool
    page_size: int
    box: int
    """Keys a bulk copy; 0 for none."""
    adjacent_keys: bool
    """Whether each 16 bytes of a vectorized V can be copied at once."""
    v_transposed: bool
    alignment: int

    rule: Rule
    causal: bool
    windowed: bool
    capped: bool
    alibi: bool
    sink_logits: bool
    q_scale: ScaleKind
    k_scale: ScaleKind
    v_scale: ScaleKind
    positive: bool
    invariant: bool

    tiling: Tiling

    def __str__(self) -> str:
        types = "/".join(dtype_name(dtype) for dtype in (self.q_type, self.kv_type, self.out_type))
        words = [
            f"hopper page_size={self.page_size} layout={'vectorized' if self.vectorized else 'linear'}",
            f"table={self.form} q/kv/out={types} head={self.head_size}/{self.value_size} group={self.group}",
            *option_words(self, self.positive),
            *["v_transposed"] * self.v_transposed,
            *["latent"] * self.tiling.latent,
            f"tile={self.tiling.tile_rows}x{self.tiling.tile_keys}",
            f"copies={self.box}_keys" if self.box else f"copies={self.alignment}_bytes",
        ]
        return " ".join(words)

    def program(self) -> Program:
        tiling = self.tiling
        widths = [
            tiling.tile_keys,
            tiling.tile_keys // 2,
            tiling.product_width,
            tiling.product_width + 8 * tiling.fp8_loop,
        ]
        constants = self._asdict() | tiling._asdict()
        del constants["tiling"]
        lines = [f"constexpr auto {name.upper()} = {_literal(value)};" for name, value in constants.items()]
        headers = _sources() | {
            "build.cuh": "\n".join(["#pragma once", *lines]),
            "wgmma.cuh": wgmma.header(self.q_type, widths),
        }
        return Program(str(self), headers.pop("attend.cu"), headers, _FLAGS, "sm_90a")


def choose_build(problem: Problem, source: Problem) -> tuple[Build, TmaLoads | None]:
    """The build that runs `problem`, and its bulk copies. `source` is as for `kernel_for`."""
    # A row's bits depend on the width of the key tiles, which must then depend on neither path nor addresses.
    keys = choose_tiling(source._replace(latent=False)).tile_keys if problem.invariant else None
    tiling = choose_tiling(problem, keys)
    boxes = choose_tma_loads(problem, tiling)
    return _describe_build(problem, tiling, boxes), boxes


def _describe_build(problem: Problem, tiling: Tiling, boxes: TmaLoads | None) -> Build:
    cache = problem.cache
    vectorized = cache.layout == "vectorized"
    chunks_are_whole = problem.adjacent_keys % (VECTOR_BYTES // cache.dtype.itemsize) == 0
    return Build(
        q_type=problem.q_dtype,
        kv_type=cache.dtype,
        out_type=problem.out_dtype,
        head_size=cache.head_size,
        value_size=cache.value_size,
        group=problem.group,
        form=problem.form,
        vectorized=vectorized,
        page_size=cache.page_size,
        box=boxes.keys if boxes else 0,
        adjacent_keys=vectorized and chunks_are_whole and problem.alignment >= VECTOR_BYTES,
        v_transposed=problem.v_transposed,
        alignment=problem.alignment,
        rule=problem.rule,
        causal=problem.masking.causal,
        windowed=problem.masking.windowed,
        capped=problem.capped,
        alibi=problem.alibi,
        sink_logits=problem.sink_logits,
        q_scale=problem.q_scale,
        k_scale=problem.k_scale,
        v_scale=problem.v_scale,
        positive=problem.positive,
        invariant=problem.invariant,
        tiling=tiling,
    )


def _literal(value: object) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value).upper()
    return value.upper() if isinstance(value, str) else str(value).lower()


@functools.cache
def _sources() -> dict[str, str]:
    files = (resources.files(__package__) / "csrc").iterdir()
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}
