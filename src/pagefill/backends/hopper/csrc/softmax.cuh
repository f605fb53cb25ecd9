// The running softmax, in base 2.
//
// Weights are taken against a peak that moves only when a score outgrows it by far. So O is seldom rescaled, and
// most tiles need no maximum at all: their sums show afterwards whether one was due.
#pragma once
#include "fragments.cuh"

// The peak of a row that has seen no key. Being finite, it gives a masked key weight 0 and any other weight inf.
constexpr float NO_PEAK = -3e38f;

template <int START = 0, int STOP = TILE_KEYS / 2, int N>
DEVICE void exponentiate(float (&s)[N], PerRow multiplier, PerRow reference) {
  UNROLL for (int i = START; i < min_of(STOP, N); i++)
    s[i] = exp2_fast(fmaf(s[i], multiplier[row_of(i)], -reference[row_of(i)]));
}

template <int N>
DEVICE PerRow highest_scores(const float (&s)[N], PerRow multiplier) {
  const PerRow top = row_max(s);
  return {top[0] * multiplier[0], top[1] * multiplier[1]};
}

struct Softmax {
  // No weight exceeds 2^SLACK, which its type must hold.
  static constexpr int SLACK = Q_TYPE == FLOAT16 && !FOLDS ? 14 : 30;
  // Moving the peak sooner, when the maximum is at hand, saves redoing later tiles. But whether it is at hand
  // depends on the other rows of the tile, so invariant builds move it only when they must.
  static constexpr int PATIENCE = INVARIANT ? SLACK : SLACK - 8;

  PerRow peak{NO_PEAK, NO_PEAK};
  PerRow sum{0, 0};  // this thread's share

  // Returns the factor by which O must shrink.
  DEVICE PerRow raise_peak(PerRow highest) {
    PerRow shrink;
    UNROLL for (int r = 0; r < 2; r++) {
      const bool moves = highest[r] > peak[r] + PATIENCE;
      shrink[r] = moves ? exp2_fast(peak[r] - highest[r]) : 1;
      peak[r] = moves ? highest[r] : peak[r];
      sum[r] *= shrink[r];
    }
    return shrink;
  }

  DEVICE void add(PerRow added) { sum[0] += added[0], sum[1] += added[1]; }

  DEVICE bool outgrown_by(PerRow highest) const {
    return highest[0] > peak[0] + PATIENCE | highest[1] > peak[1] + PATIENCE;
  }
  static DEVICE bool outgrown(PerRow added) { return added[0] + added[1] > float(1 << (SLACK - 1)); }
};

DEVICE void rescale(OutputFragment& o, PerRow shrink) {
  if (__any_sync(ALL_LANES, fminf(shrink[0], shrink[1]) < 1)) scale_rows(o, shrink);
}
