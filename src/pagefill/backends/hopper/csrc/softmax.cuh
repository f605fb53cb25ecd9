// Online softmax, in base 2, with lazy rescaling: P = 2^(S - row_max), where `row_max` may lag the true maximum.
//
// It moves only when a score exceeds it by far. So O is seldom rescaled, and most tiles need no maximum at all: the
// sum of their P shows afterwards whether one was needed. Short of overflow, O / row_sum is the same either way.
//
// But only under the true maximum is a row's largest P exactly 1, with no error from rounding it to 16 bits. That
// shows in the logprobs of the token itself, and hardly in those of later ones. So above all, decodes take the true one.
#pragma once
#include "fragments.cuh"

// The max of a row that has seen no key. Being finite, it gives a masked key P = 0, and any other P = inf.
constexpr float NO_MAX = -3e38f;

// s = 2^(s * multiplier - row_max), for the elements from START to STOP.
template <int START = 0, int STOP = TILE_KEYS / 2, int N>
DEVICE void exponentiate(float (&s)[N], PerRow multiplier, PerRow row_max) {
  UNROLL for (int i = START; i < min_of(STOP, N); i++)
    s[i] = exp2_fast(fmaf(s[i], multiplier[row_of(i)], -row_max[row_of(i)]));
}

// The multiply-add is exact and the row max is rounded, so the largest exponent is that rounding error, not 0. Past
// HUGE_MAX it would take P out of range. There both terms are scaled down by a power of two, which changes a
// weight no more than does rounding its score.
constexpr float HUGE_MAX = 0x1p23f;

DEVICE void bound_rounding(PerRow& multiplier, PerRow& row_max) {
  constexpr u32 EXPONENT = 0xFF << 23, ONE = 127 << 23, LAST_BINADE = (127 + 22) << 23;
  UNROLL for (int r = 0; r < 2; r++) {
    const float shrink = __uint_as_float(ONE + LAST_BINADE - max(__float_as_uint(row_max[r]) & EXPONENT, LAST_BINADE));
    multiplier[r] = fmaxf(multiplier[r] * shrink, 0x1p-126f);  // a masked score times 0 would be NaN
    row_max[r] *= shrink;
  }
}

// Rounded down, so that a tile that skips `bound_rounding` can only overflow, which shows.
template <int N>
DEVICE PerRow scaled_max(const float (&s)[N], PerRow multiplier) {
  const PerRow unscaled = reduce_max(s);
  return {__fmul_rd(unscaled[0], multiplier[0]), __fmul_rd(unscaled[1], multiplier[1])};
}

struct Softmax {
  // No element of P exceeds 2^MAX_LOG2_P, which its type must hold.
  static constexpr int MAX_LOG2_P = Q_TYPE == FLOAT16 && !FP8_LOOP ? 14 : 30;
  // Moving the row max sooner, when a tile's max is at hand, saves redoing later tiles. But whether it is at hand
  // depends on the other rows of the tile, so invariant builds move it only when they must.
  static constexpr int RESCALE_THRESHOLD = INVARIANT ? MAX_LOG2_P : MAX_LOG2_P - 8;

  PerRow row_max{NO_MAX, NO_MAX};
  PerRow row_sum{0, 0};  // this thread's share

  // Returns the correction, 2^(old max - new max), by which O must be multiplied.
  DEVICE PerRow update_max(PerRow tile_max, bool true_max = false) {
    PerRow correction;
    UNROLL for (int r = 0; r < 2; r++) {
      const bool moves = tile_max[r] > row_max[r] + (true_max ? 0 : RESCALE_THRESHOLD);
      correction[r] = moves ? exp2_fast(row_max[r] - tile_max[r]) : 1;
      row_max[r] = moves ? tile_max[r] : row_max[r];
      row_sum[r] *= correction[r];
    }
    return correction;
  }

  DEVICE void update_sum(PerRow tile_sum) {
    row_sum[0] += tile_sum[0];
    row_sum[1] += tile_sum[1];
  }

  DEVICE bool max_must_move(PerRow tile_max) const {
    return tile_max[0] > row_max[0] + RESCALE_THRESHOLD | tile_max[1] > row_max[1] + RESCALE_THRESHOLD;
  }
  DEVICE bool is_huge(int r) const { return HUGE_MAX <= fabsf(row_max[r]) && fabsf(row_max[r]) < -NO_MAX; }
  // Whether a tile that took no maximum must be redone with one. P is never negative, so its sum bounds each element.
  // A NaN in one row must not hide the other's overflow.
  static DEVICE bool overflowed(PerRow tile_sum) { return fmaxf(tile_sum[0], tile_sum[1]) > 1 << (MAX_LOG2_P - 1); }
};

template <int N>
DEVICE void rescale(float (&o)[N], PerRow correction) {
  if (__any_sync(ALL_LANES, fminf(correction[0], correction[1]) < 1)) scale_rows(o, correction);
}
