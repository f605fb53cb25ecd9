"""`merge`, the public call."""

from collections.abc import Sequence

import torch

from pagefill.errors import refusal, require_tensor, shown
from pagefill.runtime.merge import join
from pagefill.spec.cache import WIDE, require_elements
from pagefill.spec.limits import check_parts, check_rows
from pagefill.spec.memory import needs_operators

Parts = torch.Tensor | Sequence[torch.Tensor]


def merge(outs: Parts, lses: Parts, *, out: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """`(out, lse)` of attention over the union of disjoint sets of keys, from the results for each.

    A part at lse -inf is neutral, whatever its `out` holds.

    Args:
        outs: A list of `[T, Hq, Dv]`, or those stacked, in bf16, fp16 or fp32.
        lses: A list of fp32 `[T, Hq]` in natural logs, or those stacked.
        out: Where to write, in any of the three dtypes; it may be one of `outs`. By default, like them.
    """
    parts, logs = _listed("outs", outs, 3), _listed("lses", lses, 2)
    _check(parts, logs, out)
    first = parts[0]
    out = first.new_empty(first.shape) if out is None else out
    lse = first.new_empty(first.shape[:2], dtype=torch.float32)
    stacked = lses if isinstance(lses, torch.Tensor) else torch.stack(logs)
    if needs_operators(*parts, stacked, out):
        torch.ops.pagefill.merge(outs=parts, lses=stacked, output=out, lse=lse)
    else:
        join(parts, stacked, out, lse)
    return out, lse


def _listed(name: str, parts: Parts, rank: int) -> list[torch.Tensor]:
    if isinstance(parts, torch.Tensor) and parts.dim() == rank + 1:
        check_parts(name, parts.shape[0])
        parts = require_tensor(name, parts).unbind()
    if not isinstance(parts, (list, tuple)) or len(parts) == 0:
        raise refusal(name, shown(parts), f"one or more tensors of rank {rank}, in a list or stacked")
    check_parts(name, len(parts))
    return [require_tensor(f"{name}[{n}]", part) for n, part in enumerate(parts)]


def _check(outs: list[torch.Tensor], lses: list[torch.Tensor], out: torch.Tensor | None) -> None:
    first = outs[0]
    if first.dim() != 3 or first.dtype not in WIDE or first.shape[2] == 0:
        raise refusal("outs[0]", shown(first), "[T, Hq, Dv] in bfloat16, float16 or float32")
    check_rows("outs[0]", *first.shape)
    if len(lses) != len(outs):
        raise refusal("lses", f"{len(lses)} parts", f"one for each of the {len(outs)} in outs")
    for n, (part, lse) in enumerate(zip(outs, lses, strict=True)):
        if require_tensor(f"outs[{n}]", part, first.device).shape != first.shape or part.dtype != first.dtype:
            raise refusal(f"outs[{n}]", shown(part), f"the like of outs[0], {shown(first)}")
        require_elements(f"outs[{n}]", part)
        if (
            require_tensor(f"lses[{n}]", lse, first.device).shape != first.shape[:2]
            or lse.dtype != torch.float32
        ):
            raise refusal(f"lses[{n}]", shown(lse), f"float32 of shape {list(first.shape[:2])}")
    if out is not None:
        if require_tensor("out", out, first.device).shape != first.shape or out.dtype not in WIDE:
            raise refusal("out", shown(out), f"bfloat16, float16 or float32 of shape {list(first.shape)}")
        require_elements("out", out)
