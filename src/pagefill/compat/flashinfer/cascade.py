"""FlashInfer's merges of outputs over disjoint keys, by their lse in base 2."""

import functools
import math

import torch

import pagefill
from pagefill.compat._shared import missing_name, peer_names
from pagefill.errors import refusal, require_tensor, shown
from pagefill.spec.memory import require_writable

__getattr__ = functools.partial(missing_name, __name__)


def _natural(name: str, lse: torch.Tensor) -> torch.Tensor:
    if not require_tensor(name, lse).is_floating_point():
        raise refusal(name, shown(lse), "floats, one for each token and head")
    return lse.float() * math.log(2)


@peer_names(**{"outs[0]": "v_a", "outs[1]": "v_b", "lses[0]": "s_a", "lses[1]": "s_b"})
def merge_state(
    v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Join two outputs `[T, Hq, D]`, each with its lse `[T, Hq]`."""
    out, lse = pagefill.merge([v_a, v_b], [_natural("s_a", s_a), _natural("s_b", s_b)])
    return out, lse.div_(math.log(2))


@peer_names(v_a="v", s_a="s", v_b="v_other", s_b="s_other")
def merge_state_in_place(
    v: torch.Tensor,
    s: torch.Tensor,
    v_other: torch.Tensor,
    s_other: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> None:
    """Join the other into `v` and `s`; with a bool `mask` `[T]`, only for the tokens that it marks."""
    out, lse = merge_state(v, s, v_other, s_other)
    require_writable("v", v, {"s": s})
    require_writable("s", s, {})
    if mask is not None:
        if (require_tensor("mask", mask, v.device).dtype, mask.shape) != (torch.bool, v.shape[:1]):
            raise refusal("mask", shown(mask), f"bool values of shape [{len(v)}]")
        out, lse = out.where(mask[:, None, None], v), lse.where(mask[:, None], s)
    v.copy_(out)
    s.copy_(lse)


@peer_names(**{"outs[0]": "v", "lses[0]": "s", "outs": "v"})
def merge_states(v: torch.Tensor, s: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Join the parts of `v` `[T, parts, Hq, D]`, with lse `[T, parts, Hq]`."""
    if require_tensor("v", v).dim() != 4:
        raise refusal("v", shown(v), "[tokens, parts, heads, head size]")
    if require_tensor("s", s).shape != v.shape[:3]:
        raise refusal("s", shown(s), f"floats of shape {list(v.shape[:3])}")
    out, lse = pagefill.merge(v.transpose(0, 1), _natural("s", s).transpose(0, 1).contiguous())
    return out, lse.div_(math.log(2))
