"""What the paged and ragged wrappers share. A plan is a `Batch` and the options to run it with."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.compat._tokens import bounds_of, is_checked, locate, vector
from pagefill.compat.flashinfer._functions import LAYOUTS
from pagefill.errors import (
    PagefillError,
    refusal,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_tensor,
    shown,
)
from pagefill.runtime.batch_state import upload
from pagefill.spec.cache import FP8, WIDE, dtype_name
from pagefill.spec.memory import require_writable

NAMES = {
    "cu_seqlens_q": "qo_indptr",
    "mask": "custom_mask",
    "softcap": "logits_soft_cap",
    "scale": "sm_scale",
}
Dtype = str | torch.dtype
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Operand(NamedTuple):
    """What a plan promises of q, K or V: the dtype, and the sizes of the last axes."""

    dtype: torch.dtype
    sizes: tuple[int, ...]


class Setup(NamedTuple):
    operands: tuple[Operand, Operand, Operand]
    out_dtype: torch.dtype
    window_left: int
    options: dict[str, Any]


def setup_of(
    sizes: tuple[int, int, int, int | None],
    page: tuple[int, ...],
    dtypes: tuple[Dtype, Dtype | None, Dtype | None],
    pos_encoding_mode: str,
    window_left: int,
    causal: bool,
    sm_scale: float | None,
    logits_soft_cap: float | None,
    invariant: bool,
) -> Setup:
    """Check all of a plan's options. `page` holds the page size, if there is one."""
    q_heads, heads, size, value_size = (
        require_integer(name, sizes[2] if name == "head_dim_vo" and value is None else value, 1)
        for name, value in zip(
            ("num_qo_heads", "num_kv_heads", "head_dim_qk", "head_dim_vo"), sizes, strict=True
        )
    )
    if q_heads % heads:
        raise refusal("num_qo_heads", q_heads, f"a multiple of num_kv_heads, {heads}")
    require_choice("pos_encoding_mode", pos_encoding_mode, ["NONE"])
    q, kv, out = (
        _dtype(f"{name}_data_type", dtypes[0] if dtype is None else dtype)
        for name, dtype in zip(("q", "kv", "o"), dtypes, strict=True)
    )
    accepted = WIDE if q in FP8 else (q,)
    if out not in accepted:
        raise refusal("o_data_type", dtype_name(out), " or ".join(map(dtype_name, accepted)))
    operands = (
        Operand(q, (q_heads, size)),
        Operand(kv, (*page, heads, size)),
        Operand(kv, (*page, heads, value_size)),
    )
    cap = 0.0 if logits_soft_cap is None else require_number("logits_soft_cap", logits_soft_cap)
    if cap < 0:
        raise refusal("logits_soft_cap", cap, "a positive number, or None or 0 for no cap")
    options = {
        "causal": require_flag("causal", causal),
        "scale": None if sm_scale is None else require_number("sm_scale", sm_scale),
        "softcap": cap,
        "invariant": invariant,
    }
    return Setup(operands, out, require_integer("window_left", window_left, -1), options)


def _dtype(name: str, value: Dtype) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in WIDE + FP8:
        raise refusal(name, shown(value), f"one of {', '.join(map(dtype_name, WIDE + FP8))}")
    return dtype


class Wrapper:
    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        graph_buffers: Mapping[str, torch.Tensor | None],
        custom_mask_buf: torch.Tensor | None,
        batch_invariant: bool,
    ) -> None:
        self.device = require_tensor("float_workspace_buffer", workspace).device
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
        self, mask: torch.Tensor | None, packed: torch.Tensor | None, block_sizes: Callable[[], torch.Tensor]
    ) -> torch.Tensor | None:
        """The batch's `mask`. A packed one wins; each request's bits start on a byte, the lowest first."""
        if packed is None:
            if mask is not None and self._near("custom_mask", mask).dtype != torch.bool:
                raise refusal("custom_mask", shown(mask), "bool values")
            return None if mask is None else mask.flatten()
        if self._near("packed_custom_mask", packed).dtype != torch.uint8 or packed.dim() != 1:
            raise refusal("packed_custom_mask", shown(packed), "flat uint8 values")
        sizes, packed = block_sizes(), self._here(packed)
        bits, starts = (torch.nn.functional.pad(n.cumsum(0), (1, 0)) for n in (sizes, (sizes + 7) // 8))
        if is_checked(packed) and starts[-1] > len(packed):
            accepted = f"at least the {int(starts[-1])} bytes of the requests' blocks"
            raise refusal("packed_custom_mask", shown(packed), accepted)
        owner, bit, _ = locate(bits, 8 * len(packed))
        byte = (starts[owner] + bit // 8).clamp(0, len(packed) - 1)
        return (packed[byte] >> bit % 8 & 1).bool()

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
                held[name][: len(table)] = here
        return [held.get(name) for name in tables]

    def _run(
        self,
        tensors: Mapping[str, torch.Tensor],
        out: torch.Tensor | None,
        lse: torch.Tensor | None,
        return_lse: bool,
        lse_base: str,
        lse_layout: str,
        window_left: int | None,
        **options: Any,
    ) -> Result:
        if self._planned is None:
            raise PagefillError("run was called before plan; expected plan first")
        batch, setup = self._planned
        for (name, tensor), (dtype, sizes) in zip(tensors.items(), setup.operands, strict=True):
            if require_tensor(name, tensor).dtype != dtype or tensor.shape[1:] != sizes:
                raise refusal(name, shown(tensor), f"{dtype_name(dtype)} rows of {list(sizes)}, as planned")
        q, k, v = tensors.values()
        require_choice("lse_base", lse_base, ("log2", "ln"))
        heads_first = require_choice("lse_layout", lse_layout, ("NH", "HN")) == "HN"
        lse_shape = (q.shape[1], q.shape[0]) if heads_first else (q.shape[0], q.shape[1])
        if lse is not None and (require_tensor("lse", lse, q.device).shape, lse.dtype) != (
            lse_shape,
            torch.float32,
        ):
            raise refusal("lse", shown(lse), f"float32 of shape {list(lse_shape)}")
        if out is None:
            out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=setup.out_dtype)
        if lse is not None:
            require_writable("lse", lse, {**tensors, "out": require_tensor("out", out)})

        left = setup.window_left if window_left is None else require_integer("window_left", window_left, -1)
        wants_lse = require_flag("return_lse", return_lse) or lse is not None
        options |= setup.options
        result = pagefill.attention(
            q, k, v, batch, window=(left, -1), out=out, return_lse=wants_lse, **options
        )
        if isinstance(result, torch.Tensor):
            return result
        lse = q.new_empty(lse_shape, dtype=torch.float32) if lse is None else lse
        factor = 1 / math.log(2) if lse_base == "log2" else 1.0
        torch.mul(result[1].t() if heads_first else result[1], factor, out=lse)
        return (out, lse) if return_lse else out
