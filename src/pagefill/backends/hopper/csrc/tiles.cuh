// The three forms that a tile takes in shared memory. A tile is ROWS rows of CHUNKS 16-byte chunks.
//
// `at` gives a chunk's offset. `operand` is the wgmma descriptor of the rows from `row` on, for the instruction
// that is `depth` pairs of chunks along them.
#pragma once
#include "config.cuh"

DEVICE u64 matrix_descriptor(u32 tile, u32 offset, u32 leading, u64 stride, bool swizzled) {
  return (tile >> 4) + (offset >> 4 | leading >> 4 << 16) | stride >> 4 << 32 | u64(swizzled) << 62;
}

// For rows that are contiguous in memory, with the 128-byte swizzle: [octet of 8 rows][slab of 128 bytes][row].
// Slabs lie inside octets so that one TMA load moves any run of whole octets.
template <int ROW_COUNT, int CHUNK_COUNT>
struct Swizzled {
  static constexpr int ROWS = ROW_COUNT, CHUNKS = CHUNK_COUNT;
  static constexpr int OCTET = ceil_div(CHUNKS, 8) * 1024, BYTES = ROWS / 8 * OCTET;

  static DEVICE u32 at(u32 row, u32 chunk) {
    return row / 8 * OCTET + chunk / 8 * 1024 + row % 8 * 128 + (chunk % 8 ^ row % 8) * 16;
  }
  // From the address of a slab's first chunk to that of a later chunk of the row.
  static DEVICE u32 further(u32 address, u32 chunks) { return (address ^ chunks % 8 * 16) + chunks / 8 * 1024; }
  static DEVICE u64 operand(u32 tile, u32 row, u32 depth) {
    return matrix_descriptor(tile + row / 8 * OCTET, depth / 4 * 1024 + depth % 4 * 32, 16, OCTET, true);
  }
  // The tile read the other way, which only 16-bit wgmma can do: `depth` counts 16 rows.
  static DEVICE u64 transposed_operand(u32 tile, u32 column, u32 depth) {
    return matrix_descriptor(tile + column / 64 * 1024, depth * 2 * OCTET, 1024, OCTET, true);
  }
};

// The vectorized layout's K, which is the tensor cores' own unswizzled form: [8 rows][chunk][row].
template <int ROW_COUNT, int CHUNK_COUNT>
struct Octets {
  static constexpr int ROWS = ROW_COUNT, CHUNKS = CHUNK_COUNT, OCTET = CHUNKS * 128, BYTES = ROWS / 8 * OCTET;

  static DEVICE u32 at(u32 row, u32 chunk) { return row / 8 * OCTET + chunk * 128 + row % 8 * 16; }
  static DEVICE u64 operand(u32 tile, u32 row, u32 depth) {
    return matrix_descriptor(tile + row / 8 * OCTET, depth * 256, 128, OCTET, false);
  }
};

// The vectorized layout's V: [chunk][row], where a row is a channel and a chunk a group of keys.
template <int ROW_COUNT, int CHUNK_COUNT>
struct Channels {
  static constexpr int ROWS = ROW_COUNT, CHUNKS = CHUNK_COUNT, BYTES = ROWS * CHUNKS * 16;

  static DEVICE u32 at(u32 row, u32 chunk) { return (chunk * ROWS + row) * 16; }
  static DEVICE u64 operand(u32 tile, u32 row, u32 depth) {
    return matrix_descriptor(tile + row * 16, depth * 2 * ROWS * 16, ROWS * 16, 128, false);
  }
};

template <int CHUNKS>
using KeysOf = Choose<VECTORIZED, Octets<TILE_KEYS, CHUNKS>, Swizzled<TILE_KEYS, CHUNKS>>;
template <int BYTES>
using ValuesOf = Choose<VECTORIZED, Channels<VALUE_WIDTH, TILE_KEYS * BYTES / 16>,
                        Swizzled<TILE_KEYS, VALUE_WIDTH * BYTES / 16>>;

// Tiles as the tensor cores read them, and as they come from the cache. convert.cuh bridges the two.
constexpr bool VALUES_BY_CHANNEL = VECTORIZED || FP8_MMA;
using QueryTile = Swizzled<TILE_ROWS, 2 * QK_STEPS>;
using KeyTile = KeysOf<2 * QK_STEPS>;
using ValueTile = Choose<FP8_MMA, Channels<VALUE_WIDTH / OWN_WIDTH * (OWN_WIDTH + ONES), TILE_KEYS / 16>,
                         Choose<LATENT, KeyTile, ValuesOf<Q_BYTES>>>;
using StoredKeyTile = KeysOf<PACKED_CHANNELS ? KEY_BYTES / 16 : WIDENS ? QK_STEPS : 2 * QK_STEPS>;
using StoredValueTile = Choose<V_TRANSPOSED, ValueTile, ValuesOf<KV_BYTES>>;
constexpr bool CONVERTS_KEYS = WIDENS, CONVERTS_VALUES = KV_BYTES == 1 && !V_TRANSPOSED && !LATENT;

// A key's byte in its chunk of V; convert.cuh says why a transposed V has another order.
DEVICE u32 byte_of_key(u32 key) { return V_TRANSPOSED ? key % 8 / 2 * 4 + key / 8 * 2 + key % 2 : key * KV_BYTES; }

// A channel's row in a tile that has ONES. In other builds it changes nothing.
DEVICE u32 row_of_channel(u32 channel) { return SHARES_ROWS ? channel + channel / OWN_WIDTH * ONES : channel; }
