"""`cache_leftpad`, `seqused_q` and `attention_chunk`, as the range of keys that each query sees."""

import torch

from pagefill.compat._flash.keys import Keys
from pagefill.compat._flash.rows import Rows
from pagefill.compat._tokens import locate, mark_bad, vector
from pagefill.errors import require_tensor
from pagefill.spec.masking import FAR


def check_spans(q: Rows, keys: Keys, leftpad: torch.Tensor | None, used: torch.Tensor | None) -> None:
    """Check the two against the lengths, before any new token counts."""
    device, requests = q.values.device, len(q.bounds) - 1
    require_tensor("cu_seqlens_q", q.bounds, device)
    lens = require_tensor("kv_lens", keys.lengths(), device)
    if leftpad is not None:
        sound = (vector("cache_leftpad", leftpad, requests, device) >= 0) & (leftpad <= lens)
        keys.lens = lens = mark_bad(lens, sound, "cache_leftpad", leftpad, "0 to the request's cached keys")
    if used is not None:
        sound = (vector("seqused_q", used, requests, device) >= 0) & (used <= q.bounds.diff())
        keys.lens = mark_bad(lens, sound, "seqused_q", used, "0 to the request's rows of q")


def key_ranges(
    q: Rows,
    lens: torch.Tensor,
    leftpad: torch.Tensor | None,
    used: torch.Tensor | None,
    window: tuple[int, int],
    chunk: int,
) -> torch.Tensor:
    """`[T, 2]`. The window is in them too, since `used` moves the queries' positions; causal is `right=0`."""
    owner, place, _ = locate(q.bounds, len(q.values))
    first = 0 if leftpad is None else leftpad[owner]
    q_len, kv_len = (q.bounds.diff() if used is None else used)[owner], lens[owner] - first
    position = kv_len - q_len + place
    left, right = (FAR if side < 0 else min(side, FAR) for side in window)
    start, stop = (position - left).clamp(min=0), (position + right + 1) * (place < q_len)
    if chunk:
        chunk_start = position - position % chunk
        start, stop = start.maximum(chunk_start), stop.minimum(chunk_start + chunk)
    return torch.stack([start + first, stop + first], 1)
