// Which keys a token sees.
#pragma once
#include "args.cuh"

// Without a rule, it follows from the token's position.
DEVICE RowMask row_mask_of(const Args& a, const Item& item, const Row& row) {
  if constexpr (RULE != NONE) return a.plan().row_mask(row.token);
  const int position = item.prefix() + row.index;
  const int stop = CAUSAL ? position + 1 : item.kv_len;
  if constexpr (!WINDOW) return {position, 0, stop};
  return {position, max(position, 0) - a.left, min(stop, position + 1 + a.right), 0, min(stop, a.sink_tokens)};
}

// Bit i is set if start <= i < stop.
DEVICE u32 bits_between(int start, int stop) {
  const auto below = [](int end) { return __funnelshift_lc(~0u, 0, max(end, 0)); };
  return below(stop) & ~below(start);
}

// Bit i is set if key `first + i` is seen. `first` is a multiple of ALIGNED.
template <int ALIGNED>
DEVICE u32 seen_from(const Args& a, const RowMask& row_mask, int first) {
  u32 bits = bits_between(row_mask.start - first, row_mask.stop - first);
  if constexpr (WINDOW) bits |= bits_between(row_mask.sink_start - first, row_mask.sink_stop - first);
  if constexpr (RULE == MASK || RULE == TREE_MASK) {
    const auto word = [&](int w) {
      return load_if(row_mask.word_start <= w && w < row_mask.word_stop, a.plan().bits() + (row_mask.offset + w), 0u);
    };
    bits |= ALIGNED % 32 == 0 ? word(first >> 5) : __funnelshift_r(word(first >> 5), word((first >> 5) + 1), first);
  }
  return bits;
}

// The same for any token of the item. All lanes call it together.
template <int ALIGNED>
DEVICE u32 seen_by_item_from(const Args& a, const Item& item, int first) {
  if constexpr (RULE == NONE)
    return bits_between(item.seen_start - first, item.seen_stop - first) | bits_between(0, item.sink_stop - first);
  const int last = uniform(Row(item, 0, TILE_ROWS - 1).token);
  u32 bits = 0;
  ROLLED for (int token = uniform(Row(item, 0, 0).token); token <= last; token += 32)
    bits |= seen_from<ALIGNED>(a, a.plan().row_mask(min(token + int(lane()), last)), first);
  return __reduce_or_sync(ALL_LANES, bits);
}
