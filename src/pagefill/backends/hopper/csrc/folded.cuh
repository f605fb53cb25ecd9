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

  struct Product {
    float columns[FOLD_WIDTH / 2], sums[4];
  };

  ScoreFragment s;
  WeightFragment p;
  PerRow reference;  // the score whose weight is 1
  PerRow gain;       // of the weights in `p`, against the peak

  DEVICE void find_reference(const Walk& walk) {
    release_keys(walk.at_last());
    score(s, walk, walk.solid());
    const PerRow highest = highest_scores(s, scores.multiplier(a));
    if (__any_sync(ALL_LANES, softmax.outgrown_by(highest))) {
      const PerRow shrink = softmax.raise_peak(highest);
      scale_rows(o, shrink), gain[0] *= shrink[0], gain[1] *= shrink[1];
    }
    UNROLL for (int r = 0; r < 2; r++) reference[r] = fmaxf(highest[r], NO_PEAK) - LIFT;
  }

  DEVICE void weigh() {
    UNROLL for (int r = 0; r < 2; r++) gain[r] = exp2_fast(reference[r] - softmax.peak[r]);
    exponentiate(s, scores.multiplier(a), reference);
    if constexpr (KEYED_V) add_to_sum(own_sum(s)), apply_value_scales();
    release_notes(), narrow(p, s);
  }

  DEVICE void add_to_sum(PerRow added) {
    UNROLL for (int r = 0; r < 2; r++) softmax.sum[r] = fmaf(added[r], gain[r], softmax.sum[r]);
  }

  // Then lifts each row's largest weight back to 2^LIFT.
  DEVICE void apply_value_scales() {
    scale_columns(s, notes.tile() + Notes::V_SCALES);
    PerRow lift = row_max<true>(s);
    UNROLL for (int r = 0; r < 2; r++) {
      const float excess = fmaxf(lift[r], 0x1p-100f) * (1.f / (1 << LIFT));
      gain[r] *= excess, lift[r] = reciprocal(excess);
    }
    scale_rows(s, lift);
  }

  // FOLD_WIDTH columns of P V.
  DEVICE void start_product(Product& product, int column) const {
    start_values<false>(product.columns, p, values.tile(), seat.first_column() + column);
    if (SUMS_ROUNDED && column == 0) start_sums(product.sums, p);
    commit_products();
  }
  // O += gain * product
  DEVICE void fold(Product& product, int column) {
    await_products<0>(product.columns);
    if (column + FOLD_WIDTH == OWN_WIDTH) values.release();
    if (SUMS_ROUNDED && column == 0) pin(product.sums), add_to_sum({product.sums[0] / 4, product.sums[2] / 4});
    float* columns = o + column / 2;
    UNROLL for (int i = 0; i < FOLD_WIDTH / 2; i++) columns[i] = fmaf(product.columns[i], gain[row_of(i)], columns[i]);
  }

  // A tile's scores and weights, with nothing beside them. Consumers take turns at the exponentials.
  DEVICE void begin_tile(const Walk& walk) {
    keys.await_full(), order_copies<CONVERTS_KEYS>(walk.whole());
    start_next_scores(s), await_products<0>(s);
    find_reference(walk);
    take_turn(), weigh(), pass_turn();
  }
  // Its product, in the registers that the scores have left.
  DEVICE void end_tile(Walk& walk) {
    values.await_full(), order_copies<CONVERTS_VALUES>(walk.whole());
    UNROLL for (int column = 0; column < OWN_WIDTH; column += FOLD_WIDTH) {
      Product product;
      start_product(product, column), fold(product, column);
    }
    walk.step++;
  }
  // Both at once, where there are registers for it: one tile's product hides behind the next one's maximum, and
  // its folding among the exponentials.
  DEVICE void end_and_begin(Walk& walk) {
    const bool values_whole = CONVERTS_VALUES || walk.whole();
    walk.step++;
    await_both(keys, values);
    order_copies<CONVERTS_KEYS>(walk.whole() && values_whole);
    Product product;
    start_next_scores(s), start_product(product, 0), await_products<1>(s);
    find_reference(walk);
    take_turn(), fold(product, 0), weigh(), pass_turn();
  }

  // Attends to this item, and leaves `walk` at the next.
  DEVICE void attend(Walk& walk) {
    open(), gain = {};
    ROLLED do {
      begin_tile(walk);
      if constexpr (EARLY_SCORES) ROLLED while (!walk.at_last()) end_and_begin(walk);
      end_tile(walk);
    } while (!EARLY_SCORES && !walk.done());
    finish(a, item(), seat, o, softmax);
    walk = receive();
  }
};
