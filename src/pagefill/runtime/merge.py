"""Runs a checked `merge` call."""

import torch

from pagefill.jit.streams import made_current
from pagefill.runtime.gather_indices import kernels_for
from pagefill.spec.memory import require_writable


def join(outs: list[torch.Tensor], lses: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """`merge` on real tensors of the right shapes."""
    kernels = kernels_for(out.device)
    place = (out.data_ptr(), out.stride(), out.dtype)
    others = {f"outs[{n}]": x for n, x in enumerate(outs) if (x.data_ptr(), x.stride(), x.dtype) != place}
    require_writable("out", out, {**others, "lses": lses})
    if lse.numel():
        with made_current(out.device):
            kernels.merge(outs, lses, out, lse)
