// The loop for weights of narrow range: FP8, or fp16 that carries per-key scales of V.
//
// Each tile's weights are taken against that tile's own maximum, so weak keys survive beside a strong one far
// away. Its P V is then folded into O with ordinary fp32 arithmetic, since the FP8 tensor cores accumulate
// with about 14 bits and would drift over a long context. The product takes the registers that the scores have
// left, so nothing overlaps within a consumer; the other consumers fill the gaps.
#pragma once
#include "consumer.cuh"

constexpr int LIFT = 8;  // a tile's largest weight is 2^LIFT, near the top of e4m3

// p = 2^((s - top) * multiplier + LIFT) in e4m3, with no exponential. An e4m3 byte is its own logarithm, in
// eighths: byte c is 2^((c - 56) / 8), and up to 6% more between powers of two. So rounding the score to a byte is
// the whole job. Its error is 3.2% RMS, against 2.7% for an exact exponential rounded to e4m3. The 0.45 takes out
// the mean of that excess, and still leaves the largest weight exact.
DEVICE void exponentiate_to_e4m3(WeightFragment& p, const ScoreFragment& s, PerRow multiplier, PerRow top) {
  constexpr float TOP_BYTE = 56 + 8 * LIFT - 0.45f, UNIT = 0x1p-24f;
  PerRow slope, base;
  UNROLL for (int r = 0; r < 2; r++) {
    slope[r] = multiplier[r] * (8 * UNIT);
    base[r] = __fmaf_rd(fmaxf(top[r], NO_PEAK), -slope[r], TOP_BYTE * UNIT);  // down, so that no byte passes the top
  }
  UNROLL for (int i = 0; i < 4 * VALUE_DEPTH; i++) {
    const auto byte = [&](int j) { return fmaf(s[fp8_source(i, j)], slope[i % 2], base[i % 2]); };
    p[i] = pack_bytes(byte(0), byte(1), byte(2), byte(3));
  }
}

struct Folded : Consumer {
  using Consumer::Consumer;

  WeightFragment p;
  PerRow highest;  // of the tile's scores
  PerRow added;    // with KEYED_V: this thread's share of the weights' sum
  PerRow excess;   // with KEYED_V: what `p` has been divided by since

  // One tile, whose K has arrived. CRUISING: it is unmasked, and not the last.
  template <bool CRUISING>
  DEVICE void attend_tile(Walk& walk) {
    const bool whole = CRUISING || walk.whole(), last = !CRUISING && walk.at_last();
    ScoreFragment s;
    order_copies<CONVERTS_KEYS>(whole);
    start_scores(s, queries, keys.tile(), seat), await_products<0>(s);
    release_keys(last);
    score(s, walk, CRUISING || walk.unmasked());
    take_turn(false), weigh(s), pin(p), pass_turn(false), release_notes();
    values.await_full(), order_copies<CONVERTS_VALUES>(whole);
    fold(last);
    walk.step++;
  }

  DEVICE void weigh(ScoreFragment& s) {
    const PerRow multiplier = scores.multiplier(a), top = row_max(s);
    UNROLL for (int r = 0; r < 2; r++) highest[r] = fmaxf(top[r] * multiplier[r], NO_PEAK);
    if constexpr (!KEYED_V) return exponentiate_to_e4m3(p, s, multiplier, top);

    exponentiate(s, multiplier, highest);
    added = own_sum(s);
    scale_columns(s, notes.tile() + Notes::V_SCALES);
    excess = row_max<true>(s);
    UNROLL for (int r = 0; r < 2; r++) excess[r] = fmaxf(excess[r], 0x1p-100f) * (1.f / (1 << LIFT));
    scale_rows(s, {reciprocal(excess[0]), reciprocal(excess[1])});
    narrow(p, s);
  }

  // Returns what the weights in `p` are worth against the peak.
  DEVICE PerRow meet_peak() {
    if (__any_sync(ALL_LANES, softmax.outgrown_by(highest))) scale_rows(o, softmax.raise_peak(highest));
    PerRow gain;
    UNROLL for (int r = 0; r < 2; r++) {
      gain[r] = exp2_fast(highest[r] - softmax.peak[r]);
      if constexpr (KEYED_V) softmax.sum[r] = fmaf(added[r], gain[r], softmax.sum[r]);
      gain[r] *= KEYED_V ? excess[r] : 1.f / (1 << LIFT);
    }
    return gain;
  }

  // O += gain * P V, PRODUCT_WIDTH columns at a time. Other waits hide behind the first product.
  DEVICE void fold(bool last_tile) {
    PerRow gain;
    const auto fold_columns = [&](auto& product, int column) {
      start_values<false>(product, p, values.tile(), row_of_channel(seat.first_column()) + column);
      if (column == 0) {
        gain = meet_peak();
        if (!last_tile) keys.await_full();
      }
      await_products<0>(product);
      if (column + PRODUCT_WIDTH == OWN_WIDTH) values.release();
      UNROLL for (int i = 0; i < PRODUCT_WIDTH / 2; i++)
        o[column / 2 + i] = fmaf(product[i], gain[row_of(i)], o[column / 2 + i]);
    };
    UNROLL for (int column = 0; column + PRODUCT_WIDTH < OWN_WIDTH; column += PRODUCT_WIDTH) {
      float product[PRODUCT_WIDTH / 2];
      fold_columns(product, column);
    }
    // The last product runs on into V's ones. Summing the weights as they were rounded cancels most of that rounding.
    float product[(PRODUCT_WIDTH + ONES) / 2];
    fold_columns(product, OWN_WIDTH - PRODUCT_WIDTH);
    if constexpr (ONES)
      UNROLL for (int r = 0; r < 2; r++)  // each lane of a quad has the whole sum
        softmax.sum[r] = fmaf(product[PRODUCT_WIDTH / 2 + 2 * r], gain[r] / 4, softmax.sum[r]);
  }

  // Attends to this item, and leaves `walk` at the next. Runs of unmasked tiles have a loop with fewer branches.
  DEVICE void attend(Walk& walk) {
    open(), keys.await_full();
    ROLLED do {
      ROLLED for (const int stop = walk.step + walk.unmasked_run(); walk.step < stop;) attend_tile<true>(walk);
      attend_tile<false>(walk);
    } while (!walk.done());
    finish(a, item(), seat, o, softmax);
    walk = receive();
  }
};
