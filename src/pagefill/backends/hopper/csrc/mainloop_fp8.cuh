// The main loop for a P of narrow range: FP8, or fp16 that carries per-key scales of V. Q K^T may be in INT8.
//
// Each tile's P is taken against that tile's own maximum, so weak keys survive beside a strong one far away.
// Accumulation has two levels: a tile's P V is made apart and added to O in ordinary fp32, since the FP8 tensor cores
// accumulate with about 14 bits and would drift over a long context. P V takes the registers that S has left, so
// nothing overlaps within a consumer; the other consumers fill the gaps.
#pragma once
#include "consumer.cuh"

constexpr int MAX_OFFSET = 8;  // the largest element of a tile's P is 2^MAX_OFFSET, near the top of e4m3

// p = 2^((s - s_max) * multiplier + MAX_OFFSET) in e4m3, with no exponential. An e4m3 byte is its own logarithm, in
// eighths: byte c is 2^((c - 56) / 8), and up to 6% more between powers of two. So rounding the score to a byte is
// the whole job. Its error is 3.2% RMS, against 2.7% for an exact exponential rounded to e4m3. The 0.45 takes out
// the mean of that excess, and still leaves the largest element exact.
DEVICE void exponentiate_to_e4m3(PFragment& p, const ScoreFragment& s, PerRow multiplier, PerRow s_max) {
  constexpr float TOP_BYTE = 56 + 8 * MAX_OFFSET - 0.45f, UNIT = 0x1p-24f;
  PerRow slope, base;
  UNROLL for (int r = 0; r < 2; r++) {
    const float top = fmaxf(s_max[r], -0x1p120f);
    slope[r] = fminf(multiplier[r] * (8 * UNIT), reciprocal(fabsf(top)));  // for the reason of `bound_rounding`
    base[r] = __fmaf_rd(top, -slope[r], TOP_BYTE * UNIT);  // down, so that no byte passes the top
  }
  UNROLL for (int i = 0; i < 4 * PV_STEPS; i++) {
    const auto byte = [&](int j) { return fmaf(s[fp8_source(i, j)], slope[i % 2], base[i % 2]); };
    p[i] = pack_bytes(byte(0), byte(1), byte(2), byte(3));
  }
}

struct MainloopFp8 : Consumer {
  using Consumer::Consumer;

  PFragment p;
  PerRow tile_max;
  PerRow tile_sum;   // with V_SCALE_PER_KEY: this thread's share of P's sum, before V's scales
  PerRow p_descale;  // with V_SCALE_PER_KEY: what `p` has been divided by, after V's scales

  // One tile, whose K has arrived. INTERIOR: it is unmasked, and not the last.
  template <bool INTERIOR>
  DEVICE void attend_tile(TileIterator& iter) {
    const bool all_seen = INTERIOR || INT8_QK || iter.all_seen();
    const bool last_tile = !INTERIOR && iter.at_last();

    // S = Q K^T
    ScoreFragment s;
    fence_cp_async<CONVERTS_KEYS>(all_seen);
    multiply_qk(s);
    release_keys(last_tile);
    modify_scores(s, iter, INTERIOR || iter.unmasked(), id);

    // P = 2^(S - tile_max)
    take_turn(false);
    compute_p(s);
    fence_operand(p);
    pass_turn(false);
    release_metadata();

    // O += 2^(tile_max - row_max) P V
    values.wait_full();
    fence_cp_async<CONVERTS_VALUES>(all_seen);
    accumulate_pv(last_tile);
    iter.step++;
  }

