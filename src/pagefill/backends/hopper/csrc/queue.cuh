// Takes items from the plan's queues. A block's first follows from its number, so that it can start before the kernel
// before has ended. For each later one it draws a ticket: the next value of a queue's atomic counter.
#pragma once
#include "args.cuh"
#include "smem.cuh"

// One warp does this, before all else. Every other read of the plan and the table follows from these.
DEVICE void copy_header(const Args& a) {
  const u32* words = a.plan().at<u32>(0);
  const u32 word = load_in_order(words + lane()), fault = load_in_order(words + WORD_OF(Header, checker_faults) + lane());
  if (lane() < HEADER_WORDS) reinterpret_cast<u32*>(&header())[lane()] = word;
  any_fault() = __any_sync(ALL_LANES, fault);
  __syncwarp();
}

DEVICE int decode_items(const Args& a) { return header().decode_records * a.kv_heads; }
DEVICE bool starts_on_decodes() { return int(blockIdx.x) < decode_workers(); }

// -1 if there is none. Where there is a decode queue, the planner leaves one for every block.
DEVICE int first_item(const Args& a) {
  const int main_items = a.items() - decode_items(a), place = blockIdx.x - decode_workers();
  return place < 0 ? main_items + blockIdx.x : place < main_items ? place : -1;
}

// Whether every item is some block's first.
DEVICE bool is_one_wave(const Args& a) { return uniform(a.items()) <= gridDim.x; }

DEVICE int draw_ticket(const Args& a, bool decode_queue) {
  return atomic_increment_if(!is_one_wave(a) && threadIdx.x == 0, &a.counters().tickets[decode_queue]);
}
DEVICE int draw_ticket(const Args& a) { return draw_ticket(a, starts_on_decodes()); }

// The item of a ticket from the block's own queue, or if that is empty, one from the other. -1 if both are.
DEVICE int item_of_ticket(const Args& a, int ticket) {
  const int items = uniform(a.items()), main_items = items - uniform(decode_items(a));
  const auto item_in = [&](bool decode_queue, int drawn) {
    const int first_items = uniform(decode_workers());
    const int item = uniform(drawn) + (decode_queue ? main_items + first_items : gridDim.x - first_items);
    return item < (decode_queue ? items : main_items) ? item : -1;
  };
  const bool own = uniform(starts_on_decodes());
  const int item = item_in(own, ticket);
  return item < 0 && main_items < items ? item_in(!own, draw_ticket(a, !own)) : item;
}

// The record and KV head of an item. The plan's first `by_head` records are taken head by head, and the others
// record by record.
struct QueuePlace {
  u32 record, head;

  DEVICE QueuePlace(const Args& a, u32 index, u32 by_head) {
    const bool leads = index < by_head * a.kv_heads;
    const u32 count = leads ? by_head : a.kv_heads;
    const u32 outer = index / count;
    const u32 inner = index - outer * count;
    record = leads ? inner : outer;
    head = leads ? outer : inner;
  }
};

// A lane's word of a record, as it would be had the planner known of a bad entry in the request's table.
DEVICE u32 with_faults(const Args& a, u32 word) {
  constexpr u32 FLAGGED = WORD_OF(Record, flagged), KV_LEN = WORD_OF(Record, kv_len);
  const bool has_keys = __shfl_sync(ALL_LANES, word, KV_LEN) > 0;
  const bool applies = has_keys & !__shfl_sync(ALL_LANES, word, WORD_OF(Record, members));
  const u32* faults = a.plan().faults(__shfl_sync(ALL_LANES, word, WORD_OF(Record, request)));
  if (!__any_sync(ALL_LANES, load_if(applies && int(lane()) < header().shares, faults + lane(), 0u))) return word;
  return lane() == FLAGGED ? 1 : lane() >= KV_LEN ? 0 : word;
}

// One warp copies an item's record and KV head to shared memory, a word a lane, as the block's nth item.
DEVICE void load_item(const Args& a, u32 n, int index) {
  constexpr u32 WORDS = sizeof(Record) / 4;
  const QueuePlace place(a, index, uniform(header().by_head));
  const u32* words = reinterpret_cast<const u32*>(&a.plan().record(place.record));
  u32 word = load_if(lane() < WORDS && index >= 0, words + lane(), 0u);
  if (uniform(any_fault())) word = with_faults(a, word);
  reinterpret_cast<u32*>(&item_slot(n))[min(lane(), WORDS)] = lane() < WORDS ? word : place.head;  // it follows the record
}
