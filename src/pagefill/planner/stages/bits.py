"""Packs each token's row of a mask or tree mask, window applied, and fits its extent to what is left."""

import triton.language as tl

from pagefill.jit.triton_language import jit, read_flags, within
from pagefill.kv.spans import FAR
from pagefill.planner.stages.args import EXTENT, REQUEST, ROW_MASK, RULE, Args, wide, words_at


@jit
def pack_bits(a: Args, B: tl.constexpr) -> None:
    """Several programs may share a token's row."""
    token, sharer, sharers = (
        tl.program_id(0) % a.tokens,
        tl.program_id(0) // a.tokens,
        tl.num_programs(0) // a.tokens,
    )
    _, left, right, sinks = a.rule.masking
    row_masks = words_at(a, a.layout.row_masks_at)
    row_mask = row_masks + token * ROW_MASK.WORDS
    extent = words_at(a, a.layout.extents_at) + token * EXTENT.WORDS
    request = words_at(a, a.layout.requests_at) + tl.load(extent + EXTENT.REQUEST) * REQUEST.WORDS
    q_start = tl.load(request + REQUEST.Q_START)
    q_len = tl.load(request + REQUEST.Q_LEN)
    kv_len = tl.load(request + REQUEST.KV_LEN)
    position = tl.load(row_mask + ROW_MASK.POSITION)
    unmasked_start = tl.load(extent + EXTENT.UNMASKED_START)
    words = words_at(a, a.layout.bits_at) + tl.load(row_mask + ROW_MASK.OFFSET)

    tree = a.rule.kind == RULE.TREE_MASK
    first_key = tl.where(tree, kv_len - q_len, 0)  # the key of the row's first flag
    row = tl.load(wide(request + REQUEST.MASK)) + (token - q_start).to(tl.int64) * (kv_len - first_key)
    word_start = tl.load(row_mask + ROW_MASK.WORD_START) + sharer * B.words
    word_stop = tl.load(row_mask + ROW_MASK.WORD_STOP)
    bit = tl.arange(0, 32)[None, :]
    for first in range(word_start, word_stop, sharers * B.words):
        word = first + tl.arange(0, B.words)
        key = word[:, None] * 32 + bit
        exists = within(key, first_key, kv_len)
        index = (key - first_key).to(tl.int64)
        node = tl.load(
            row_masks + (q_start + index) * ROW_MASK.WORDS + ROW_MASK.POSITION, exists & tree, other=0
        )
        at = tl.where(tree, node, key)
        near = within(at, position - left, position + 1 + right) | ((at < sinks) & (sinks > 0))
        seen = read_flags(a.rule.data, row + index, exists & near)
        tl.store(words + word, tl.sum(seen.to(tl.int32) << bit, 1), word < word_stop)

        beyond = seen & (key >= sinks)
        hole = exists & ~seen & (key >= unmasked_start)
        tl.atomic_max(extent + EXTENT.SINK_STOP, tl.max(tl.where(seen & ~beyond, key + 1, 0)), sem="relaxed")
        tl.atomic_min(extent + EXTENT.START, tl.min(tl.where(beyond, key, FAR)), sem="relaxed")
        tl.atomic_max(extent + EXTENT.STOP, tl.max(tl.where(beyond, key + 1, 0)), sem="relaxed")
        tl.atomic_min(extent + EXTENT.UNMASKED_STOP, tl.min(tl.where(hole, key, FAR)), sem="relaxed")
