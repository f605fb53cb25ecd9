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
    const i64 offset = place.offset(a, a.k, place.row() * (VECTORIZED ? 16 : a.k.row));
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
      const i64 in_page = place.row() / KEYS_A_CHUNK * (VALUE_SIZE * 16ll) + place.row() % KEYS_A_CHUNK * KV_BYTES;
      copy_channels<Stored>(tile, a.v.data, place.offset(a, a.v, in_page));
    } else {
      copy_rows<Stored, KeyShare, VALUE_SIZE * KV_BYTES>(tile, a.v.data, place.offset(a, a.v, place.row() * a.v.row));
    }
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (WIDENS) widen<Stored, ValueTile>(from, to);
    else if constexpr (VECTORIZED) reorder_keys<Stored, ValueTile>(from, to);
    else if constexpr (FP8_PRODUCTS) transpose_keys<Stored, ValueTile>(from, to);
  }
};

// Takes tiles from the ring in which they land to the one that consumers read.
template <class Side>
struct Converter {
  typename Side::StoredRing landed;
  typename Side::ReadyRing ready;

  DEVICE void convert_next() {
    await_phases(landed.full(), landed.parity, ready.empty(), ready.parity ^ 1);
    Side::convert(landed.tile(), ready.tile());
    fence_for_tensor_cores();
    arrive_together(ready.full()), ready.advance(), landed.release();
  }
};

// Starts the copies of tiles.
template <class Side>
struct Feed {
  Choose<Side::CONVERTS, typename Side::StoredRing, typename Side::ReadyRing> ring;

  DEVICE void send(const Args& a, const Place& place) {
    ring.await_empty();
    if (BOX && place.whole) {
      copy_boxes<typename Side::Stored>(ring.tile(), Side::map(a), place.coordinate(a, Side::pool(a)), ring.full());
    } else {
      Side::copy(a, ring.tile(), place);
      arrive_after_copies(ring.full());
    }
    ring.advance();
  }
};

// The widening warpgroup follows the producer's order of tiles, and ends at the K that is the `tiles_sent()`th.
DEVICE void widen_tiles() {
  Converter<Keys> keys;
  Converter<Values> values;
  ROLLED for (int n = 0;; n++) {
    keys.landed.await_full();
    const bool ended = uniform(tiles_sent()) == n;
    if (!ended) keys.convert_next();
    if (FOLDS ? !ended : n > 0) values.convert_next();
    if (ended) return;
  }
}
