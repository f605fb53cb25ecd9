"""Which keys a window and its sink tokens leave, and which tiles hold them."""

import triton.language as tl

from pagefill.jit.structs import Struct
from pagefill.jit.triton_language import clip, jit


@jit
def seen_by_any(
    first: tl.tensor, last: tl.tensor, kv_len: tl.tensor, masking: Struct
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Without a rule, the queries at `first` to `last` see keys [0, sink_stop) and [start, stop)."""
    limit = tl.where(masking.causal != 0, clip(last + 1, 0, kv_len), kv_len)
    start, stop = tl.maximum(first - masking.left, 0), tl.minimum(last + 1 + masking.right, limit)
    return tl.minimum(masking.sink_tokens, limit), start, stop


@jit
def join_sinks(
    sink_start: tl.tensor, sink_stop: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[start, stop), widened by the sink tokens if they touch it. Neither starts before `sink_start`."""
    touch = (sink_start < sink_stop) & (start <= sink_stop)
    return tl.where(touch, sink_start, start), tl.where(touch, tl.maximum(stop, sink_stop), stop)


@jit
def tidy(start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same range, but (0, 0) if it is empty."""
    return tl.where(start < stop, start, 0), tl.where(start < stop, stop, 0)


@jit
def walk(
    sink_stop: tl.tensor, start: tl.tensor, stop: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(steps, sink_steps, gap) that meet each tile of [0, sink_stop) and [start, stop) once."""
    start, stop = tidy(start, stop)
    sink_steps = tl.cdiv(sink_stop, width)
    gap = tl.maximum(start // width - sink_steps, 0)
    return tl.maximum(tl.cdiv(stop, width) - gap, sink_steps), sink_steps, gap
