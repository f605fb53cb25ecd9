// Steps through an item's key tiles: the sink tokens' tiles, then those from the window's start on.
#pragma once
#include "smem.cuh"

// Whether the row max must not lag; softmax.cuh says why. With `key_indices`, a prompt's items look like decodes. A
// request's own decode is left to lag where there is a decode queue, since the other work wants its SM.
DEVICE bool needs_true_max(const Item& item) {
  if constexpr (INVARIANT || FP8_LOOP) return false;
  if constexpr (V_LAGS_K && !LAZY_MAX) return true;  // every tile takes a maximum anyway
  if constexpr (KEY_INDICES) return false;
  return uniform(item.is_decode() & (item.members > 0 | decode_workers() == 0));
}

// Its values are the same in every lane, and ptxas is told so.
struct TileIterator {
  int step, stop, sink_steps, gap, unmasked_start, unmasked_stop, seen_start, kv_len;
  int start, opening;  // the first value of `step`, and the item's step that it stands for
  bool true_max;

  DEVICE explicit TileIterator(const Item& item)
      : step(uniform(item.first_step)),
        stop(uniform(item.first_step + item.steps)),
        sink_steps(HAS_SINK_TILES ? uniform(item.sink_steps) : 0),
        gap(HAS_SINK_TILES || RULE != NONE ? uniform(item.gap) : 0),
        unmasked_start(WINDOW || RULE != NONE ? uniform(item.unmasked_start) : 0),
        unmasked_stop(uniform(item.unmasked_stop)),
        seen_start(WINDOW ? uniform(item.seen_start) : 0),
        kv_len(uniform(item.kv_len)),
        true_max(needs_true_max(item)) {
    // If two tiles at the end need a mask, some rows see nothing of the last, and would get no row max from it.
    const bool last_tile_first = LAST_TILE_FIRST && stop - 1 + gap == unmasked_stop;
    opening = last_tile_first ? stop - 1 : step;
    step -= last_tile_first;
    stop -= last_tile_first;
    start = step;
  }

  DEVICE bool done() const { return step >= stop; }
  DEVICE bool at_first() const { return step == start; }
  DEVICE bool at_last() const { return step + 1 == stop; }
  DEVICE int tile(int ahead = 0) const {
    const int planned = LAST_TILE_FIRST && step + ahead == start ? opening : step + ahead;
    return planned + (HAS_SINK_TILES && planned < sink_steps ? 0 : gap);
  }
  DEVICE int first_key(int ahead = 0) const { return tile(ahead) * TILE_KEYS; }
  // Every row sees every key of the tile, so it needs no mask. The plan cannot know that of `key_indices`.
  DEVICE bool unmasked() const { return !KEY_INDICES && unmasked_start <= tile() && tile() < unmasked_stop; }
  // How many unmasked tiles come next. Only with LAST_TILE_FIRST may they include the last step.
  DEVICE int unmasked_run() const {
    const int end = stop - !LAST_TILE_FIRST;
    const int last = HAS_SINK_TILES && step < sink_steps ? min(sink_steps, end) : end;
    return unmasked() ? min(last - step, unmasked_stop - tile()) : 0;
  }
  // Every key of the tile is seen by some query, so it can be loaded as it lies. Without a rule, a key past those
  // that these rows see is a later query's own. The loops over unmasked tiles count on this holding for them,
  // though sink tokens can make one unmasked that begins before `seen_start`.
  DEVICE bool all_seen() const {
    const bool within = RULE == NONE && seen_start <= first_key() && first_key() + TILE_KEYS <= kv_len;
    return within || ((RULE != NONE || WINDOW) && unmasked());
  }
};
