// Asks L2 for the first tiles of the first wave of items, while the kernel before ends and the producers start.
//
// That kernel may be the planner, or may write the table, so whatever is read here may be junk. Every index is
// therefore bounded by the arguments alone, and nothing is kept: junk costs only a useless prefetch.
#pragma once
#include "table.cuh"

// A warp for each tile, and a lane for each of its boxes.
DEVICE void prefetch_tile(const Args& a, int ahead) {
  const u32 records = min(u32(load_uncached(&a.plan().records)), u32(a.max_records));
  const QueuePlace place(a, blockIdx.x, min(u32(load_uncached(&a.plan().by_head)), records));
  if (place.record >= records) return;
  Item item;
  static_cast<Record&>(item) = load_uncached(&a.plan().record(place.record));
  const TileIterator iter(item);

  KeyLocation box;
  const u32 key = iter.first_key(ahead) + lane() * BOX;
  if (ahead >= item.steps || lane() * BOX >= TILE_KEYS || key >= item.kv_len) return;
  if constexpr (FORM == VARLEN) {
    box.entry = item.base + key;
  } else {
    const u64 offset = item.base * a.entries.size + u64(key / KEYS_PER_ENTRY) * a.entries.step;
    if (a.entries.last < 0 || offset > a.entries.last) return;
    box.entry = load_uncached(reinterpret_cast<const u32*>(a.entries.data + offset));
  }
  if (PAGE_SIZE == 1 && u64(box.entry) + BOX > a.pages) return;
  const u32 page = box.page(a), row = (KeyLocation::BY_SLOT ? box.entry : key) % PAGE_SIZE;
  tma_prefetch(a.k_map, box_coordinate(a.k_steps, page, row, place.head));
  if constexpr (!LATENT && !V_TRANSPOSED) tma_prefetch(a.v_map, box_coordinate(a.v_steps, page, row, place.head));
}
