// The producer warpgroup: takes items from the queue and loads what the consumers will need for them.
#pragma once
#include "kv_loader.cuh"
#include "queue.cuh"

template <bool FIRST_ITEM = false>
DEVICE void load_queries(const Args& a, const Item& item, QueryRing& ring) {
  constexpr int ROWS = gcd(TILE_ROWS, 128);  // at a time
  using Rows = WarpRows<ROWS, 8>;
  ring.wait_empty();
  ROLLED for (int first = 0; first < TILE_ROWS; first += ROWS) {
    const Row row = a.with_token(Row(item, item.head, first + Rows::mine()), item);
    const i64 offset = row.real ? offset_of(a.q, row) : UNSEEN;
    const u32 tile = ring.tile() + QueryTile::at(first, 0);
    if constexpr (FIRST_ITEM) {
      force_evaluation(u32(offset));
      wait_for_previous_kernel();
    }
    copy_rows<QueryTile, Rows, (Q_SPLIT ? Q_SPLIT : HEAD_SIZE) * Q_BYTES>(tile, a.q.data, offset);
    if constexpr (Q_SPLIT) {
      const Numbers& rest = a.options.q_rest;
      const char* data = reinterpret_cast<const char*>(rest.data) - Q_SPLIT * Q_BYTES;
      const i64 rest_offset = row.real ? (row.token * rest.outer + row.q_head * rest.inner) * Q_BYTES : UNSEEN;
      copy_rows<QueryTile, Rows, HEAD_SIZE * Q_BYTES, 16, Q_SPLIT * Q_BYTES>(tile, data, rest_offset);
    }
  }
  arrive_after_cp_async(ring.full());
  ring.advance();
}

// This thread's key's share of the tile's KeyMetadata.
struct MetadataOfKey {
  float k_scale, v_scale;
  int position;
  bool seen;

  DEVICE MetadataOfKey(const Args& a, Item& item, const KeyLocation& location) {
    if constexpr (KEY_INDICES) {
      seen = location.seen;
      if (WarpKeys::has_mine() && !location.seen && int(location.entry) >= 0) item.flagged = true;  // beyond the pool
    }
    if constexpr (K_SCALE_PER_KEY)
      k_scale = load_if(location.seen, number_at(a.options.k_scale, location.page(a), location.row(), location.head), 0.f);
    if constexpr (V_SCALE_PER_KEY)
      v_scale = load_if(location.seen, number_at(a.options.v_scale, location.page(a), location.row(), location.head), 0.f);
    if constexpr (POSITION_PER_KEY) {
      const int key = location.key();
      const int index = key - item.prefix();
      position = location.seen && index >= 0 ? a.plan().row_mask(item.q_start + index).position : key;
    }
  }

  DEVICE void store(MetadataRing& ring) const {
    ring.wait_empty();
    if (const u32 mine = ring.tile() + WarpKeys::mine() * 4; WarpKeys::has_mine()) {
      if constexpr (K_SCALE_PER_KEY) in_shared<float>(mine + KeyMetadata::K_SCALES) = k_scale;
      if constexpr (V_SCALE_PER_KEY) in_shared<float>(mine + KeyMetadata::V_SCALES) = v_scale;
      if constexpr (POSITION_PER_KEY) in_shared<int>(mine + KeyMetadata::POSITIONS) = position;
      if constexpr (KEY_INDICES) in_shared<float>(mine + KeyMetadata::SEEN) = seen;
    }
    arrive_warp(ring.full());
    ring.advance();
  }
};

// Where all SMs decode, memory is about 3% slower if they fill their rings with tiles that are on their way. So a stage
// is left empty. A loop that skips the row max needs no such throttle: it holds each K for a tile longer.
DEVICE bool is_throttled(const TileIterator& iter) {
  return LAZY_MAX && !WIDENS && iter.true_max && uniform(decode_workers()) == 0;
}

// Tiles are loaded in the order in which consumers use them, so a full ring never holds up a tile that is needed
// sooner. For the 16-bit main loop that puts each V but the block's first after the next K, even the next item's.
// Queries that stay in shared memory follow the item's first tiles, since their one stage is in use until the item
// before has ended.
DEVICE void produce(const Args& a) {
  constexpr bool TRANSPOSES = FP8_MMA && CONVERTS_VALUES;
  constexpr bool DRAWS_EARLY = !TRANSPOSES && CONSUMERS < 3;  // those leave no register to hold a ticket in
  Loader<Keys> keys;
  Loader<Values> values;
  Converter<Values> converter;
  QueryRing queries = QueryRing().next();  // a consumer loads the first item's
  MetadataRing metadata;
  KeyLocation previous;
  int tiles = 0, ticket = 0;

  // At the loop's end, this code is out of the first item's way. A producer that transposes spills unless it comes first.
  const auto take_item = [&](u32 n) {
    if (uniform(warp()) == 0 && n > 0) load_item(a, n, item_of_ticket(a, ticket));
    barrier_sync(ALL_PRODUCERS, 128);
  };
  for (u32 n = 0;; n++) {
    if constexpr (TRANSPOSES) take_item(n);
    Item& item = item_slot(n);
    TileIterator iter(item);
    if (iter.done()) break;
    const TableRow table(a, item);
    const u32 head = uniform(item.head);
    const bool throttled = is_throttled(iter);
    if constexpr (KEY_INDICES) wait_for_previous_kernel();  // which may be writing them
    u32 entry = table.look_up(a, iter, 0);
    if (Q_IN_REGISTERS && n > 0) load_queries(a, item, queries);
    ROLLED for (; !iter.done(); iter.step++) {
      const KeyLocation location(a, item, iter, head, entry);
      entry = table.look_up(a, iter, 1);  // a tile ahead, to hide its latency
      if (tiles == 0) {
        wait_for_previous_kernel();
        previous = location;
      }
      const MetadataOfKey key_metadata(a, item, location);
      if (DRAWS_EARLY && iter.at_last()) ticket = draw_ticket(a);

      keys.load(a, location, throttled);
      if (V_LAGS_K ? tiles != 1 : !LATENT) values.load(a, V_LAGS_K ? previous : location, throttled);
      if (TRANSPOSES && tiles > 0) converter.convert_next();  // the V before, while this one is on its way
      previous = location;
      tiles++;
      if constexpr (HAS_METADATA) key_metadata.store(metadata);
      if (!Q_IN_REGISTERS && n > 0 && iter.at_first()) load_queries(a, item, queries);
    }
    if (V_LAGS_K && is_one_wave(a)) {  // so the last V need not wait for a look at the queue
      item_slot(1).steps = 0;
      break;
    }
    if (!DRAWS_EARLY) ticket = draw_ticket(a);
    if constexpr (!TRANSPOSES) take_item(n + 1);
  }
  if (V_LAGS_K && tiles > 1) values.load(a, previous);
  if (TRANSPOSES && tiles > 0) converter.convert_next();

  // The widener, and an unmasked loop that ends an item, wait for a K past the last.
  if constexpr (WIDENS || LAST_TILE_FIRST) {
    keys.ring.wait_empty();
    if constexpr (WIDENS) tiles_loaded() = tiles;
    arrive_warp(keys.ring.full());
  }

  // Show the consumers the item that has no steps.
  queries.wait_empty();
  arrive_warp(queries.full());
}
