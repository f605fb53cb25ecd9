// Loads K and V tiles from the cache into their rings, and converts those that wgmma cannot read as they are.
#pragma once
#include "convert.cuh"
#include "smem.cuh"
#include "table.cuh"

struct Keys {
  using Stored = StoredKeyTile;
  using StoredRing = StoredKeyRing;
  using ReadyRing = KeyRing;
  static constexpr bool CONVERTS = CONVERTS_KEYS, HAS_TMA = BOX;
  static constexpr int TMA_BYTES = Stored::BYTES, SCALES = KEY_SCALES;

  static DEVICE const Numbers& scales(const Args& a) { return a.options.k_scale; }
  static DEVICE void tma_load(const Args& a, u32 tile, const KeyLocation& location, u32 barrier) {
    tma_load_tile<Stored>(tile, a.k_map, location.coordinate(a, a.k_steps), barrier);
  }
  static DEVICE void copy(const Args& a, u32 tile, const KeyLocation& location) {
    const i64 offset = location.offset(a.k, location.page(a), location.row() * (VECTORIZED ? 16 : a.k.row));
    copy_rows<Stored, WarpKeys, KEY_BYTES, VECTORIZED ? PAGE_SIZE * 16 : 16>(tile, a.k.data, offset);
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (PACKED_CHANNELS) unpack<Stored, KeyTile>(from, to);
    else widen<Stored, KeyTile>(from, to);
  }
};

struct Values {
  using Stored = StoredValueTile;
  using StoredRing = StoredValueRing;
  using ReadyRing = ValueRing;
  static constexpr bool CONVERTS = CONVERTS_VALUES, HAS_TMA = BOX || V_TRANSPOSED;
  static constexpr int TMA_BYTES = V_TRANSPOSED ? TILE_KEYS * VALUE_SIZE : Stored::BYTES, SCALES = VALUE_SCALES;

  static DEVICE const Numbers& scales(const Args& a) { return a.options.v_scale; }
  static DEVICE i64 offset(const Args& a, const KeyLocation& location) {
    if constexpr (V_TRANSPOSED) return location.offset(a.v, location.group, byte_of_key(location.key() % 16));
    const u32 row = location.row();
    const i64 in_chunks = row / KEYS_PER_CHUNK * (VALUE_SIZE * 16ll) + byte_of_key(row % KEYS_PER_CHUNK);
    return location.offset(a.v, location.page(a), VECTORIZED ? in_chunks : row * a.v.row);
  }
  static DEVICE void tma_load(const Args& a, u32 tile, const KeyLocation& location, u32 barrier) {
    if constexpr (V_TRANSPOSED) tma_load_transposed_v<Stored>(tile, a.v.data, offset(a, location), barrier);
    else tma_load_tile<Stored>(tile, a.v_map, location.coordinate(a, a.v_steps), barrier);
  }
  static DEVICE void copy(const Args& a, u32 tile, const KeyLocation& location) {
    if constexpr (VECTORIZED || V_TRANSPOSED) copy_channels<Stored>(tile, a.v.data, offset(a, location));
    else copy_rows<Stored, WarpKeys, VALUE_SIZE * KV_BYTES>(tile, a.v.data, offset(a, location));
  }
  static DEVICE void convert(u32 from, u32 to) {
    if constexpr (WIDENS) widen<Stored, ValueTile>(from, to);
    else if constexpr (VECTORIZED) reorder_keys<Stored, ValueTile>(from, to);
    else if constexpr (CONVERTS) transpose_keys<Stored, ValueTile>(from, to);
  }
};

// Takes tiles from the ring in which they land to the one that consumers read.
template <class Operand>
struct Converter {
  typename Operand::StoredRing landed;
  typename Operand::ReadyRing ready;

  DEVICE void convert_next() {
    mbarrier_wait_both(landed.full(), landed.parity, ready.empty(), ready.parity ^ 1);
    Operand::convert(landed.tile(), ready.tile());
    if constexpr (!FEW_HEADS_LOOP) fence_async_proxy();
    arrive_warp(ready.full());
    ready.advance();
    landed.release();
  }
};

// Starts the loads of tiles: by TMA where it can, and otherwise by cp.async.
template <class Operand>
struct Loader {
  Choose<Operand::CONVERTS, typename Operand::StoredRing, typename Operand::ReadyRing> ring;

  DEVICE void load(const Args& a, const KeyLocation& location, bool throttled = false) {
    (throttled ? ring.next() : ring).wait_empty();  // stages are released in order
    if (INT8_QK || (Operand::HAS_TMA && location.all_seen)) {
      Operand::tma_load(a, ring.tile(), location, ring.full());
      const bool brings_scale = INT8_QK && uniform(warp()) == 0;
      if (brings_scale) load_scale(a, location);
      arrive_expect_bytes(ring.full(), Operand::TMA_BYTES / 4 + brings_scale * 16);
    } else {
      Operand::copy(a, ring.tile(), location);
      arrive_after_cp_async(ring.full());
    }
    ring.advance();
  }

  DEVICE void load_scale(const Args& a, const KeyLocation& location) const {
    const float* scale = number_at(Operand::scales(a), uniform(location.entry) / TILE_KEYS, 0, location.head);
    tma_load_bytes(scale_slot(Operand::SCALES, ring.stage), reinterpret_cast<const char*>(scale), 16, ring.full());
  }
};

// The widening warpgroup follows the producer's order of tiles, and stops after `tiles_loaded()` of them.
DEVICE void widen_tiles() {
  Converter<Keys> keys;
  Converter<Values> values;
  ROLLED for (int n = 0;; n++) {
    keys.landed.wait_full();
    const bool ended = uniform(tiles_loaded()) == n;
    if (!ended) keys.convert_next();
    if (!LATENT && (V_LAGS_K ? n > 0 : !ended)) values.convert_next();
    if (ended) return;
  }
}
