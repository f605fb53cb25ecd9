// Turns FP8 tiles as they are stored into what the tensor cores take. The producer's four warps do it together.
#pragma once
#include "ptx.cuh"
#include "tiles.cuh"

// How many of a thread's `loads` to have in flight at once. Each takes four registers.
constexpr int batch_of(int loads) { return loads % 4 == 0 && PRODUCER_REGISTERS > 40 ? 4 : loads % 2 == 0 ? 2 : 1; }

// Calls `write(row, chunk, its 16 bytes)` for every chunk of a tile. Eight adjacent lanes take eight adjacent
// rows, which is free of bank conflicts in every form.
template <class Tile, class Write>
DEVICE void for_each_chunk(u32 tile, Write write) {
  constexpr int ROWS = Tile::ROWS % 32 == 0 ? 32 : 16, CHUNKS = 128 / ROWS;  // at a time
  constexpr int PASSES = Tile::ROWS / ROWS, BATCH = batch_of(PASSES);
  const u32 my_row = thread() % ROWS;
  ROLLED for (int first = 0; first < Tile::CHUNKS; first += CHUNKS) {
    const u32 chunk = min(first + thread() / ROWS, Tile::CHUNKS - 1u);  // spare threads repeat the last
    UNROLL for (int pass = 0; pass < PASSES; pass += BATCH) {
      uint4 bytes[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) bytes[i] = in_shared<uint4>(tile + Tile::at((pass + i) * ROWS + my_row, chunk));
      UNROLL for (int i = 0; i < BATCH; i++) write((pass + i) * ROWS + my_row, chunk, bytes[i]);
    }
  }
}

// For 16-bit queries.
template <class From, class To>
DEVICE void widen(u32 from, u32 to) {
  const auto wide = [](u32 a, u32 b) -> uint4 {
    return {widen_pair<KV_TYPE, Q_TYPE>(a), widen_pair<KV_TYPE, Q_TYPE>(a >> 16),
            widen_pair<KV_TYPE, Q_TYPE>(b), widen_pair<KV_TYPE, Q_TYPE>(b >> 16)};
  };
  for_each_chunk<From>(from, [&](u32 row, u32 chunk, uint4 bytes) {
    in_shared<uint4>(to + To::at(row, 2 * chunk)) = wide(bytes.x, bytes.y);
    in_shared<uint4>(to + To::at(row, 2 * chunk + 1)) = wide(bytes.z, bytes.w);
  });
}

// FP8 products want a thread's four weights to be for adjacent keys, but scores come to it as keys 2q, 2q + 1,
// 2q + 8 and 2q + 9 of each 16. Both functions below put V's keys in that order, so no weight changes lanes.

template <class Tile>
DEVICE void reorder_keys(u32 from, u32 to) {
  for_each_chunk<Tile>(from, [&](u32 row, u32 chunk, uint4 keys) {
    in_shared<uint4>(to + Tile::at(row, chunk)) = {__byte_perm(keys.x, keys.z, 0x5410), __byte_perm(keys.x, keys.z, 0x7632),
                                                   __byte_perm(keys.y, keys.w, 0x5410), __byte_perm(keys.y, keys.w, 0x7632)};
  });
}

// Transposes 32 keys by 16 channels at a time, as pairs of channels, then parts each pair. Half of the lanes
// part theirs the other way round, so that each stored matrix covers all banks.
template <class From, class To>
DEVICE void transpose_keys(u32 from, u32 to) {
  constexpr int PASSES = From::ROWS / 32, BATCH = batch_of(PASSES);
  const u32 first = lane() < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const u32 channel = lane() % 8 * 2 + ((lane() / 8 ^ lane() / 4) & 1);
  ROLLED for (u32 chunk = uniform(warp()); chunk < From::CHUNKS; chunk += 4) {
    const u32 source = from + From::at(lane(), chunk), target = to + To::at(chunk * 16 + channel, lane() / 16);
    UNROLL for (int pass = 0; pass < PASSES; pass += BATCH) {
      uint4 m[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) m[i] = load_matrices_transposed(source + From::at(32 * (pass + i), 0));
      UNROLL for (int i = 0; i < BATCH; i++)
        store_matrices(target + To::at(0, 2 * (pass + i)),
                       {__byte_perm(m[i].x, m[i].y, first), __byte_perm(m[i].x, m[i].y, second),
                        __byte_perm(m[i].z, m[i].w, first), __byte_perm(m[i].z, m[i].w, second)});
    }
  }
}
