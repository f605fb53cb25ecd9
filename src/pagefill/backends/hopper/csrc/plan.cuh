// The plan, as planner/plan_format.py lays it out and explains it.
#pragma once
#include "config.cuh"

constexpr int WHOLE = -1, FLAGGED = -2;

struct alignas(16) Record {
  int q_start, q_len, kv_len, first_row;
  int first_step, steps, sink_steps, gap;
  int unmasked_start, unmasked_stop, seen_start, seen_stop;
  int sink_stop, part, merge, request;
  i64 base, unused;
};

struct alignas(16) Merge { int q_start, q_len, first_row, first_part, parts; };

struct alignas(16) RowMask { int position, start, stop, sink_start, sink_stop, word_start, word_stop, offset; };

struct alignas(64) Plan {
  int records, merges, merges_at, row_masks_at, bits_at, decode_records, decode_workers, by_head;

  template <class T> DEVICE const T* at(int word) const { return reinterpret_cast<const T*>(&records + word); }
  DEVICE const Record& record(int index) const { return reinterpret_cast<const Record*>(this + 1)[index]; }
  DEVICE const Merge& merge(int index) const { return at<Merge>(merges_at)[index]; }
  DEVICE const RowMask& row_mask(int token) const { return at<RowMask>(row_masks_at)[token]; }
  DEVICE const u32* bits() const { return at<u32>(bits_at); }
};

// A record for one KV head. One with no steps ends a block's work.
struct Item : Record {
  int head;

  DEVICE int prefix() const { return kv_len - q_len; }
  DEVICE int real_rows() const { return q_len * GROUP - first_row; }  // may exceed the tile
};

// A packed row: the heads of a group, then the tokens. Rows past the request's end stand in for its last token.
struct Row {
  bool real;
  int index, token, q_head;  // `index` counts the request's tokens, `token` those of q

  template <class Tile>
  DEVICE Row(const Tile& tile, int kv_head, u32 row_in_tile) {
    const u32 row = tile.first_row + row_in_tile;
    real = row / GROUP < tile.q_len;
    index = min(int(row / GROUP), tile.q_len - 1);
    token = tile.q_start + index;
    q_head = kv_head * GROUP + row % GROUP;
  }
};

// An item's walk over its key tiles. Its values are the same in every lane, and ptxas is told so.
struct Walk {
  int step, stop, sink_steps, gap, unmasked_start, unmasked_stop, seen_start, kv_len;
  int start, opening;  // the first value of `step`, and the item's step that it stands for

  DEVICE explicit Walk(const Item& item)
      : step(uniform(item.first_step)),
        stop(uniform(item.first_step + item.steps)),
        sink_steps(WINDOWED ? uniform(item.sink_steps) : 0),
        gap(WINDOWED || RULE != NONE ? uniform(item.gap) : 0),
        unmasked_start(WINDOWED || RULE != NONE ? uniform(item.unmasked_start) : 0),
        unmasked_stop(uniform(item.unmasked_stop)),
        seen_start(WINDOWED ? uniform(item.seen_start) : 0),
        kv_len(uniform(item.kv_len)) {
    // If two tiles at the end need a mask, some rows see nothing of the last, and would get no peak from it.
    const bool last_first = LAST_FIRST && stop - 1 + gap == unmasked_stop;
    opening = last_first ? stop - 1 : step;
    step -= last_first, stop -= last_first, start = step;
  }

  DEVICE bool done() const { return step >= stop; }
  DEVICE bool at_first() const { return step == start; }
  DEVICE bool at_last() const { return step + 1 == stop; }
  DEVICE int tile(int ahead = 0) const {
    const int planned = LAST_FIRST && step + ahead == start ? opening : step + ahead;
    return planned + (WINDOWED && planned < sink_steps ? 0 : gap);
  }
  DEVICE int first_key(int ahead = 0) const { return tile(ahead) * TILE_KEYS; }
  // Every row sees every key of the tile, so it needs no mask.
  DEVICE bool unmasked() const { return unmasked_start <= tile() && tile() < unmasked_stop; }
  // How many unmasked tiles come next. Only with LAST_FIRST may they include the last step.
  DEVICE int unmasked_run() const {
    const int end = stop - !LAST_FIRST, last = WINDOWED && step < sink_steps ? min(sink_steps, end) : end;
    return unmasked() ? min(last - step, unmasked_stop - tile()) : 0;
  }
  // Every key of the tile is seen by some query, so it can be loaded as it lies. Without a rule, a key past those
  // that these rows see is a later query's own. The loops over unmasked tiles count on those being whole,
  // though sink tokens can make one unmasked that begins before `seen_start`.
  DEVICE bool whole() const {
    const bool within = RULE == NONE && seen_start <= first_key() && first_key() + TILE_KEYS <= kv_len;
    return within || ((RULE != NONE || WINDOWED) && unmasked());
  }
};
