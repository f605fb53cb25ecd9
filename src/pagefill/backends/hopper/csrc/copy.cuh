// Fills tiles from global memory. Each producer thread knows where one row lies, and a warp copies its share of
// the rows together. A row at UNSEEN becomes zeros: such memory may hold NaN, and even a weight of 0 would spread it.
#pragma once
#include "args.cuh"
#include "tiles.cuh"

constexpr i64 UNSEEN = -16;

// Which of ROWS rows a thread looks after. A warp's share is whole groups of GRAIN rows.
template <int ROWS, int GRAIN>
struct Share {
  static constexpr int SIZE = round_up(ceil_div(ROWS, 4), GRAIN);
  static_assert(SIZE <= 32);

  static DEVICE u32 first() { return warp() * SIZE; }
  static DEVICE u32 mine() { return first() + lane(); }
  static DEVICE bool i_have_one() { return lane() < SIZE && (4 * SIZE == ROWS || mine() < ROWS); }
  static DEVICE bool warp_has(int i) { return i < SIZE && (4 * SIZE == ROWS || uniform(first()) + i < ROWS); }
};
using KeyShare = Share<TILE_KEYS, VECTORIZED ? KEYS_A_CHUNK : 4>;

// Rows of ROW_BYTES whose chunks lie CHUNK_STRIDE bytes apart. Adjacent lanes take 128 bytes of a row.
template <class Tile, class Rows, int ROW_BYTES, int CHUNK_STRIDE = 16, bool HOT = false>
DEVICE void copy_rows(u32 tile, const char* data, i64 my_offset) {
  constexpr int PIECE = ALIGNMENT >= 16 && ROW_BYTES % 16 == 0 ? 16 : 8, LANES = 128 / PIECE;
  const u32 byte = lane() % LANES * PIECE;
  data += byte / 16 * CHUNK_STRIDE + byte % 16;
#pragma unroll(HOT ? 4 : 1)
  for (int i = 0; i < Rows::SIZE; i += 32 / LANES) {
    if (!Rows::warp_has(i)) break;
    const u32 row = i + lane() / LANES, to = tile + Tile::at(Rows::first() + row, byte / 16) + byte % 16;
    const i64 offset = __shfl_sync(ALL_LANES, my_offset, row);
    UNROLL for (int slab = 0; slab * 128 < ROW_BYTES; slab++)
      if (slab * 128 + byte < ROW_BYTES)
        copy_async<PIECE>(to + slab * 1024, data + offset + slab * 8ll * CHUNK_STRIDE, offset < 0 ? 0 : PIECE);
  }
}

// The vectorized layout's V, where a chunk holds one channel of several keys.
template <class Tile>
DEVICE void copy_channels(u32 tile, const char* data, i64 my_offset) {
  using Element = Choose<KV_BYTES == 1, u8, u16>;
  const u32 seen_keys = __ballot_sync(ALL_LANES, my_offset >= 0);
  ROLLED for (int i = 0; KeyShare::warp_has(i); i += KEYS_A_CHUNK) {
    const u32 to = tile + Tile::at(0, (KeyShare::first() + i) / KEYS_A_CHUNK);
    const u32 seen = uniform(seen_keys) >> i & (1 << KEYS_A_CHUNK) - 1;
    if (ADJACENT_KEYS && (seen & seen + 1) == 0) {  // a copy can leave out a chunk's last keys, but no others
      const char* from = data + __shfl_sync(ALL_LANES, my_offset, i);
      UNROLL for (int first = 0; first < VALUE_SIZE; first += 32)
        if (const u32 channel = first + lane(); channel < VALUE_SIZE)
          copy_async<16>(to + channel * 16, from + channel * 16, __popc(seen) * KV_BYTES);
    } else {
      const u32 key = lane() % KEYS_A_CHUNK;
      const i64 offset = __shfl_sync(ALL_LANES, my_offset, i + key);
#pragma unroll 4
      for (int first = 0; first < VALUE_SIZE; first += 32 / KEYS_A_CHUNK) {
        const u32 channel = first + lane() / KEYS_A_CHUNK;
        in_shared<Element>(to + channel * 16 + key * KV_BYTES) =
            offset < 0 ? 0 : __ldg(reinterpret_cast<const Element*>(data + offset + channel * 16));
      }
    }
  }
}

// A tile whose keys are all seen, BOX keys a bulk copy. The thread that has a box's first key starts it.
template <class Tile>
DEVICE void copy_boxes(u32 tile, const TensorMap& map, int my_coordinate, u32 barrier) {
  if (threadIdx.x == 0) expect_bytes(barrier, Tile::BYTES);
  if (KeyShare::i_have_one() && KeyShare::mine() % (BOX ? BOX : 1) == 0)
    copy_box(tile + KeyShare::mine() * (Tile::BYTES / TILE_KEYS), map, my_coordinate, barrier);
}
