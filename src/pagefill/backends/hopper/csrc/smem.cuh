// Shared memory: the ring buffers of the pipeline from the producer to the consumers.
#pragma once
#include "plan.cuh"
#include "ptx.cuh"
#include "tiles.cuh"

constexpr int SHARED_BYTES = 227 * 1024;

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

// A cursor on DEPTH stages, each with an mbarrier for "full", at which the four warps that fill it arrive, and one for
// "empty", at which each of the READERS warps does. A ring starts where the one BEFORE it ends.
template <class Before, int STAGE_BYTES, int DEPTH, int READERS = 4 * CONSUMERS>
struct Ring {
  static constexpr int END = Before::END + DEPTH * STAGE_BYTES;
  static constexpr int BARRIERS = Before::BARRIERS - DEPTH * 16;  // these grow down from the top
  u32 stage = 0, parity = 0;

  static DEVICE void init() {
    UNROLL for (int i = 0; i < 2 * DEPTH; i++) mbarrier_init(shared_base() + BARRIERS + i * 8, i % 2 ? READERS : 4);
  }
  DEVICE u32 tile() const { return shared_base() + Before::END + stage * STAGE_BYTES; }
  DEVICE u32 full() const { return shared_base() + BARRIERS + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void wait_full() const { mbarrier_wait(full(), parity); }
  DEVICE void wait_full_after(float x) const { mbarrier_wait_after(full(), parity, x); }
  DEVICE void wait_empty() const { mbarrier_wait(empty(), parity ^ 1); }
  DEVICE void advance() {
    const bool wraps = DEPTH == 1 || int(stage) == DEPTH - 1;
    stage = wraps ? 0 : stage + 1;
    parity ^= wraps;
  }
  DEVICE Ring next() const {
    Ring ahead = *this;
    ahead.advance();
    return ahead;
  }
  // Every lane's reads must be over: the tensor cores' are once waited for, ordinary ones after a __syncwarp.
  DEVICE void release() {
    release_if(true);
    advance();
  }
  DEVICE void release_if(bool wanted) const { arrive_if(wanted && lane() == 0, empty()); }
};

template <class First, class Second>
DEVICE void wait_both_full(const First& first, const Second& second) {
  mbarrier_wait_both(first.full(), first.parity, second.full(), second.parity);
}

// What consumers need to know of each key of a tile, beyond K and V.
struct KeyMetadata {
  static constexpr int K_SCALES = 0, V_SCALES = K_SCALE_PER_KEY * TILE_KEYS * 4;
  static constexpr int POSITIONS = V_SCALES + V_SCALE_PER_KEY * TILE_KEYS * 4;
  static constexpr int SEEN = POSITIONS + POSITION_PER_KEY * TILE_KEYS * 4;
  static constexpr int BYTES = SEEN + KEY_INDICES * TILE_KEYS * 4;
};

struct NoRing { static constexpr int END = 0, BARRIERS = SHARED_BYTES; };
template <class Tile> constexpr int stage_bytes = round_up(Tile::BYTES, 1024);  // a swizzle repeats every KiB

// What one consumer hands the other in mainloop_wide.cuh: for each thread, its P and a number for each row. In
// mainloop_few_heads.cuh, its share of S.
constexpr int HANDOFF_BYTES = 128 * (FEW_HEADS_LOOP ? 32 : TILE_KEYS + 8);
constexpr int SOFTMAX_WARPS = WIDE_LOOP ? 4 : 4 * CONSUMERS;  // warps

using QueryRing = Ring<NoRing, stage_bytes<QueryTile>, 1>;
using KeyRing = Ring<QueryRing, stage_bytes<KeyTile>, STAGES, LATENT ? 4 * CONSUMERS : SOFTMAX_WARPS>;
using StoredKeyRing = Ring<KeyRing, stage_bytes<StoredKeyTile>, CONVERTS_KEYS ? STORED_STAGES : 0, 4>;
using StoredValueRing = Ring<StoredKeyRing, stage_bytes<StoredValueTile>, CONVERTS_VALUES ? STORED_STAGES : 0, 4>;
using OwnValueRing = Ring<StoredValueRing, stage_bytes<ValueTile>, LATENT ? 0 : STAGES>;
using ValueRing = Choose<LATENT, KeyRing, OwnValueRing>;
using HandoffRing = Ring<OwnValueRing, HANDOFF_BYTES, WIDE_LOOP + FEW_HEADS_LOOP, 4>;
using MetadataRing = Ring<HandoffRing, KeyMetadata::BYTES, HAS_METADATA ? METADATA_STAGES : 0, SOFTMAX_WARPS>;

// A block's nth item. The query ring guards these too: the producer writes item n + 4 only after it has loaded
// the queries of n + 3, so consumers have released those of n + 2, and before that they had finished item n.
constexpr int ITEMS = round_up(MetadataRing::END, 16), ITEM_SLOTS = 4;
DEVICE Item& item_slot(u32 n) { return in_shared<Item>(shared_base() + ITEMS + n % ITEM_SLOTS * sizeof(Item)); }

// How many key tiles the block has had in all, once that is known; -1 until then.
constexpr int TILES_LOADED = ITEMS + ITEM_SLOTS * sizeof(Item);
DEVICE volatile int& tiles_loaded() { return in_shared<int>(shared_base() + TILES_LOADED); }

constexpr int MERGE_SHARE = TILES_LOADED + 4;  // see merge.cuh
constexpr int ANY_FAULT = MERGE_SHARE + 8;
DEVICE int& any_fault() { return in_shared<int>(shared_base() + ANY_FAULT); }

// A copy of the plan's header, as far as its unused words. Waiting for another kernel or block empties L1, after which
// a read of the header itself would take as long as one of K.
constexpr int HEADER = ANY_FAULT + 4, HEADER_WORDS = WORD_OF(Header, unused);
DEVICE Header& header() { return in_shared<Header>(shared_base() + HEADER); }
DEVICE int decode_workers() { return header().decode_workers; }

constexpr int FACTORS = round_up(HEADER + 4 * HEADER_WORDS, INT8_QK ? 16 : 4);  // see scores.cuh and scores_int8.cuh
constexpr int FACTORS_BYTES = INT8_QK ? TILE_ROWS * 8 : CONSUMERS == 3 ? TILE_ROWS * 4 : 0;

// A quantised tile has one scale, which comes with it in a chunk of its own.
constexpr int KEY_SCALES = FACTORS + FACTORS_BYTES, VALUE_SCALES = KEY_SCALES + INT8_QK * STAGES * 16;
DEVICE u32 scale_slot(int scales, u32 stage) { return shared_base() + scales + stage * 16; }

static_assert(VALUE_SCALES + INT8_QK * STAGES * 16 <= MetadataRing::BARRIERS, "the tiles do not fit in shared memory");

DEVICE void fill_ones() {
  constexpr u32 FOUR_ONES = 0x38383838, OWNERS = VALUE_WIDTH / OWN_WIDTH;
  ValueRing ring;
  for (int stage = 0; stage < STAGES; stage++, ring.advance())
    if (const u32 chunk = threadIdx.x / 8 / OWNERS, owner = threadIdx.x / 8 % OWNERS; chunk < ValueTile::CHUNKS)
      store_chunk(ring.tile() + ValueTile::at(owner * (OWN_WIDTH + ONES) + OWN_WIDTH + threadIdx.x % 8, chunk),
                  {FOUR_ONES, FOUR_ONES, FOUR_ONES, FOUR_ONES});
}

// A barrier must follow.
DEVICE void init_shared() {
  // Rows that end inside an instruction's depth leave bytes that are multiplied but never written.
  if constexpr (HEAD_SIZE * Q_BYTES % 32 != 0)
    for (int at = threadIdx.x * 16; at < StoredKeyRing::END; at += THREADS * 16) store_chunk(shared_base() + at, {});
  if constexpr (ONES) fill_ones();
  if (threadIdx.x == THREADS - 1) {
    QueryRing::init();
    KeyRing::init();
    OwnValueRing::init();
    HandoffRing::init();
    StoredKeyRing::init();
    StoredValueRing::init();
    MetadataRing::init();
    tiles_loaded() = -1;
  }
  fence_async_proxy();
}
