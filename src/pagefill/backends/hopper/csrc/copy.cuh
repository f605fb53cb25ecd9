// Fills tiles from global memory, by cp.async or by TMA. Each producer thread knows where one row lies, and a warp
// copies its rows together. A row at UNSEEN becomes zeros: such memory may hold NaN, and even P = 0 would spread it.
#pragma once
#include "args.cuh"
#include "tiles.cuh"

constexpr i64 UNSEEN = -16;

// Which of ROWS rows a thread looks after. A warp's share is whole groups of GRAIN rows.
template <int ROWS, int GRAIN>
struct WarpRows {
  static constexpr int SIZE = round_up(ceil_div(ROWS, 4), GRAIN);
  static_assert(SIZE <= 32);

  static DEVICE u32 first() { return warp() * SIZE; }
  static DEVICE u32 mine() { return first() + lane(); }
  static DEVICE bool has_mine() { return lane() < SIZE && (4 * SIZE == ROWS || mine() < ROWS); }
  static DEVICE bool warp_has(int i) { return i < SIZE && (4 * SIZE == ROWS || uniform(first()) + i < ROWS); }
};
using WarpKeys =
    WarpRows<TILE_KEYS, BOX ? gcd(BOX, TILE_KEYS > 64 ? 32 : 16) : VECTORIZED || V_TRANSPOSED ? KEYS_PER_CHUNK : 8>;

// Rows of ROW_BYTES whose chunks lie CHUNK_STRIDE bytes apart. Adjacent lanes take 128 bytes of a row. The
// first SKIPPED bytes are left alone.
template <class Tile, class Rows, int ROW_BYTES, int CHUNK_STRIDE = 16, int SKIPPED = 0>
DEVICE void copy_rows(u32 tile, const char* data, i64 my_offset) {
  constexpr int PIECE = ALIGNMENT >= 16 && ROW_BYTES % 16 == 0 ? 16 : 8, LANES = 128 / PIECE;
  constexpr int AT_ONCE = 32 / LANES;  // rows
  const u32 me = fresh_thread();
  const u32 byte = me % LANES * PIECE;
  const u32 my_row = me % 32 / LANES;
  data += byte / 16 * CHUNK_STRIDE + byte % 16;
  u32 to[8 / AT_ONCE];  // addresses repeat every 8 rows
  UNROLL for (int i = 0; i < 8; i += AT_ONCE)
    to[i / AT_ONCE] = tile + Tile::at(me / 32 * Rows::SIZE + i + my_row, byte / 16) + byte % 16;
#pragma unroll(PRODUCER_REGISTERS > 32 && PIECE == 16 ? 2 : 1)
  for (int octet = 0; Rows::warp_has(8 * octet); octet++) {
    UNROLL for (int i = 0; i < 8; i += AT_ONCE) {
      const i64 offset = __shfl_sync(ALL_LANES, my_offset, 8 * octet + i + my_row);
      const char* from = data + offset;
      UNROLL for (int slab = SKIPPED / 128; slab * 128 < ROW_BYTES; slab++)
        if (SKIPPED <= int(slab * 128 + byte) && slab * 128 + byte < ROW_BYTES)
          cp_async<PIECE>(to[i / AT_ONCE] + octet * Tile::OCTET + slab * 1024,
                          from + slab * 8ll * CHUNK_STRIDE, offset >= 0);
    }
  }
}

// A vectorized or transposed V, where a chunk holds one channel of several keys.
template <class Tile>
DEVICE void copy_channels(u32 tile, const char* data, i64 my_offset) {
  using Element = Choose<KV_BYTES == 1, u8, u16>;
  const u32 seen_keys = __ballot_sync(ALL_LANES, my_offset >= 0);
  ROLLED for (int i = 0; WarpKeys::warp_has(i); i += KEYS_PER_CHUNK) {
    const u32 to = tile + Tile::at(0, (WarpKeys::first() + i) / KEYS_PER_CHUNK);
    const u32 seen = uniform(seen_keys) >> i & (1 << KEYS_PER_CHUNK) - 1;
    // A copy can leave out a chunk's last bytes, but no others.
    if (V_TRANSPOSED ? seen == 0 || seen == 0xffff : ADJACENT_KEYS && (seen & seen + 1) == 0) {
      const char* from = data + __shfl_sync(ALL_LANES, my_offset, i);
      UNROLL for (int first = 0; first < VALUE_SIZE; first += 32)
        if (const u32 channel = first + lane(); channel < VALUE_SIZE)
          cp_async_prefix(to + channel * 16, from + channel * 16, __popc(seen) * KV_BYTES);
    } else {
      const u32 key = lane() % KEYS_PER_CHUNK;
      const i64 offset = __shfl_sync(ALL_LANES, my_offset, i + key);
#pragma unroll 4
      for (int first = 0; first < VALUE_SIZE; first += 32 / KEYS_PER_CHUNK) {
        const u32 channel = first + lane() / KEYS_PER_CHUNK;
        in_shared<Element>(to + channel * 16 + byte_of_key(key)) =
            offset < 0 ? 0 : __ldg(reinterpret_cast<const Element*>(data + offset + channel * 16));
      }
    }
  }
}

// A tile whose keys are all seen, BOX keys to a TMA load. The warp that has a box's first key starts it.
template <class Tile>
DEVICE void tma_load_tile(u32 tile, const TensorMap& map, int my_coordinate, u32 barrier) {
  constexpr int KEYS = BOX ? BOX : 1;
  const u32 first = uniform(WarpKeys::first());
  UNROLL for (int i = 0; i < WarpKeys::SIZE; i += gcd(KEYS, WarpKeys::SIZE)) {
    const int coordinate = __shfl_sync(ALL_LANES, my_coordinate, i);
    if (WarpKeys::warp_has(i) && (WarpKeys::SIZE % KEYS == 0 || (first + i) % KEYS == 0))
      tma_load_box(tile + (first + i) * (Tile::BYTES / TILE_KEYS), map, coordinate, barrier);
  }
}

// The same for a transposed V, each of whose chunks of keys is one run of bytes.
template <class Tile>
DEVICE void tma_load_transposed_v(u32 tile, const char* data, i64 my_offset, u32 barrier) {
  const u32 first = uniform(WarpKeys::first());
  UNROLL for (int i = 0; i < WarpKeys::SIZE; i += 16) {
    const char* from = data + __shfl_sync(ALL_LANES, my_offset, i);
    if (WarpKeys::warp_has(i)) tma_load_bytes(tile + Tile::at(0, (first + i) / 16), from, 16 * VALUE_SIZE, barrier);
  }
}
