"""Writes each token's row mask and extent, as far as they are ranges. `bits` adds the rest."""

import triton.language as tl

from pagefill.jit.triton_language import clip, jit, read_at, read_flags
from pagefill.kv.spans import FAR
from pagefill.planner.stages.args import EXTENT, REQUEST, ROW_MASK, RULE, Args, last_at_most, wide, words_at
from pagefill.planner.stages.ranges import join_sinks, tidy


@jit
def count_flags(a: Args, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    total = tl.zeros_like(length)
    for first in range(0, tl.max(length, 0), 128):
        index = first + tl.arange(0, 128)[None, :]
        row = read_flags(a.rule.data, start[:, None] + index, index < length[:, None])
        total += tl.sum(row.to(tl.int32), 1)
    return total


@jit
def describe_row_masks(a: Args, B: tl.constexpr) -> None:
    count, requests, rule, data = (
        a.table.requests,
        words_at(a, a.layout.requests_at),
        a.rule.kind,
        a.rule.data,
    )
    _, left, right, sinks = a.rule.masking
    token = tl.program_id(0).to(tl.int64) * B.tokens + tl.arange(0, B.tokens)
    b = last_at_most(requests + REQUEST.Q_START, REQUEST.WORDS, token, token * 0, count + 1, count)
    request = requests + b * REQUEST.WORDS
    q_len = tl.load(request + REQUEST.Q_LEN)
    kv_len = tl.load(request + REQUEST.KV_LEN)
    i = token - tl.load(request + REQUEST.Q_START)
    sound = (b < count) & (tl.load(request + REQUEST.FLAGGED) == 0)
    tree = sound & (rule == RULE.TREE_MASK)
    masked = sound & (rule == RULE.MASK)
    ranged = sound & (rule == RULE.KEY_RANGES)

    prefix = kv_len - q_len
    row = tl.load(wide(request + REQUEST.MASK)) + i * tl.where(tree, q_len, kv_len)
    depth = count_flags(a, row, tl.where(tree, q_len, 0)) - 1
    position = tl.where(sound, prefix + tl.where(tree, depth, i), 0)

    # The rule's own range. A mask has none, but counts as unmasked throughout until `bits` finds a hole.
    rule_start = clip(read_at(data, token * a.rule.row_stride, ranged), 0, kv_len)
    rule_stop = read_at(data, token * a.rule.row_stride + data.stride, ranged)
    rule_stop = clip(tl.where(tree, prefix, tl.where(masked, kv_len, rule_stop)), 0, kv_len)
    start, stop = tidy(tl.maximum(rule_start, position - left), tl.minimum(rule_stop, position + 1 + right))
    sink_start, sink_stop = tidy(rule_start, tl.minimum(rule_stop, sinks))
    unmasked_start, unmasked_stop = join_sinks(sink_start, sink_stop, start, stop)
    start, stop = tidy(start, tl.where(masked, 0, stop))
    sink_stop = tl.where(masked, 0, sink_stop)

    word_start = tl.where(tree, rule_stop // 32, 0)
    word_stop = tl.where(tree | masked, tl.cdiv(kv_len, 32), 0)
    offset = tl.where(tree | masked, row // 32 + 2 * token - word_start, 0)

    kept = token < a.tokens
    row_mask = words_at(a, a.layout.row_masks_at) + token * ROW_MASK.WORDS
    tl.store(row_mask + ROW_MASK.POSITION, position, kept)
    tl.store(row_mask + ROW_MASK.START, start, kept)
    tl.store(row_mask + ROW_MASK.STOP, stop, kept)
    tl.store(row_mask + ROW_MASK.SINK_START, sink_start, kept)
    tl.store(row_mask + ROW_MASK.SINK_STOP, sink_stop, kept)
    tl.store(row_mask + ROW_MASK.WORD_START, word_start, kept)
    tl.store(row_mask + ROW_MASK.WORD_STOP, word_stop, kept)
    tl.store(row_mask + ROW_MASK.OFFSET, offset, kept)
    extent = words_at(a, a.layout.extents_at) + token * EXTENT.WORDS
    tl.store(extent + EXTENT.REQUEST, b, kept)
    tl.store(extent + EXTENT.SINK_STOP, sink_stop, kept)
    tl.store(extent + EXTENT.START, tl.where(start < stop, start, FAR), kept)
    tl.store(extent + EXTENT.STOP, stop, kept)
    tl.store(extent + EXTENT.UNMASKED_START, unmasked_start, kept)
    tl.store(extent + EXTENT.UNMASKED_STOP, unmasked_stop, kept)
