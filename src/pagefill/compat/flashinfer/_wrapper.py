"""What the paged and ragged wrappers share. A plan is a `Batch` and the options to run it with."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import pagefill
from pagefill.api.shared import upload
from pagefill.cache import FP8, WIDE, dtype_name
from pagefill.compat._shared import locate
from pagefill.compat.flashinfer._functions import LAYOUTS
from pagefill.errors import PagefillError, refusal, require_choice, require_integer, require_tensor, shown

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
    q_sizes: tuple[int, ...],
    k_sizes: tuple[int, ...],
    head_dim_vo: int | None,
    dtypes: tuple[Dtype, Dtype | None, Dtype | None],
    pos_encoding_mode: str,
    window_left: int,
    **options: Any,
) -> Setup:
    require_choice("pos_encoding_mode", pos_encoding_mode, ["NONE"])
    q, kv, out = (
        _dtype(f"{name}_data_type", dtypes[0] if dtype is None else dtype)
        for name, dtype in zip(("q", "kv", "o"), dtypes, strict=True)
    )
    accepted = WIDE if q in FP8 else (q,)
    if out not in accepted:
        raise refusal("o_data_type", dtype_name(out), " or ".join(map(dtype_name, accepted)))
    v_sizes = k_sizes if head_dim_vo is None else (*k_sizes[:-1], head_dim_vo)
    operands = Operand(q, q_sizes), Operand(kv, k_sizes), Operand(kv, v_sizes)
    return Setup(operands, out, require_integer("window_left", window_left, -1), options)


def _dtype(name: str, value: Dtype) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in WIDE + FP8:
        raise refusal(name, shown(value), f"one of {', '.join(map(dtype_name, WIDE + FP8))}")
    return dtype


def flat_mask(
    custom_mask: torch.Tensor | None, packed: torch.Tensor | None, block_sizes: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """The batch's `mask`. A packed one wins; each request's bits start on a byte, the lowest first."""
    if packed is None:
        if custom_mask is not None and require_tensor("custom_mask", custom_mask).dtype != torch.bool:
            raise refusal("custom_mask", shown(custom_mask), "bool values")
        return None if custom_mask is None else custom_mask.flatten()
    if require_tensor("packed_custom_mask", packed).dtype != torch.uint8 or packed.dim() != 1:
        raise refusal("packed_custom_mask", shown(packed), "flat uint8 values")
    sizes = block_sizes()
    packed = packed.to(sizes.device, non_blocking=sizes.is_cuda)
    bits, first_bytes = (torch.nn.functional.pad(n.cumsum(0), (1, 0)) for n in (sizes, (sizes + 7) // 8))
    owner, bit, _ = locate(bits, 8 * len(packed))
    byte = (first_bytes[owner] + bit // 8).clamp(0, len(packed) - 1)
    return (packed[byte] >> bit % 8 & 1).bool()


class Wrapper:
    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        graph_buffers: Mapping[str, torch.Tensor | None] | None,
        custom_mask_buf: torch.Tensor | None,
        batch_invariant: bool,
    ) -> None:
        self.device = require_tensor("float_workspace_buffer", workspace).device
        self._layout = require_choice("kv_layout", kv_layout, LAYOUTS)
        self._invariant = bool(batch_invariant)
        self._planned: tuple[pagefill.Batch, Setup] | None = None
        self._buffers: dict[str, torch.Tensor] | None = None
        if graph_buffers is not None:
            self._buffers = {
                name: require_tensor(f"{name}_buf", buffer, self.device)
                for name, buffer in graph_buffers.items()
            }
            if custom_mask_buf is not None:  # which is for packed bits, and so only gives the size
                bits = 8 * require_tensor("custom_mask_buf", custom_mask_buf).numel()
                self._buffers["custom_mask"] = torch.zeros(bits, dtype=torch.bool, device=self.device)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def _here(self, table: torch.Tensor) -> torch.Tensor:
        uploads = table.is_cpu and self.device.type != "cpu"
        return upload(table, self.device) if uploads else table.to(self.device)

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

        left = setup.window_left if window_left is None else window_left
        options |= setup.options
        result = pagefill.attention(
            q, k, v, batch, window=(left, -1), out=out, return_lse=return_lse or lse is not None, **options
        )
        if isinstance(result, torch.Tensor):
            return result
        lse = q.new_empty(lse_shape, dtype=torch.float32) if lse is None else lse
        factor = 1 / math.log(2) if lse_base == "log2" else 1.0
        torch.mul(result[1].t() if heads_first else result[1], factor, out=lse)
        return (out, lse) if return_lse else out
