// The loop for weights of narrow range: FP8, or fp16 that carries per-key scales of V.
//
// Each tile's weights are taken against that tile's own maximum, so weak keys survive beside a strong one far
// away. Its P V is then folded into O with ordinary fp32 arithmetic, since the FP8 tensor cores accumulate
// with about 14 bits and would drift over a long context. The product takes the registers that the scores have
// left, so nothing overlaps within a consumer; the other consumers fill the gaps.
#pragma once
#include "consumer.cuh"

// p = 2^(s * multiplier - reference) in e4m3, with no exponential. An e4m3 byte is its own logarithm, in eighths:
// byte c is 2^((c - 56) / 8), and up to 6% more between powers of two. So rounding the score to a byte is the whole
// job. Its error is 3.2% RMS, against 2.7% for an exact exponential rounded to e4m3. OFFSET takes out the mean
// of that excess, and still leaves a whole power of two, such as a tile's largest weight, exact.
DEVICE void exponentiate_to_e4m3(WeightFragment& p, const ScoreFragment& s, PerRow multiplier, PerRow reference) {
  constexpr float OFFSET = 56 - 0.45f, UNIT = 0x1p-24f;
  PerRow slope, base;
  UNROLL for (int r = 0; r < 2; r++) slope[r] = multiplier[r] * (8 * UNIT), base[r] = fmaf(reference[r], -8 * UNIT, OFFSET * UNIT);
  UNROLL for (int i = 0; i < 4 * VALUE_DEPTH; i++) {
    const auto byte = [&](int j) { return fmaf(s[fp8_source(i, j)], slope[i % 2], base[i % 2]); };
    p[i] = pack_bytes(byte(0), byte(1), byte(2), byte(3));
  }
}

struct Folded : Consumer {
  using Consumer::Consumer;

  static constexpr int LIFT = 8;  // a tile's largest weight is 2^LIFT, near the top of e4m3
  // Past this, a score's own rounding error would push its weight off the top.
  static constexpr float HUGE_SCORE = 0x1p18f;

  WeightFragment p;
  PerRow gain;  // of the weights in `p`, against the peak

  template <bool CRUISING>
  DEVICE void weigh(const Walk& walk) {
    ScoreFragment s;
    keys.await_full(), order_copies<CONVERTS_KEYS>(CRUISING || walk.whole());
    start_scores(s, queries, keys.tile(), seat), await_products<0>(s);
    release_keys(!CRUISING && walk.at_last());
    score(s, walk, CRUISING || walk.solid());

    const PerRow multiplier = scores.multiplier(a), top = row_max(s);
    PerRow highest, reference;
    UNROLL for (int r = 0; r < 2; r++) highest[r] = fmaxf(top[r] * multiplier[r], NO_PEAK), reference[r] = highest[r] - LIFT;
    const auto huge = [&](int r) { return fabsf(highest[r]) > HUGE_SCORE & highest[r] > NO_PEAK; };
    if (__any_sync(ALL_LANES, softmax.outgrown_by(highest) | huge(0) | huge(1))) {
      scale_rows(o, softmax.raise_peak(highest));
      UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) s[i] -= huge(row_of(i)) ? top[row_of(i)] : 0;
      UNROLL for (int r = 0; r < 2; r++) reference[r] = huge(r) ? -LIFT : reference[r];
    }
    UNROLL for (int r = 0; r < 2; r++) gain[r] = exp2_fast(highest[r] - softmax.peak[r] - LIFT);

    if constexpr (KEYED_V) {
      exponentiate(s, multiplier, reference);
      add_to_sum(own_sum(s)), apply_value_scales(s), narrow(p, s);
    } else {
      exponentiate_to_e4m3(p, s, multiplier, reference);
    }
    release_notes();
  }

  DEVICE void add_to_sum(PerRow added) {
    UNROLL for (int r = 0; r < 2; r++) softmax.sum[r] = fmaf(added[r], gain[r], softmax.sum[r]);
  }

  // Then lifts each row's largest weight back to 2^LIFT.
  DEVICE void apply_value_scales(ScoreFragment& s) {
    scale_columns(s, notes.tile() + Notes::V_SCALES);
    PerRow lift = row_max<true>(s);
    UNROLL for (int r = 0; r < 2; r++) {
      const float excess = fmaxf(lift[r], 0x1p-100f) * (1.f / (1 << LIFT));
      gain[r] *= excess, lift[r] = reciprocal(excess);
    }
    scale_rows(s, lift);
  }

  // O += gain * P V, FOLD_WIDTH columns at a time. The denominator sums the weights as they were rounded, which
  // cancels most of that rounding; once they carry V's scales they cannot serve.
  DEVICE void fold(bool whole) {
    values.await_full(), order_copies<CONVERTS_VALUES>(whole);
    UNROLL for (int column = 0; column < OWN_WIDTH; column += FOLD_WIDTH) {
      float product[FOLD_WIDTH / 2], sums[4];
      start_values<false>(product, p, values.tile(), seat.first_column() + column);
      const bool last = column + FOLD_WIDTH == OWN_WIDTH, sums_too = last && !KEYED_V;
      if (sums_too) start_sums(sums, p), await_products<1>(product);
      else await_products<0>(product);
      if (last) values.release();
      UNROLL for (int i = 0; i < FOLD_WIDTH / 2; i++) o[column / 2 + i] = fmaf(product[i], gain[row_of(i)], o[column / 2 + i]);
      if (sums_too) await_products<0>(sums), add_to_sum({sums[0] / 4, sums[2] / 4});  // each lane of a quad has it all
    }
  }

  // Attends to this item, and leaves `walk` at the next. Runs of solid tiles have a loop with fewer branches.
  DEVICE void attend(Walk& walk) {
    open(), take_turn(true), pass_turn(true);
    ROLLED do {
      ROLLED for (const int stop = walk.step + walk.solid_run(); walk.step < stop; walk.step++) weigh<true>(walk), fold(true);
      weigh<false>(walk), fold(walk.whole()), walk.step++;
    } while (!walk.done());
    finish(a, item(), seat, o, softmax);
    walk = receive();
  }
};
