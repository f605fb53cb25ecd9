// The loop for weights of narrow range: FP8, or fp16 that carries per-key scales of V.
//
// Each tile's weights are taken against that tile's own maximum, so weak keys survive beside a strong one far
// away. Its P V is then folded into O with ordinary fp32 arithmetic, since the FP8 tensor cores accumulate
// with about 14 bits and would drift over a long context.
#pragma once
#include "consumer.cuh"

struct Folded : Consumer {
  using Consumer::Consumer;

  static constexpr int LIFT = 8;  // a tile's largest weight is 2^LIFT, near the top of e4m3
  // Summing the rounded weights makes their rounding cancel. Once they carry V's scales, they cannot serve.
  static constexpr bool SUMS_ROUNDED = !KEYED_V;

  DEVICE void step(Walk& walk) {
    WeightFragment p;
    PerRow gain, shrink;  // of this tile's weights, and of O, against the peak
    {
      ScoreFragment s;
      keys.await_full(), order_copies<CONVERTS_KEYS>(walk.whole());
      start_scores(s, queries, keys.tile(), seat), commit_products(), await_products<0>(s);
      release_keys(walk);
      score(s, walk, walk.solid());
      const PerRow multiplier = scores.multiplier(a), highest = highest_scores(s, multiplier);
      shrink = softmax.raise_peak(highest);
      PerRow reference;
      UNROLL for (int r = 0; r < 2; r++) {
        reference[r] = fmaxf(highest[r], NO_PEAK) - LIFT;
        gain[r] = exp2_fast(reference[r] - softmax.peak[r]);
      }
      take_turn();
      exponentiate(s, multiplier, reference);
      if constexpr (KEYED_V) add_to_sum(own_sum(s), gain), apply_value_scales(s, gain);
      release_notes(), narrow(p, s);
    }
    rescale(o, shrink);
    values.await_full(), order_copies<CONVERTS_VALUES>(walk.whole());
    pass_turn();
    fold(p, gain);
    walk.step++;
  }

  DEVICE void add_to_sum(PerRow added, PerRow gain) {
    UNROLL for (int r = 0; r < 2; r++) softmax.sum[r] = fmaf(added[r], gain[r], softmax.sum[r]);
  }

  // Then lifts each row's largest weight back to 2^LIFT.
  DEVICE void apply_value_scales(ScoreFragment& s, PerRow& gain) const {
    scale_columns(s, notes.tile() + Notes::V_SCALES);
    PerRow lift = row_max<true>(s);
    UNROLL for (int r = 0; r < 2; r++) {
      const float excess = fmaxf(lift[r], 0x1p-100f) * (1.f / (1 << LIFT));
      gain[r] *= excess, lift[r] = reciprocal(excess);
    }
    scale_rows(s, lift);
  }

  // O += gain * P V, FOLD_WIDTH columns at a time in the registers that the scores have left.
  DEVICE void fold(const WeightFragment& p, PerRow gain) {
    UNROLL for (int column = 0; column < OWN_WIDTH; column += FOLD_WIDTH) {
      float product[FOLD_WIDTH / 2], sums[4];
      const bool sums_too = SUMS_ROUNDED && column == 0;
      start_values<false>(product, p, values.tile(), seat.first_column() + column);
      if (sums_too) start_sums(sums, p);
      commit_products(), await_products<0>(product);
      if (column + FOLD_WIDTH == OWN_WIDTH) values.release();
      if (sums_too) pin(sums), add_to_sum({sums[0] / 4, sums[2] / 4}, gain);  // each lane of the quad has it all
      UNROLL for (int i = 0; i < FOLD_WIDTH / 2; i++) o[column / 2 + i] = fmaf(product[i], gain[row_of(i)], o[column / 2 + i]);
    }
  }

  // Attends to this item, and leaves `walk` at the next.
  DEVICE void attend(Walk& walk) {
    open();
    ROLLED while (!walk.done()) step(walk);
    finish(a, item(), seat, o, softmax);
    walk = receive();
  }
};
