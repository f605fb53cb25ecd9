// Finds keys in the cache. The planner has checked every entry that is seen, but never sees `key_indices`.
#pragma once
#include "copy.cuh"
#include "row_mask.cuh"
#include "tile_iterator.cuh"

constexpr int KEYS_PER_ENTRY = FORM == TOKEN_TABLE ? 1 : PAGE_SIZE;

DEVICE u32 box_coordinate(const MapSteps& steps, u32 page, u32 row, u32 head) {
  return page * steps.page + row / (BOX ? BOX : 1) * steps.box + head * steps.head;
}

// A request's part of the table.
struct TableRow {
  const char* start;
  u32 base;

  DEVICE TableRow(const Args& a, const Item& item)
      : start(KEY_INDICES ? reinterpret_cast<const char*>(number_at(a.options.key_indices, uniform(item.base), uniform(item.head), 0))
                          : a.entries.data + uniform(item.base * a.entries.size)),
        base(uniform(item.base)) {}

  // For this thread's key of the tile `ahead` steps on.
  DEVICE u32 look_up(const Args& a, const TileIterator& iter, int ahead) const {
    const u32 keys = iter.kv_len;
    const u32 key = iter.first_key(ahead) + WarpKeys::mine();
    if constexpr (FORM == VARLEN) return base + key;
    if constexpr (KEY_INDICES)
      return load_if(key < keys && ahead < iter.stop - iter.step, reinterpret_cast<const u32*>(start) + key * a.options.key_indices.head, ~0u);
    const u64 index = min(key, keys - 1) / KEYS_PER_ENTRY;
    return keys ? __ldg(reinterpret_cast<const u32*>(start + index * a.entries.step)) : 0;
  }
};

// Where this thread's key of a tile lies.
struct KeyLocation {
  static constexpr bool BY_SLOT = FORM == TOKEN_TABLE || FORM == VARLEN;

  u32 entry, first_key, head;
  u32 group;      // of 16 keys, in a transposed V
  bool all_seen;  // every key of the tile is seen by some query
  bool seen;      // this key is; if not, its entry means nothing

  KeyLocation() = default;
  DEVICE KeyLocation(const Args& a, const Item& item, const TileIterator& iter, u32 kv_head, u32 looked_up)
      : entry(looked_up), first_key(iter.first_key()), head(kv_head), all_seen(iter.all_seen()) {
    constexpr int ALIGNED = gcd(TILE_KEYS, WarpKeys::SIZE);
    if constexpr (KEY_INDICES) seen = entry < a.pages * PAGE_SIZE;
    else seen = all_seen || seen_by_item_from<ALIGNED>(a, item, first_key + WarpKeys::first()) >> lane() & 1;
    seen &= WarpKeys::has_mine();
    if constexpr (V_TRANSPOSED) group = u32(item.base) / 16 + item.request + key() / 16;
  }

  DEVICE u32 key() const { return first_key + WarpKeys::mine(); }
  // Within the pool, whatever the entry.
  DEVICE u32 page(const Args& a) const { return min(BY_SLOT ? entry / PAGE_SIZE : entry, a.pages - 1u); }
  DEVICE u32 row() const { return (BY_SLOT ? entry : key()) % PAGE_SIZE; }

  // Of the TMA box that starts here.
  DEVICE u32 coordinate(const Args& a, const MapSteps& steps) const { return box_coordinate(steps, page(a), row(), head); }
  DEVICE i64 offset(const Pool& pool, u32 page, i64 in_page) const {
    const i64 bytes = page * pool.page + fresh(head) * pool.head + in_page;
    return seen ? bytes : UNSEEN;
  }
};
