// The way of K and of V from the cache to the consumers.
#pragma once
#include "convert.cuh"
#include "shared.cuh"
#include "table.cuh"

struct Keys {
  using Stored = StoredKeyTile;
  using StoredRing = StoredKeyRing;
  using ReadyRing = KeyRing;
  static constexpr bool CONVERTS = CONVERTS_KEYS;

  static DEVICE const Pool& pool(const Args& a) { return a.k; }
  static DEVICE const TensorMap& map(const Args& a) { return a.k_map; }
  static DEVICE void copy(const Args& a, u32 tile, const Place& place) {
    const i64 offset = place.offset(a.k, place.row * (VECTORIZED ? 16 : a.k.row));
    copy_rows<Stored, KeyShare, HEAD_SIZE * KV_BYTES, VECTORIZED ? PAGE_SIZE * 16 : 16>(tile, a.k.data, offset);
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
  static DEVICE void copy(const Args& a, u32 tile, const Place& place) {
    if constexpr (VECTORIZED) {
      const i64 in_page = place.row / KEYS_A_CHUNK * (VALUE_SIZE * 16ll) + place.row % KEYS_A_CHUNK * KV_BYTES;
      copy_channels<Stored>(tile, a.v.data, place.offset(a.v, in_page));
    } else {
      copy_rows<Stored, KeyShare, VALUE_SIZE * KV_BYTES>(tile, a.v.data, place.offset(a.v, place.row * a.v.row));
    }
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (WIDENS) widen<Stored, ValueTile>(from, to);
    else if constexpr (VECTORIZED) reorder_keys<ValueTile>(from, to);
    else if constexpr (FP8_PRODUCTS) transpose_keys<Stored, ValueTile>(from, to);
  }
};

// Tiles that need converting land in a ring of their own, and each is converted while the next is on its way.
template <class Side>
struct Feed {
  typename Side::ReadyRing ready;
  typename Side::StoredRing landing;  // at the tile to convert next
  bool waiting = false;               // whether there is one

  DEVICE void send(const Args& a, const Place& place) {
    if constexpr (Side::CONVERTS) {
      fill(a, waiting ? landing.next() : landing, place);
      flush();
      waiting = true;
    } else {
      fill(a, ready, place);
      ready.advance();
    }
  }

  DEVICE void flush() {
    if (!Side::CONVERTS || !waiting) return;
    landing.await_full(), ready.await_empty();
    Side::convert(landing.tile(), ready.tile());
    fence_for_tensor_cores();
    arrive_together(ready.full()), ready.advance();
    landing.release();
  }

  template <class AnyRing>
  static DEVICE void fill(const Args& a, const AnyRing& ring, const Place& place) {
    ring.await_empty();
    if (BOX && place.whole) {
      copy_boxes<typename Side::Stored>(ring.tile(), Side::map(a), place.coordinate(Side::pool(a)), ring.full());
    } else {
      Side::copy(a, ring.tile(), place);
      arrive_after_copies(ring.full());
    }
  }
};
