// The producer warpgroup: takes items from the queue and loads what the consumers will need for them.
#pragma once
#include "feed.cuh"

// Every item is drawn from the queue, the first too. So all work is held by blocks that are running, and a
// block can wait for the others' results even if the whole grid is not resident.
DEVICE int draw_ticket(const Args& a, bool side) { return count_if(threadIdx.x == 0, &a.counters->tickets[side]); }
DEVICE bool starts_on_decodes(const Args& a) { return int(blockIdx.x) < __ldg(&a.plan->decode_workers); }
DEVICE int draw_ticket(const Args& a) { return draw_ticket(a, starts_on_decodes(a)); }

// The item of a ticket from the block's own queue, or if that is empty, one from the other. -1 if both are.
DEVICE int redeem(const Args& a, int ticket) {
  const int decode_items = uniform(__ldg(&a.plan->decode_records)) * a.kv_heads;
  const int main_items = uniform(a.items()) - decode_items;
  bool side = uniform(starts_on_decodes(a));
  ticket = uniform(ticket);
  if (decode_items > 0 && ticket >= (side ? decode_items : main_items)) {
    side = !side;
    ticket = uniform(draw_ticket(a, side));
  }
  return ticket >= (side ? decode_items : main_items) ? -1 : side ? main_items + ticket : ticket;
}

DEVICE const Item& announce(const Args& a, u32 n, int ticket) {
  Item& item = item_slot(n);
  if (uniform(warp()) == 0) {
    const int index = redeem(a, ticket), leading = uniform(__ldg(&a.plan->by_head));
    const bool by_head = u32(index) < leading * a.kv_heads;
    const u32 count = by_head ? leading : a.kv_heads, outer = u32(index) / count, inner = index - outer * count;
    const u32 record = by_head ? inner : outer, head = by_head ? outer : inner;
    const u32* words = reinterpret_cast<const u32*>(&a.plan->record(record));
    const u32 word = min(lane(), u32(sizeof(Record) / 4));
    const bool is_head = word == sizeof(Record) / 4;  // it follows the record
    reinterpret_cast<u32*>(&item)[word] = load_if(!is_head && index >= 0, words + word, is_head ? head : 0u);
  }
  meet(ALL_PRODUCERS, 128);
  return item;
}

DEVICE void send_queries(const Args& a, const Item& item, QueryRing& ring) {
  constexpr int ROWS = TILE_ROWS % 128 ? 64 : 128;  // at a time
  using Rows = Share<ROWS, 8>;
  ring.await_empty();
  ROLLED for (int first = 0; first < TILE_ROWS; first += ROWS) {
    const Row row(item, item.head, first + Rows::mine());
    const i64 offset = row.real ? a.q.offset(row) : UNSEEN;
    copy_rows<QueryTile, Rows, HEAD_SIZE * Q_BYTES>(ring.tile() + QueryTile::at(first, 0), a.q.data, offset);
  }
  arrive_after_copies(ring.full());
  ring.advance();
}

// This thread's key's entry in the tile's Notes.
struct Note {
  float k_scale, v_scale;
  int position;

  DEVICE Note(const Args& a, const Item& item, const Place& place) {
    if constexpr (KEYED_K) k_scale = load_if(place.seen, a.k_scale.at(place.page(a), place.row(), place.head), 0.f);
    if constexpr (KEYED_V) v_scale = load_if(place.seen, a.v_scale.at(place.page(a), place.row(), place.head), 0.f);
    if constexpr (KEYED_POSITIONS) {
      const int key = place.key(), index = key - item.prefix();
      position = place.seen && index >= 0 ? a.plan->row_mask(item.q_start + index).position : key;
    }
  }

  DEVICE void send(NoteRing& ring) const {
    ring.await_empty();
    if (const u32 mine = ring.tile() + KeyShare::mine() * 4; KeyShare::i_have_one()) {
      if constexpr (KEYED_K) in_shared<float>(mine + Notes::K_SCALES) = k_scale;
      if constexpr (KEYED_V) in_shared<float>(mine + Notes::V_SCALES) = v_scale;
      if constexpr (KEYED_POSITIONS) in_shared<int>(mine + Notes::POSITIONS) = position;
    }
    arrive_together(ring.full());
    ring.advance();
  }
};

// Tiles are sent in the order in which consumers use them, so a full ring never holds up a tile that is needed
// sooner. In the overlapped loop that puts each V after the next K, even the next item's. Queries that stay
// in shared memory follow the item's first tiles, since their one stage is in use until the item before has ended.
DEVICE void produce(const Args& a) {
  constexpr bool TRANSPOSES = FP8_PRODUCTS && CONVERTS_VALUES;
  constexpr bool DRAWS_EARLY = !TRANSPOSES;  // transposing V leaves no register to hold a ticket in
  Feed<Keys> keys;
  Feed<Values> values;
  Converter<Values> converter;
  QueryRing queries;
  NoteRing notes;
  Place trailing;
  int tiles = 0, ticket = draw_ticket(a);

  for (u32 n = 0;; n++) {
    const Item& item = announce(a, n, ticket);
    Walk walk(item);
    if (walk.done()) break;
    const Entries entries(a, item);
    const u32 head = uniform(item.head);
    u32 entry = entries.look_up(a, walk, 0);
    if constexpr (Q_IN_REGISTERS) send_queries(a, item, queries);
    ROLLED for (; !walk.done(); walk.step++) {
      const Place place(a, item, walk, head, entry);
      const Note note(a, item, place);
      entry = entries.look_up(a, walk, 1);
      if (DRAWS_EARLY && walk.at_last()) ticket = draw_ticket(a);

      keys.send(a, place);
      if (VALUES_TRAIL ? tiles > 0 : !LATENT) values.send(a, VALUES_TRAIL ? trailing : place);
      if (TRANSPOSES && tiles > 0) converter.convert_next();  // the V before, while this one is on its way
      trailing = place, tiles++;
      if constexpr (HAS_NOTES) note.send(notes);
      if (!Q_IN_REGISTERS && walk.at_first()) send_queries(a, item, queries);
    }
    if (!DRAWS_EARLY) ticket = draw_ticket(a);
  }
  if (VALUES_TRAIL && tiles > 0) values.send(a, trailing);
  if (TRANSPOSES && tiles > 0) converter.convert_next();
  if constexpr (WIDENS || LAST_FIRST) {  // the widener, and a cruise that ends an item, wait for a K past the last
    keys.ring.await_empty();
    if constexpr (WIDENS) tiles_sent() = tiles;
    arrive_together(keys.ring.full());
  }
  queries.await_empty(), arrive_together(queries.full());  // shows the consumers the item that has no steps
}
