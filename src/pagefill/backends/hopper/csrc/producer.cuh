// The producer warpgroup: takes items from the queue and loads what the consumers will need for them.
#pragma once
#include "kv_loader.cuh"

// A dynamic scheduler: a ticket is the next value of a queue's atomic counter. Every item is drawn so, the first
// too. So all work is held by blocks that are running, and a block can wait for the others' results even if the
// whole grid is not resident.
DEVICE int draw_ticket(const Args& a, bool decode_queue) {
  return atomic_increment_if(threadIdx.x == 0, &a.counters().tickets[decode_queue]);
}
DEVICE bool starts_on_decodes(const Args& a) { return int(blockIdx.x) < __ldg(&a.plan().decode_workers); }
DEVICE int draw_ticket(const Args& a) { return draw_ticket(a, starts_on_decodes(a)); }

// The item of a ticket from the block's own queue, or if that is empty, one from the other. -1 if both are.
DEVICE int item_of_ticket(const Args& a, int ticket) {
  const int decode_items = uniform(__ldg(&a.plan().decode_records)) * a.kv_heads;
  const int main_items = uniform(a.items()) - decode_items;
  bool decode_queue = uniform(starts_on_decodes(a));
  ticket = uniform(ticket);
  if (decode_items > 0 && ticket >= (decode_queue ? decode_items : main_items)) {
    decode_queue = !decode_queue;
    ticket = uniform(draw_ticket(a, decode_queue));
  }
  return ticket >= (decode_queue ? decode_items : main_items) ? -1 : decode_queue ? main_items + ticket : ticket;
}

// A lane's word of a record, as it would be had the planner known of a bad entry in the request's table.
DEVICE u32 with_faults(const Args& a, u32 word) {
  constexpr u32 FLAGGED = WORD_OF(Record, flagged), KV_LEN = WORD_OF(Record, kv_len);
  const bool has_keys = __shfl_sync(ALL_LANES, word, KV_LEN) > 0;
  const u32* faults = a.plan().faults(__shfl_sync(ALL_LANES, word, WORD_OF(Record, request)));
  if (!__any_sync(ALL_LANES, load_if(has_keys && int(lane()) < a.plan().shares, faults + lane(), 0u))) return word;
  return lane() == FLAGGED ? 1 : lane() >= KV_LEN ? 0 : word;
}

// Copies a ticket's record and KV head to shared memory, a word a lane, as the block's nth item.
DEVICE const Item& load_item(const Args& a, u32 n, int ticket) {
  Item& item = item_slot(n);
  if (uniform(warp()) == 0) {
    const int index = item_of_ticket(a, ticket);
    const QueuePlace place(a, index, uniform(__ldg(&a.plan().by_head)));
    constexpr u32 WORDS = sizeof(Record) / 4;
    const u32* words = reinterpret_cast<const u32*>(&a.plan().record(place.record));
    u32 word = load_if(lane() < WORDS && index >= 0, words + lane(), 0u);
    if (__any_sync(ALL_LANES, __ldg(a.plan().checker_faults + lane()))) word = with_faults(a, word);
    reinterpret_cast<u32*>(&item)[min(lane(), WORDS)] = lane() < WORDS ? word : place.head;  // it follows the record
  }
  barrier_sync(ALL_PRODUCERS, 128);
  return item;
}

DEVICE void load_queries(const Args& a, const Item& item, QueryRing& ring) {
  constexpr int ROWS = TILE_ROWS % 128 ? 64 : 128;  // at a time
  using Rows = WarpRows<ROWS, 8>;
  ring.wait_empty();
  ROLLED for (int first = 0; first < TILE_ROWS; first += ROWS) {
    const Row row(item, item.head, first + Rows::mine());
    const i64 offset = row.real ? offset_of(a.q, row) : UNSEEN;
    copy_rows<QueryTile, Rows, HEAD_SIZE * Q_BYTES>(ring.tile() + QueryTile::at(first, 0), a.q.data, offset);
  }
  arrive_after_cp_async(ring.full());
  ring.advance();
}

// This thread's key's share of the tile's KeyMetadata.
struct MetadataOfKey {
  float k_scale, v_scale;
  int position;

  DEVICE MetadataOfKey(const Args& a, const Item& item, const KeyLocation& location) {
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
    }
    arrive_warp(ring.full());
    ring.advance();
  }
};

// Tiles are loaded in the order in which consumers use them, so a full ring never holds up a tile that is needed
// sooner. For the 16-bit main loop that puts each V after the next K, even the next item's. Queries that stay
// in shared memory follow the item's first tiles, since their one stage is in use until the item before has ended.
DEVICE void produce(const Args& a) {
  constexpr bool TRANSPOSES = FP8_MMA && CONVERTS_VALUES;
  constexpr bool DRAWS_EARLY = !TRANSPOSES;  // transposing V leaves no register to hold a ticket in
  Loader<Keys> keys;
  Loader<Values> values;
  Converter<Values> converter;
  QueryRing queries;
  MetadataRing metadata;
  KeyLocation previous;
  int tiles = 0;
  int ticket = draw_ticket(a);

  for (u32 n = 0;; n++) {
    const Item& item = load_item(a, n, ticket);
    TileIterator iter(item);
    if (iter.done()) break;
    const TableRow table(a, item);
    const u32 head = uniform(item.head);
    u32 entry = table.look_up(a, iter, 0);
    if constexpr (Q_IN_REGISTERS) load_queries(a, item, queries);
    ROLLED for (; !iter.done(); iter.step++) {
      const KeyLocation location(a, item, iter, head, entry);
      const MetadataOfKey key_metadata(a, item, location);
      entry = table.look_up(a, iter, 1);  // a tile ahead, to hide its latency
      if (DRAWS_EARLY && iter.at_last()) ticket = draw_ticket(a);

      keys.load(a, location);
      if (V_LAGS_K ? tiles > 0 : !LATENT) values.load(a, V_LAGS_K ? previous : location);
      if (TRANSPOSES && tiles > 0) converter.convert_next();  // the V before, while this one is on its way
      previous = location;
      tiles++;
      if constexpr (HAS_METADATA) key_metadata.store(metadata);
      if (!Q_IN_REGISTERS && iter.at_first()) load_queries(a, item, queries);
    }
    if (!DRAWS_EARLY) ticket = draw_ticket(a);
  }
  if (V_LAGS_K && tiles > 0) values.load(a, previous);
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
