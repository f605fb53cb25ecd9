// How matrices lie in a consumer's registers.
//
// A thread holds parts of two rows, which it shares with the three other lanes of its quad. Element i of an
// accumulator is in its row `row_of(i)` and in column `column_of(i) + my_column()`.
#pragma once
#include "config.cuh"
#include "ptx.cuh"

using ScoreFragment = float[TILE_KEYS / 2];
using PFragment = u32[4 * PV_STEPS];
using OutputFragment = float[OWN_WIDTH / 2];

// A number for each of a thread's two rows.
struct PerRow {
  float of[2];

  DEVICE float& operator[](int r) { return of[r]; }
  DEVICE float operator[](int r) const { return of[r]; }
};

constexpr int row_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
DEVICE u32 my_column() { return lane() % 4 * 2; }

// Which of the consumers a warpgroup is, and so which rows and columns of O it has.
struct ConsumerId {
  int index;

  DEVICE u32 first_row() const { return SHARES_ROWS ? 0 : index * 64; }
  DEVICE u32 first_column() const { return SHARES_ROWS ? index * OWN_WIDTH : 0; }
  DEVICE u32 first_key() const { return 0; }  // within a tile
  DEVICE u32 row(int r) const { return first_row() + warp() * 16 + lane() / 4 + 8 * r; }
};

// Among all the consumers' warps, which follow the producer's.
DEVICE int consumer_warp() { return uniform(int(threadIdx.x) / 32 - 4); }

// Which of those a warp is in mainloop_few_rows.cuh, where they all have the same rows.
struct ConsumerWarp {
  static constexpr int ROWS = 16, WIDTH = round_up(ceil_div(VALUE_WIDTH, 4 * CONSUMERS), 16);
  int index;

  DEVICE u32 first_column() const { return index * WIDTH; }
  DEVICE u32 first_key() const { return index * 16; }
  DEVICE u32 row(int r) const { return lane() / 4 + 8 * r; }
};

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Positive floats are in the order of their bits, and one instruction takes the maximum of three integers.
template <bool POSITIVE>
DEVICE float larger(float x, float y) {
  return POSITIVE ? __int_as_float(max(__float_as_int(x), __float_as_int(y))) : fmaxf(x, y);
}

// Each row's maximum over the tile, in every lane of its quad.
template <bool ABSOLUTE = false, bool POSITIVE = false, int N>
DEVICE PerRow reduce_max(const float (&s)[N]) {
  float chains[4];  // two a row, to halve the latency
  UNROLL for (int i = 0; i < N; i++) {
    const float x = ABSOLUTE ? fabsf(s[i]) : s[i];
    chains[i % 4] = i < 4 ? x : larger<POSITIVE>(chains[i % 4], x);
  }
  PerRow result;
  UNROLL for (int r = 0; r < 2; r++) {
    result[r] = fmaxf(chains[2 * r], chains[2 * r + 1]);
    UNROLL for (int other = 1; other < 4; other *= 2)
      result[r] = fmaxf(result[r], __shfl_xor_sync(ALL_LANES, result[r], other));
  }
  return result;
}

// This thread's share of each row's sum, over its first COUNT elements.
template <int COUNT = TILE_KEYS / 2, int N>
DEVICE PerRow thread_sum(const float (&s)[N]) {
  PerRow sum;
  UNROLL for (int i = 0; i < min_of(COUNT, N); i++) sum[row_of(i)] = column_of(i) == 0 ? s[i] : sum[row_of(i)] + s[i];
  return sum;
}

template <int N>
DEVICE void scale_rows(float (&d)[N], PerRow factor) {
  UNROLL for (int i = 0; i < N; i++) d[i] *= factor[row_of(i)];
}

// s = combine(s, the key's number), for numbers in shared memory.
template <int N, class Combine>
DEVICE void combine_columns(float (&s)[N], u32 numbers, Combine combine) {
  UNROLL for (int i = 0; i < N; i += 4) {
    const float2 number = in_shared<float2>(numbers + (column_of(i) + my_column()) * 4);
    UNROLL for (int j = 0; j < 4; j++) s[i + j] = combine(s[i + j], j % 2 ? number.y : number.x);
  }
}
template <int N>
DEVICE void scale_columns(float (&s)[N], u32 factors) {
  combine_columns(s, factors, [](float score, float factor) { return score * factor; });
}

template <int N>
DEVICE void mask_columns(float (&s)[N], u32 seen_keys) {
  combine_columns(s, seen_keys, [](float score, float seen) { return seen ? score : minus_infinity(); });
}

// Which score gives byte j of register i of an FP8 P. convert.cuh puts V's keys in the same order.
constexpr int fp8_source(int i, int j) { return i / 2 * 8 + i % 2 * 2 + j / 2 * 4 + j % 2; }

// Rounds P to the A operand of P V. Keys past those of `s` get 0.
template <int WORDS, int N>
DEVICE void pack_p(u32 (&p)[WORDS], const float (&s)[N]) {
  const u32 zero = N < 2 * WORDS ? fresh(0) : 0;  // ptxas would write a plain one while a wgmma reads `p`
  UNROLL for (int i = 0; i < WORDS; i++) {
    if constexpr (FP8_MMA) {
      p[i] = pack_e4m3(s[fp8_source(i, 0)], s[fp8_source(i, 1)], s[fp8_source(i, 2)], s[fp8_source(i, 3)]);
    } else {
      p[i] = 2 * i < N ? pack<Q_TYPE>(s[2 * i], s[2 * i + 1]) : zero;
    }
  }
}
