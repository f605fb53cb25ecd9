// The two matrix products. These functions only issue one: `wgmma_wait` comes before any use of the result.
#pragma once
#include "fragments.cuh"
#include "smem.cuh"
#include "wgmma.cuh"

// An item's queries. In registers they spare shared memory's bandwidth, and free their stage for the next item's.
struct Queries {
  QueryRing ring;
  u32 held[Q_IN_REGISTERS ? 4 * QK_STEPS : 1];

  DEVICE void receive(ConsumerId id) {
    ring.wait_full();
    if constexpr (Q_IN_REGISTERS) {
      const u32 row = id.first_row() + warp() * 16 + lane() % 16;
      UNROLL for (int i = 0; i < QK_STEPS; i++) {
        const uint4 m = load_matrices(ring.tile() + QueryTile::at(row, 2 * i + lane() / 16));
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
