"""Packs each token's row of a mask or tree mask, window applied, and fits its extent to what is left."""

import triton.language as tl

from pagefill.jit.triton_language import kernel, read_flags, within
from pagefill.planner.stages.words import EXTENT, FAR, REQUEST, ROW_MASK, RULE


@kernel
def pack_bits(
    plan: tl.tensor,
    requests: tl.tensor,
    extents: tl.tensor,
    row_masks_at: tl.int32,
    bits_at: tl.int32,
    rule: tl.int32,
    flags: tl.int64,
    stride: tl.int64,
    left: tl.int32,
    right: tl.int32,
    sinks: tl.int32,
    WORDS: tl.constexpr,
) -> None:
    """The programs along axis 1 share the row of the token along axis 0."""
    token = tl.program_id(0).to(tl.int64)
    row_masks = plan + row_masks_at
    row_mask = row_masks + token * ROW_MASK.WORDS
    extent = extents + token * EXTENT.WORDS
    request = requests + tl.load(extent + EXTENT.REQUEST).to(tl.int64) * REQUEST.WORDS
    q_start = tl.load(request + REQUEST.Q_START)
    q_len = tl.load(request + REQUEST.Q_LEN).to(tl.int32)
    kv_len = tl.load(request + REQUEST.KV_LEN).to(tl.int32)
    position = tl.load(row_mask + ROW_MASK.POSITION)
    unmasked_start = tl.load(extent + EXTENT.UNMASKED_START)
    words = plan + bits_at + tl.load(row_mask + ROW_MASK.OFFSET)

    tree = rule == RULE.TREE_MASK
    first_key = tl.where(tree, kv_len - q_len, 0)  # the key of the row's first flag
    row = tl.load(request + REQUEST.MASK) + (token - q_start) * (kv_len - first_key)
    word_start = tl.load(row_mask + ROW_MASK.WORD_START) + tl.program_id(1) * WORDS
    word_stop = tl.load(row_mask + ROW_MASK.WORD_STOP)
    bit = tl.arange(0, 32)[None, :]
    for first in range(word_start, word_stop, tl.num_programs(1) * WORDS):
        word = first + tl.arange(0, WORDS)
        key = word[:, None] * 32 + bit
        exists = within(key, first_key, kv_len)
        index = (key - first_key).to(tl.int64)
        node = tl.load(
            row_masks + (q_start + index) * ROW_MASK.WORDS + ROW_MASK.POSITION, exists & tree, other=0
        )
        at = tl.where(tree, node, key)
        near = within(at, position - left, position + 1 + right) | ((at < sinks) & (sinks > 0))
        seen = read_flags(flags, (row + index) * stride, exists & near)
        tl.store(words + word, tl.sum(seen.to(tl.int32) << bit, 1), word < word_stop)

        beyond = seen & (key >= sinks)
        hole = exists & ~seen & (key >= unmasked_start)
        tl.atomic_max(extent + EXTENT.SINK_STOP, tl.max(tl.where(seen & ~beyond, key + 1, 0)), sem="relaxed")
        tl.atomic_min(extent + EXTENT.START, tl.min(tl.where(beyond, key, FAR)), sem="relaxed")
        tl.atomic_max(extent + EXTENT.STOP, tl.max(tl.where(beyond, key + 1, 0)), sem="relaxed")
        tl.atomic_min(extent + EXTENT.UNMASKED_STOP, tl.min(tl.where(hole, key, FAR)), sem="relaxed")
