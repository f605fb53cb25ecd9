// While the kernel before ends, the consumers ask L2 for their block's first queries and tiles. That kernel may yet
// write them, which L2 keeps right.
#pragma once
#include "fragments.cuh"
#include "table.cuh"

constexpr int PREFETCHED_TILES = 2;  // more would hold up the blocks that start late

DEVICE void prefetch_queries(const Args& a, const Item& item) {
  if (const Row row(item, item.head, thread()); row.real && thread() < TILE_ROWS)
    UNROLL for (int byte = 0; byte < (Q_SPLIT ? Q_SPLIT : HEAD_SIZE) * Q_BYTES; byte += 128)
      prefetch_line(a.q.data + offset_of(a.q, a.with_token(row, item)) + byte);
  __syncwarp();
}

// Only for a request of one row tile. A longer one's blocks need their queries first, and share their keys in L2.
DEVICE void prefetch_tiles(const Args& a, const Item& item) {
  if (uniform(item.q_len * GROUP) > TILE_ROWS) return;
  ROLLED for (TileIterator iter(item); iter.step < min(iter.stop, iter.start + PREFETCHED_TILES); iter.step++) {
    const KeyLocation box(a, item, iter, item.head, TableRow(a, item).look_up(a, iter, 0));
    if (box.seen && WarpKeys::mine() % (BOX ? BOX : 1) == 0) {
      tma_prefetch(a.k_map, box.coordinate(a, a.k_steps));
      if constexpr (!LATENT && !V_TRANSPOSED) tma_prefetch(a.v_map, box.coordinate(a, a.v_steps));
    }
    __syncwarp();
  }
}
