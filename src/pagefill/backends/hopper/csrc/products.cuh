// The two matrix products. These functions only start one: `await_products` comes before any use of the result.
#pragma once
#include "fragments.cuh"
#include "shared.cuh"
#include "wgmma.cuh"

// An item's queries. In registers they spare shared memory's bandwidth, and free their stage for the next item's.
struct Queries {
  QueryRing ring;
  u32 held[Q_IN_REGISTERS ? 4 * SCORE_DEPTH : 1];

  DEVICE void receive(Seat seat) {
    ring.await_full();
    if constexpr (Q_IN_REGISTERS) {
      const u32 row = seat.first_row() + warp() * 16 + lane() % 16;
      UNROLL for (int i = 0; i < SCORE_DEPTH; i++) {
        const uint4 m = load_matrices(ring.tile() + QueryTile::at(row, 2 * i + lane() / 16));
        held[4 * i] = m.x, held[4 * i + 1] = m.y, held[4 * i + 2] = m.z, held[4 * i + 3] = m.w;
      }
      __syncwarp(), ring.release();
    } else {
      fence_for_tensor_cores();
    }
  }
  DEVICE void release() {
    if constexpr (!Q_IN_REGISTERS) ring.release();
  }
};

// S = Q K^T, for as many keys as S has.
template <int N>
DEVICE void start_scores(float (&s)[N], const Queries& q, u32 keys, Seat seat) {
  const u32 queries = opaque(q.ring.tile() + QueryTile::at(seat.first_row(), 0));
  keys = opaque(keys);
  begin_products();
  UNROLL for (int i = 0; i < SCORE_DEPTH; i++) {
    const u64 k = KeyTile::operand(keys, 0, i);
    if constexpr (Q_IN_REGISTERS) multiply<false>(s, q.held + 4 * i, k, i > 0);
    else multiply<false>(s, QueryTile::operand(queries, 0, i), k, i > 0);
  }
  commit_products();
}

// O = P V or O += P V, for as many columns as O has.
template <bool ADDS, int N, class Tile = ValueTile>
DEVICE void start_values(float (&o)[N], const WeightFragment& p, u32 values, u32 first_column) {
  constexpr int PART = ADDS ? PRODUCT_WIDTH / 2 : N;
  if constexpr (ADDS) pin(o);
  begin_products();
  UNROLL for (int i = 0; i < VALUE_DEPTH; i++) {
    UNROLL for (int at = 0; at < N; at += PART) {
      auto& d = reinterpret_cast<float (&)[PART]>(o[at]);
      const u32 column = first_column + 2 * at;
      if constexpr (VALUES_BY_CHANNEL) multiply<false>(d, p + 4 * i, Tile::operand(values, column, i), ADDS || i > 0);
      else multiply<true>(d, p + 4 * i, Tile::transposed_operand(values, column, i), ADDS || i > 0);
    }
  }
  commit_products();
}
