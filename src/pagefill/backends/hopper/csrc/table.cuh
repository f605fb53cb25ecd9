// Finds keys in the cache. The planner has checked every entry that is seen.
#pragma once
#include "copy.cuh"
#include "sight.cuh"

// A request's part of the table.
struct Entries {
  const char* start;
  u32 base, keys;

  DEVICE Entries(const Args& a, const Item& item) : start(a.entries + item.base * a.entry_bytes), base(item.base), keys(item.kv_len) {}

  // For this thread's key of a tile. The result is not needed until a step later.
  DEVICE u32 look_up(const Args& a, int first_key) const {
    const u32 key = first_key + KeyShare::mine();
    if constexpr (FORM == VARLEN) return base + key;
    const u64 index = min(key, keys - 1) / (FORM == TOKEN_TABLE ? 1 : PAGE_SIZE);
    return keys ? __ldg(reinterpret_cast<const u32*>(start + index * a.entry_stride)) : 0;
  }
};

// Where this thread's key of a tile lies.
struct Place {
  u32 page, row, head;
  bool whole;  // the tile is
  bool seen;   // the key is, by some query; if not, `page` means nothing

  Place() = default;
  DEVICE Place(const Args& a, const Item& item, const Walk& walk, u32 kv_head, u32 entry) : head(kv_head), whole(walk.whole()) {
    constexpr bool BY_SLOT = FORM == TOKEN_TABLE || FORM == VARLEN;
    constexpr int ALIGNED = gcd(TILE_KEYS, KeyShare::SIZE);
    const int first = walk.first_key();
    page = min(BY_SLOT ? entry / PAGE_SIZE : entry, a.pages - 1u);  // in bounds even if the table changed after planning
    row = (BY_SLOT ? entry : first + KeyShare::mine()) % PAGE_SIZE;
    seen = whole || seen_by_item_from<ALIGNED>(a, item, first + KeyShare::first()) >> lane() & 1;
    seen &= KeyShare::i_have_one();
  }

  // Of the box that starts here.
  DEVICE u32 coordinate(const Pool& pool) const {
    return page * pool.mapped.page + row / (BOX ? BOX : 1) * pool.mapped.box + head * pool.mapped.head;
  }
  DEVICE i64 offset(const Pool& pool, i64 in_page) const { return seen ? page * pool.page + head * pool.head + in_page : UNSEEN; }
};
