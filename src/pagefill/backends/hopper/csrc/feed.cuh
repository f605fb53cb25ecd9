// The way of K and of V from the cache to the consumers.
#pragma once
#include "convert.cuh"
#include "copy.cuh"
#include "shared.cuh"

struct Keys {
  using Stored = StoredKeyTile;
  using StoredRing = StoredKeyRing;
  using ReadyRing = KeyRing;
  static constexpr bool CONVERTS = CONVERTS_KEYS;

  static DEVICE const Pool& pool(const Args& a) { return a.k; }
  static DEVICE const TensorMap& map(const Args& a) { return a.k_map; }
  static DEVICE void copy(u32 tile, const char* data, i64 offset, u32 barrier) {
    copy_rows<Stored, KeyShare, HEAD_SIZE * KV_BYTES, VECTORIZED ? PAGE_SIZE * 16 : 16, BOX == 0>(tile, data, offset);
    arrive_after_copies(barrier);
  }
  static DEVICE void convert(u32 from, u32 to) { widen<Stored, KeyTile>(from, to); }
};

struct Values {
  using Stored = StoredValueTile;
  using StoredRing = StoredValueRing;
  using ReadyRing = ValueRing;
  static constexpr bool CONVERTS = CONVERTS_VALUES;

  static DEVICE const Pool& pool(const Args& a) { return a.v; }
  static DEVICE const TensorMap& map(const Args& a) { return a.v_map; }
  static DEVICE void copy(u32 tile, const char* data, i64 offset, u32 barrier) {
    if constexpr (VECTORIZED) {
      copy_channels<Stored>(tile, data, offset);
      arrive_after_copies_and_stores(barrier);
    } else {
      copy_rows<Stored, KeyShare, VALUE_SIZE * KV_BYTES, 16, BOX == 0>(tile, data, offset);
      arrive_after_copies(barrier);
    }
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (WIDENS) widen<Stored, ValueTile>(from, to);
    else if constexpr (VECTORIZED) reorder_keys<ValueTile>(from, to);
    else if constexpr (FP8_PRODUCTS) transpose_keys<Stored, ValueTile>(from, to);
  }
};

// One thread's part in loading a tile.
struct Load {
  i64 offset;
  bool whole;
};

// Tiles that need converting land in a ring of their own, and each is converted while the next is on its way.
template <class Side>
struct Feed {
  typename Side::ReadyRing ready;
  typename Side::StoredRing landing;  // at the tile to convert next
  bool waiting = false;               // whether there is one

  DEVICE void send(const Args& a, Load load) {
    if constexpr (Side::CONVERTS) {
      fill(a, waiting ? landing.next() : landing, load);
      flush();
      waiting = true;
    } else {
      fill(a, ready, load);
      ready.advance();
    }
  }

  DEVICE void flush() {
    if (!Side::CONVERTS || !waiting) return;
    landing.await_full(), ready.await_empty();
    Side::convert(landing.tile(), ready.tile());
    fence_for_tensor_cores();
    arrive(ready.full()), ready.advance();
    __syncwarp(), landing.release();
  }

  template <class AnyRing>
  static DEVICE void fill(const Args& a, const AnyRing& ring, Load load) {
    ring.await_empty();
    if (BOX && load.whole) {
      copy_boxes<typename Side::Stored>(ring.tile(), Side::map(a), load.offset >> Side::pool(a).box_shift, ring.full());
      arrive(ring.full());
    } else {
      Side::copy(ring.tile(), Side::pool(a).data, load.offset, ring.full());
    }
  }
};
