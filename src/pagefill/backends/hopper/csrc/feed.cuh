// The way of K and of V from the cache to the consumers.
#pragma once
#include "convert.cuh"
#include "shared.cuh"
#include "table.cuh"

struct Keys {
  using Stored = StoredKeyTile;
  using StoredRing = StoredKeyRing;
  using ReadyRing = KeyRing;
  static constexpr bool CONVERTS = CONVERTS_KEYS, HAS_BULK = BOX;
  static constexpr int BULK_BYTES = Stored::BYTES;

  static DEVICE void copy_in_bulk(const Args& a, u32 tile, const Place& place, u32 barrier) {
    copy_boxes<Stored>(tile, a.k_map, place.coordinate(a, a.k), barrier);
  }
  static DEVICE void copy(const Args& a, u32 tile, const Place& place) {
    const i64 offset = place.offset(a.k, place.page(a), place.row() * (VECTORIZED ? 16 : a.k.row));
    copy_rows<Stored, KeyShare, HEAD_SIZE * KV_BYTES, VECTORIZED ? PAGE_SIZE * 16 : 16>(tile, a.k.data, offset);
  }
  static DEVICE void convert(u32 from, u32 to) { widen<Stored, KeyTile>(from, to); }
};

struct Values {
  using Stored = StoredValueTile;
  using StoredRing = StoredValueRing;
  using ReadyRing = ValueRing;
  static constexpr bool CONVERTS = CONVERTS_VALUES, HAS_BULK = BOX || V_TRANSPOSED;
  static constexpr int BULK_BYTES = V_TRANSPOSED ? TILE_KEYS * VALUE_SIZE : Stored::BYTES;

  static DEVICE i64 offset(const Args& a, const Place& place) {
    if constexpr (V_TRANSPOSED) return place.offset(a.v, place.group, byte_of_key(place.key() % 16));
    const u32 row = place.row();
    const i64 in_chunks = row / KEYS_PER_CHUNK * (VALUE_SIZE * 16ll) + byte_of_key(row % KEYS_PER_CHUNK);
    return place.offset(a.v, place.page(a), VECTORIZED ? in_chunks : row * a.v.row);
  }
  static DEVICE void copy_in_bulk(const Args& a, u32 tile, const Place& place, u32 barrier) {
    if constexpr (V_TRANSPOSED) copy_groups<Stored>(tile, a.v.data, offset(a, place), barrier);
    else copy_boxes<Stored>(tile, a.v_map, place.coordinate(a, a.v), barrier);
  }
  static DEVICE void copy(const Args& a, u32 tile, const Place& place) {
    if constexpr (VECTORIZED || V_TRANSPOSED) copy_channels<Stored>(tile, a.v.data, offset(a, place));
    else copy_rows<Stored, KeyShare, VALUE_SIZE * KV_BYTES>(tile, a.v.data, offset(a, place));
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (WIDENS) widen<Stored, ValueTile>(from, to);
    else if constexpr (VECTORIZED) reorder_keys<Stored, ValueTile>(from, to);
    else if constexpr (CONVERTS) transpose_keys<Stored, ValueTile>(from, to);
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
    if (Side::HAS_BULK && place.whole) {
      Side::copy_in_bulk(a, ring.tile(), place, ring.full());
      arrive_expecting(ring.full(), Side::BULK_BYTES / 4);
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
    if (!LATENT && (VALUES_TRAIL ? n > 0 : !ended)) values.convert_next();
    if (ended) return;
  }
}
