"""What the wrappers share. A plan is a `Batch` and the options to run it with."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

import pagefill
from pagefill.compat._shared import missing_name
from pagefill.compat._tokens import bounds_of, vector
from pagefill.compat.flashinfer._masks import flattened, unpacked
from pagefill.compat.flashinfer._setup import Setup
from pagefill.compat.flashinfer.page import LAYOUTS
from pagefill.errors import (
    PagefillError,
    refusal,
    require_choice,
    require_flag,
    require_integer,
    require_tensor,
    shown,
)
from pagefill.runtime.batch_state import upload
from pagefill.spec.memory import require_writable


class Workspace:
    """FlashInfer's workspaces only name the device."""

    def __init__(self, workspace: torch.Tensor) -> None:
        self.device = require_tensor("float_workspace_buffer", workspace).device
        # Engines read this, to share it among their wrappers.
        self._int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device=self.device)

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor
    ) -> None:
        require_tensor("float_workspace_buffer", float_workspace_buffer, self.device)
        self._int_workspace_buffer = int_workspace_buffer

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""

    def __getattr__(self, name: str) -> NoReturn:
        missing_name(type(self).__name__, name)


class Wrapper(Workspace):
    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        graph_buffers: Mapping[str, torch.Tensor | None],
        custom_mask_buf: torch.Tensor | None,
        batch_invariant: bool,
    ) -> None:
        super().__init__(workspace)
        self._layout = require_choice("kv_layout", kv_layout, LAYOUTS)
        self._invariant = require_flag("batch_invariant", batch_invariant)
        self._planned: tuple[pagefill.Batch, Setup] | None = None
        self._buffers: dict[str, torch.Tensor] | None = None
        if require_flag("use_cuda_graph", use_cuda_graph):
            self._buffers = {}
            for name, given in graph_buffers.items():
                buffer = vector(f"{name}_buf", require_tensor(f"{name}_buf", given), "size", self.device)
                require_writable(f"{name}_buf", buffer, {f"{k}_buf": b for k, b in self._buffers.items()})
                self._buffers[name] = buffer
            if custom_mask_buf is not None:  # which is for packed bits, and so only gives the size
                if require_tensor("custom_mask_buf", custom_mask_buf).dtype != torch.uint8:
                    raise refusal("custom_mask_buf", shown(custom_mask_buf), "uint8 values")
                bits = 8 * custom_mask_buf.numel()
                self._buffers["custom_mask"] = torch.zeros(bits, dtype=torch.bool, device=self.device)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def _is_invariant(self, disable_split_kv: bool, fixed_split_size: int | None) -> bool:
        fixed = (
            fixed_split_size is not None and require_integer("fixed_split_size", fixed_split_size, -1) >= 0
        )
        return require_flag("disable_split_kv", disable_split_kv) or fixed or self._invariant

    def _near(self, name: str, table: torch.Tensor) -> torch.Tensor:
        """`table`, if it is on the host or with the workspace."""
        return table if require_tensor(name, table).is_cpu else require_tensor(name, table, self.device)

    def _bounds(self, name: str, table: torch.Tensor) -> torch.Tensor:
        return bounds_of(name, self._near(name, table))

    def _vector(self, name: str, table: torch.Tensor, size: int | str) -> torch.Tensor:
        return vector(name, self._near(name, table), size)

    def _here(self, table: torch.Tensor) -> torch.Tensor:
        return upload(table, self.device) if table.is_cpu and self.device.type != "cpu" else table

    def _flat_mask(
        self,
        mask: torch.Tensor | None,
        packed: torch.Tensor | None,
        cu_q: torch.Tensor,
        kv_lens: Callable[[], torch.Tensor],
    ) -> torch.Tensor | None:
        """The batch's `mask`. A packed one wins."""
        if packed is not None:
            packed = self._here(self._near("packed_custom_mask", packed))
            return unpacked(packed, self._here(cu_q).diff().long() * self._here(kv_lens()))
        if mask is not None and self._near("custom_mask", mask).dtype != torch.bool:
            raise refusal("custom_mask", shown(mask), "bool values")
        if mask is None or mask.dim() == 1:
            return mask
        return flattened(mask, cu_q.diff().tolist(), kv_lens().tolist())

    def _hold(self, **tables: torch.Tensor | None) -> list[Any]:
        """Copies on the device, since the caller may reuse its tensors. A graph's stay in one place."""
        given = {name: table for name, table in tables.items() if table is not None}
        if self._buffers is not None:
            for name, table in given.items():
                room = len(self._buffers[name]) if name in self._buffers else -1
                if len(table) > room or (
                    len(table) < room and name not in ("paged_kv_indices", "custom_mask")
                ):
                    raise refusal(
                        name, shown(table), f"values that match {name}_buf, with use_cuda_graph=True"
                    )
        held = {}
        for name, table in given.items():
            here = self._here(table)
            if self._buffers is None:
                held[name] = here.clone() if here is table else here
            else:
                held[name] = self._buffers[name]
                if here is not held[name]:
                    held[name][: len(table)] = here
        return [held.get(name) for name in tables]

    def _plan(self) -> tuple[pagefill.Batch, Setup]:
        if self._planned is None:
            raise PagefillError("run was called before plan; expected plan first")
        return self._planned

    def _replace_options(self, options: dict[str, Any]) -> None:
        """`forward` does this, with its defaults too, and later runs keep them."""
        batch, setup = self._plan()
        self._planned = batch, setup._replace(options=setup.options | options)
