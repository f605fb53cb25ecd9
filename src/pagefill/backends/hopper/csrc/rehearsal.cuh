// In an engine, the weights between two layers push this kernel's code out of every cache. A short item then spends
// half of its time fetching instructions from memory, one miss after another, and no instruction prefetches code. So
// blocks that have no item go through the motions of one, and bring its code into L2 while the others wait for K.
// They load no tile, and store nothing.
#pragma once
#include "args.cuh"

constexpr bool REHEARSES = FEW_ROWS_LOOP || WIDE_LOOP;  // in other builds, an item with no rows is skipped

DEVICE bool is_idle(const Args& a) { return int(blockIdx.x) >= uniform(a.items()); }
DEVICE bool rehearses(const Args& a) { return REHEARSES && is_idle(a); }

// By one warp, in place of the empty first item. Its rows lie past the end of a request of no keys.
DEVICE void invent_item() {
  Item& item = item_slot(0);
  item.steps = blockIdx.x / 2 % 2;  // the others start at the merge
  item.partial = header().partial_rows > 0 ? 0 : -1;
  item.q_len = 1;
  item.first_row = GROUP;
  item.head = 0;
  item_slot(1).steps = 0;
}

// By the producer: says that the queries and the one tile have come, and then that no item follows.
DEVICE void pretend_to_load() {
  const QueryRing queries;
  arrive_warp(queries.full());
  arrive_warp(KeyRing().full());
  if constexpr (!LATENT) arrive_warp(ValueRing().full());
  if constexpr (HAS_METADATA) arrive_warp(MetadataRing().full());
  queries.next().wait_empty();
  arrive_warp(queries.full());
}
