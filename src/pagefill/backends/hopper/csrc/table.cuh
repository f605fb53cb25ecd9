// Finds keys in the cache. The planner has checked every entry that is seen.
#pragma once
#include "copy.cuh"
#include "sight.cuh"

// Reads the table for this thread's key of a tile. The result is not needed until a step later.
DEVICE u32 look_up(const Args& a, const Item& item, int first_key) {
  const u32 key = first_key + KeyShare::mine();
  if constexpr (FORM == VARLEN) return item.base + key;
  const char* entry = a.entries + item.base * a.entry_bytes + (FORM == TOKEN_TABLE ? key : key / PAGE_SIZE) * a.entry_stride;
  return load_if(key < item.kv_len, reinterpret_cast<const u32*>(entry), 0u);
}

// Where this thread's key of a tile lies.
struct Place {
  u32 page, row;
  bool seen;  // by some query; if not, `page` means nothing

  DEVICE Place(const Args& a, const Item& item, const Walk& walk, u32 entry) {
    constexpr bool BY_SLOT = FORM == TOKEN_TABLE || FORM == VARLEN;
    const int first = walk.first_key();
    page = min(BY_SLOT ? entry / PAGE_SIZE : entry, a.pages - 1u);  // in bounds even if the table changed after planning
    row = (BY_SLOT ? entry : first + KeyShare::mine()) % PAGE_SIZE;
    constexpr int ALIGNED = TILE_KEYS == 4 * KeyShare::SIZE ? KeyShare::SIZE : 1;
    seen = walk.whole() || seen_by_item_from<ALIGNED>(a, item, first + KeyShare::first()) >> lane() & 1;
    seen &= KeyShare::i_have_one();
  }

  DEVICE i64 offset(const Pool& pool, int head, i64 in_page) const {
    return seen ? page * pool.page + head * pool.head + in_page : UNSEEN;
  }
  DEVICE i64 key_offset(const Args& a, int head) const { return offset(a.k, head, row * (VECTORIZED ? 16 : a.k.row)); }
  DEVICE i64 value_offset(const Args& a, int head) const {
    const i64 by_channel = row / KEYS_A_CHUNK * (VALUE_SIZE * 16ll) + row % KEYS_A_CHUNK * KV_BYTES;
    return offset(a.v, head, VECTORIZED ? by_channel : row * a.v.row);
  }
};
