"""Decode context parallelism: ranks that share one KV head each hold a share of every request's keys."""

from typing import Any

import torch
from vllm.distributed.parallel_state import get_dcp_group

import pagefill


def attend_across_ranks(
    query: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: pagefill.Batch,
    out: torch.Tensor,
    sink_logits: torch.Tensor | None = None,
    **options: Any,
) -> None:
    """Attend for every rank's query heads over this rank's keys, and merge the parts of this rank's heads."""
    group = get_dcp_group()
    queries = group.all_gather(query.contiguous().view(torch.uint8), dim=1).view(query.dtype)  # FP8 as bytes
    partial = out.new_empty(*queries.shape[:2], out.shape[2])
    _, lse = pagefill.attention(queries, k, v, batch, out=partial, return_lse=True, **options)
    outs, lses = _to_own_ranks(partial, group), _to_own_ranks(lse, group)
    if sink_logits is not None:  # one more part, which has no value
        outs.append(torch.zeros_like(out))
        lses.append(sink_logits.float().expand_as(lses[0]))
    pagefill.merge(outs, lses, out=out)


def _to_own_ranks(partial: torch.Tensor, group: Any) -> list[torch.Tensor]:
    """From `[T, ranks * Hq, ...]` on each rank, every rank's `[T, Hq, ...]` for this one's heads."""
    sent = partial.unflatten(1, (group.world_size, -1)).transpose(0, 1).contiguous()
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group.device_group)
    return list(received)
