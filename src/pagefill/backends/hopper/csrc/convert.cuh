// Turns FP8 tiles as they are stored into what the tensor cores take. A warpgroup does it together.
#pragma once
#include "ptx.cuh"
#include "tiles.cuh"

// How many of a thread's `loads` to have in flight at once, up to `limit`. Each takes four registers, and about
// 200 cycles while the tensor cores are reading too.
constexpr int batch_of(int loads, int limit) { return gcd(loads, limit); }

// Each chunk of a tile becomes the COUNT adjacent chunks `convert(its bytes, 0 to COUNT - 1)` of another. Eight
// adjacent lanes take eight adjacent rows, which is free of bank conflicts in every form.
template <class From, class To, int COUNT, class Convert>
DEVICE void convert_chunks(u32 from, u32 to, Convert convert) {
  constexpr int ROWS = From::ROWS % 32 == 0 ? 32 : 16, CHUNKS = 128 / ROWS;  // at a time
  constexpr int REGISTERS = WIDENS ? WIDENER_REGISTERS : PRODUCER_REGISTERS;
  constexpr int PASSES = From::ROWS / ROWS, BATCH = batch_of(PASSES, REGISTERS > 40 ? 4 : 2);
  ROLLED for (int first = 0; first < From::CHUNKS; first += CHUNKS) {
    const u32 row = thread() % ROWS;
    const u32 chunk = min(first + thread() / ROWS, From::CHUNKS - 1u);  // spare threads repeat the last
    const u32 source = opaque(from + From::at(row, chunk));
    u32 targets[COUNT];
    UNROLL for (int part = 0; part < COUNT; part++) targets[part] = opaque(to + To::at(row, COUNT * chunk + part));
    UNROLL for (int pass = 0; pass < PASSES; pass += BATCH) {
      uint4 bytes[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) bytes[i] = load_chunk(source + From::at((pass + i) * ROWS, 0));
      UNROLL for (int i = 0; i < BATCH; i++)
        UNROLL for (int part = 0; part < COUNT; part++)
          store_chunk(targets[part] + To::at(row_of_channel((pass + i) * ROWS), 0), convert(bytes[i], part));
    }
  }
}

// For 16-bit queries.
template <class From, class To>
DEVICE void widen(u32 from, u32 to) {
  convert_chunks<From, To, 2>(from, to, [](uint4 bytes, int half) -> uint4 {
    const uint2 low = widen_four<KV_TYPE, Q_TYPE>(half ? bytes.z : bytes.x);
    const uint2 high = widen_four<KV_TYPE, Q_TYPE>(half ? bytes.w : bytes.y);
    return {low.x, low.y, high.x, high.y};
  });
}

// Packed tokens become bf16. A lane takes a key. A warp takes one block of its quantised channels, which have one
// scale, and a quarter of the others. Loads run as far ahead as registers allow.
template <class From, class To>
DEVICE void unpack(u32 from, u32 to) {
  constexpr int BLOCK = SCALE_BLOCK / 16, QUANTISED = PACKED_CHANNELS / 16, PLAIN = From::CHUNKS - PLAIN_AT / 16;  // chunks
  constexpr int OWN = BLOCK + PLAIN / 4, AHEAD = FEW_HEADS_LOOP ? OWN : 1;
  static_assert(PLAIN % 4 == 0 && 4 * OWN == QUANTISED + PLAIN);
  ROLLED for (int first = 0; first < From::ROWS; first += 32) {
    const u32 row = min(first + lane(), From::ROWS - 1u);  // spare lanes repeat the last
    const float scale = in_shared<float>(from + From::at(row, QUANTISED) + warp() * 4);
    const u32 source = opaque(from + From::at(row, warp() * BLOCK));
    const u32 target = opaque(to + To::at(row, 2 * warp() * BLOCK));
    const auto plain = [](int i) { return 4 * (i - BLOCK) + warp(); };
    uint4 chunks[OWN];
    UNROLL for (int i = -AHEAD; i < OWN; i++) {
      if (const int n = i + AHEAD; n < OWN)
        chunks[n] = load_chunk(n < BLOCK ? From::further(source, n) : from + From::at(row, PLAIN_AT / 16 + plain(n)));
      if (i >= BLOCK) store_chunk(to + To::at(row, 2 * QUANTISED + plain(i)), chunks[i]);
      UNROLL for (int half = 0; half < 2 && 0 <= i && i < BLOCK; half++) {
        const uint2 low = dequantise_four(half ? chunks[i].z : chunks[i].x, scale);
        const uint2 high = dequantise_four(half ? chunks[i].w : chunks[i].y, scale);
        store_chunk(To::further(target, 2 * i + half), {low.x, low.y, high.x, high.y});
      }
    }
  }
}

// FP8 wgmma wants a thread's four elements of P to be for adjacent keys, but S gives it keys 2q, 2q + 1,
// 2q + 8 and 2q + 9 of each 16. Both functions below put V's keys in that order, so P never changes lanes.

template <class From, class To>
DEVICE void reorder_keys(u32 from, u32 to) {
  convert_chunks<From, To, 1>(from, to, [](uint4 keys, int) -> uint4 {
    return {__byte_perm(keys.x, keys.z, 0x5410), __byte_perm(keys.x, keys.z, 0x7632),
            __byte_perm(keys.y, keys.w, 0x5410), __byte_perm(keys.y, keys.w, 0x7632)};
  });
}

// Transposes 32 keys by 16 channels at a time, as pairs of channels, then splits each pair. Half of the lanes
// split theirs the other way round, so that each stored matrix covers all banks.
template <class From, class To>
DEVICE void transpose_keys(u32 from, u32 to) {
  constexpr int PASSES = From::ROWS / 32, BATCH = batch_of(PASSES, 4);
  const u32 me = fresh_thread() % 32;
  const u32 first = me < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;  // even or odd bytes
  const u32 channel = me % 8 * 2 + ((me / 8 ^ me / 4) & 1);
  ROLLED for (u32 chunk = uniform(warp()); chunk < From::CHUNKS; chunk += 4) {
    const u32 source = from + From::at(me, chunk);
    const u32 target = to + To::at(row_of_channel(chunk * 16) + channel, me / 16);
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