  DEVICE void multiply_qk(ScoreFragment& s) {
    Choose<INT8_QK, u32, float> products[TILE_KEYS / 2];
    issue_qk(products, queries, keys.tile(), id);
    scores.begin_tile(keys);
    wgmma_wait<0>(products);
    UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) s[i] = INT8_QK ? biased_float(products[i]) : products[i];
  }

  DEVICE void compute_p(ScoreFragment& s) {
    PerRow multiplier = scores.multiplier(a);
    const PerRow s_max = reduce_max<false, INT8_QK && !SOFTCAP>(s);
    UNROLL for (int r = 0; r < 2; r++) tile_max[r] = scores.in_base_2(a, s_max[r], r);
    if constexpr (!V_SCALE_PER_KEY) return exponentiate_to_e4m3(p, s, multiplier, s_max);

    // V's scales may have any size, so each row of the scaled P is brought back into range.
    PerRow reference = tile_max;
    bound_rounding(multiplier, reference);
    exponentiate(s, multiplier, reference);
    tile_sum = thread_sum(s);
    scale_columns(s, metadata.tile() + KeyMetadata::V_SCALES);
    p_descale = reduce_max<true>(s);
    UNROLL for (int r = 0; r < 2; r++) p_descale[r] = fmaxf(p_descale[r], 0x1p-100f) * (1.f / (1 << MAX_OFFSET));
    scale_rows(s, {reciprocal(p_descale[0]), reciprocal(p_descale[1])});
    pack_p(p, s);
  }

  // Moves the row max if it must. Returns the factor that brings `p` from the tile's max to the row's.
  DEVICE PerRow update_softmax() {
    if (__any_sync(ALL_LANES, softmax.max_must_move(tile_max))) scale_rows(o, softmax.update_max(tile_max));
    PerRow gain;
    UNROLL for (int r = 0; r < 2; r++) {
      gain[r] = exp2_fast(tile_max[r] - softmax.row_max[r]);
      if constexpr (V_SCALE_PER_KEY) softmax.row_sum[r] = fmaf(tile_sum[r], gain[r], softmax.row_sum[r]);
      gain[r] *= V_SCALE_PER_KEY ? p_descale[r] : 1.f / (1 << MAX_OFFSET);
    }
    return gain;
  }

  // O += gain * P V, PRODUCT_WIDTH columns at a time. Other waits hide behind the first wgmma.
  DEVICE void accumulate_pv(bool last_tile) {
    PerRow gain;
    float v_scale = 1;
    const auto accumulate_columns = [&](auto& pv, int column) {
      issue_pv<false>(pv, p, values.tile(), row_of_channel(id.first_column()) + column);
      if (column == 0) {
        if constexpr (INT8_QK) v_scale = in_shared<float>(scale_slot(VALUE_SCALES, values.stage));
        gain = update_softmax();
        if (!last_tile) keys.wait_full();
      }
      wgmma_wait<0>(pv);
      if (column + PRODUCT_WIDTH == OWN_WIDTH) values.release();
      UNROLL for (int i = 0; i < PRODUCT_WIDTH / 2; i++)
        o[column / 2 + i] = fmaf(pv[i], gain[row_of(i)] * v_scale, o[column / 2 + i]);
    };
    UNROLL for (int column = 0; column + PRODUCT_WIDTH < OWN_WIDTH; column += PRODUCT_WIDTH) {
      float pv[PRODUCT_WIDTH / 2];
      accumulate_columns(pv, column);
    }
    // The last wgmma runs on into V's columns of ones. Summing P as it was rounded cancels most of that rounding.
    float pv[(PRODUCT_WIDTH + ONES) / 2];
    accumulate_columns(pv, OWN_WIDTH - PRODUCT_WIDTH);
    if constexpr (ONES)
      UNROLL for (int r = 0; r < 2; r++)  // each lane of a quad has the whole sum
        softmax.row_sum[r] = fmaf(pv[PRODUCT_WIDTH / 2 + 2 * r], gain[r] / 4, softmax.row_sum[r]);
  }

  // Attends to this item, and leaves `iter` at the next. Runs of unmasked tiles have a loop with fewer branches.
  // Distant keys have no mask to branch on, and no registers for a second loop.
  DEVICE void run(TileIterator& iter) {
    begin_item();
    keys.wait_full();
    ROLLED do {
      ROLLED for (const int stop = iter.step + (INT8_QK ? 0 : iter.unmasked_run()); iter.step < stop;) attend_tile<true>(iter);
      attend_tile<false>(iter);
    } while (!iter.done());
    epilogue(a, item(), id, o, softmax);
    iter = next_item();
  }
};
