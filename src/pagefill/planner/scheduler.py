"""The planner of the GPU backends. Triton is imported only when it first plans."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from pagefill.errors import refusal
from pagefill.planner.layout import Geometry, lay_out
from pagefill.spec.table import Table


class Scheduler(Geometry):
    def size(self, table: Table, tokens: int) -> int:
        return lay_out(self, table, tokens, torch.sym_min).size

    def prepare(self, table: Table, tokens: int) -> Callable[..., torch.Tensor]:
        """What it returns also takes, last, a tensor to write the plan to."""
        layout = lay_out(self, table, tokens)
        if max(layout.requests_at, (tokens + 2 * self.tile_rows) * self.group) >= 2**31:
            found = (
                f"{tokens} tokens in groups of {self.group} heads, with a plan of {layout.requests_at} words"
            )
            raise refusal("batch", found, "fewer than 2^31 packed rows and plan words")
        return _pipeline().Pipeline(self, layout, table, tokens)  # type: ignore[no-any-return]


@functools.cache
def _pipeline() -> Any:
    return importlib.import_module("pagefill.planner.pipeline")
