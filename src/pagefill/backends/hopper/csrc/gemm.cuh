// The two matrix products. A warpgroup only issues one: `wgmma_wait` comes before any use of the result.
#pragma once
#include "fragments.cuh"
#include "smem.cuh"
#include "wgmma.cuh"

// An item's queries. In registers they spare shared memory's bandwidth, and free their stage for the next item's.
struct Queries {
  QueryRing ring;
  u32 held[Q_IN_REGISTERS ? 4 * QK_STEPS : 1];

  DEVICE uint4 load(u32 first_row, int depth) const {
    return load_matrices(ring.tile() + QueryTile::at(first_row + lane() % 16, 2 * depth + lane() / 16));
  }
  // Once the ring is full. The warp's rows start at `first_row`.
  DEVICE void receive(u32 first_row) {
    if constexpr (Q_IN_REGISTERS) {
      UNROLL for (int i = 0; i < QK_STEPS; i++) {
        const uint4 m = load(first_row, i);
        held[4 * i] = m.x, held[4 * i + 1] = m.y, held[4 * i + 2] = m.z, held[4 * i + 3] = m.w;
      }
      __syncwarp();
      ring.release();
    } else {
      fence_async_proxy();
    }
  }
  DEVICE void release() {
    if constexpr (!Q_IN_REGISTERS) ring.release();
  }
};

// S = Q K^T, for as many keys as S has.
template <class T, int N>
DEVICE void issue_qk(T (&s)[N], const Queries& q, u32 keys, ConsumerId id) {
  const u32 queries = opaque(q.ring.tile() + QueryTile::at(id.first_row(), 0));
  keys = opaque(keys);
  wgmma_fence();
  UNROLL for (int i = 0; i < QK_STEPS; i++) {
    const u64 k = KeyTile::operand(keys, 0, i);
    if constexpr (Q_IN_REGISTERS) wgmma<false>(s, q.held + 4 * i, k, i > 0);
    else wgmma<false>(s, QueryTile::operand(queries, 0, i), k, i > 0);
  }
  wgmma_commit();
}

// O = P V or O += P V, for as many columns as O has.
template <bool ACCUMULATE, int N, class Tile = ValueTile>
DEVICE void issue_pv(float (&o)[N], const PFragment& p, u32 values, u32 first_column) {
  constexpr int PART = ACCUMULATE ? PRODUCT_WIDTH / 2 : N;
  if constexpr (ACCUMULATE) fence_operand(o);
  wgmma_fence();
  UNROLL for (int i = 0; i < PV_STEPS; i++) {
    UNROLL for (int at = 0; at < N; at += PART) {
      auto& d = reinterpret_cast<float (&)[PART]>(o[at]);
      const u32 column = first_column + 2 * at;
      const bool accumulate = ACCUMULATE || i > 0;
      if constexpr (VALUES_BY_CHANNEL) wgmma<false>(d, p + 4 * i, Tile::operand(values, column, i), accumulate);
      else wgmma<true>(d, p + 4 * i, Tile::transposed_operand(values, column, i), accumulate);
    }
  }
  wgmma_commit();
}

// D += A B for one warp, where B is two chunks of 16 rows of a tile. A row is a column of D.
template <class Tile>
DEVICE void warp_multiply(float* d, uint4 a, u32 tile, u32 row, u32 depth) {
  const uint4 b = load_matrices(tile + Tile::at(row + lane() / 16 * 8 + lane() % 8, 2 * depth + lane() / 8 % 2));
  mma<Q_TYPE>(d, a, b.x, b.y);
  mma<Q_TYPE>(d + 4, a, b.z, b.w);
}

// S = Q K^T for the warp's keys. Here and below, two sums halve the chain of dependent instructions.
DEVICE void warp_qk(float (&s)[8], const Queries& q, u32 keys, ConsumerWarp id) {
  float sums[2][8] = {};
  UNROLL for (int i = 0; i < QK_STEPS; i++) {
    const u32* held = q.held + 4 * i;
    const uint4 a = Q_IN_REGISTERS ? uint4{held[0], held[1], held[2], held[3]} : q.load(0, i);
    warp_multiply<KeyTile>(sums[i % 2], a, keys, id.first_key(), i);
  }
  UNROLL for (int i = 0; i < 8; i++) s[i] = sums[0][i] + sums[1][i];
}

// O += P V for the warp's columns.
template <int N, int STEPS>
DEVICE void warp_pv(float (&o)[N], const uint4 (&p)[STEPS], u32 values, auto id) {
  constexpr bool TWO_SUMS = N <= 16;  // more columns are chains enough
  float odd[N] = {};
  UNROLL for (int i = 0; i < STEPS; i++) {
    UNROLL for (int at = 0; at < N; at += 8) {
      float* d = (TWO_SUMS && i % 2 ? odd : o) + at;
      if constexpr (VALUES_BY_CHANNEL) {
        warp_multiply<ValueTile>(d, p[i], values, id.first_column() + 2 * at, i);
      } else {
        const u32 chunk = id.first_column() / 8 + at / 4 % 8 + lane() / 16;  // addresses repeat every 8 rows and 8 chunks
        const uint4 b = load_matrices_transposed(values + ValueTile::at(lane() % 16, chunk) + ValueTile::at(16 * i, at / 32 * 8));
        mma<Q_TYPE>(d, p[i], b.x, b.y);
        mma<Q_TYPE>(d + 4, p[i], b.z, b.w);
      }
    }
  }
  if constexpr (TWO_SUMS) UNROLL for (int i = 0; i < N; i++) o[i] += odd[i];
}
