// From Q K^T to scores: scales, cap, ALiBi and mask. An option that is off leaves no instruction.
//
// Scores are in base 2, and are left short of a positive `multiplier`, which the exponential's own
// multiply-add applies for nothing.
#pragma once
#include "fragments.cuh"
#include "smem.cuh"
#include "row_mask.cuh"
#include "softmax.cuh"

struct Scores {
  // Otherwise the factor is one positive number, known to the host.
  static constexpr bool ROW_FACTORS = Q_SCALE != NUMBER || K_SCALE == HEAD || ANY_SIGN;

  PerRow factors, slopes;
  int positions[2];
  bool negative;  // whether any factor in the warp is

  // Three consumers have no registers to spare for factors.
  static DEVICE volatile float& factor_in_smem(int r) {
    return in_shared<float>(shared_base() + FACTORS + (opaque(threadIdx.x) - 128) / 4 * 8 + r * 4);
  }

  DEVICE void begin_item(const Args& a, const Item& item, auto id) {
    negative = false;
    UNROLL for (int r = 0; r < 2; r++) {
      const Row row(item, item.head, id.row(r));
      const bool attends = item.kv_len > 0;  // padding rows have neither scales nor slopes
      if constexpr (ROW_FACTORS) {
        float factor = a.score_factor;
        if constexpr (Q_SCALE != NUMBER) factor *= load_if(attends, number_at(a.options.q_scale, 0, Q_SCALE == TOKEN ? a.with_token(row, item).token : 0, row.q_head), 1.f);
        if constexpr (K_SCALE == HEAD) factor *= load_if(attends, number_at(a.options.k_scale, 0, 0, item.head), 1.f);
        // A masked score times 0 would be NaN. This is as good as 0 for any other.
        factor = fabsf(factor) < 0x1p-100f ? 0x1p-100f : factor;
        if constexpr (CONSUMERS == 3) factor_in_smem(r) = factor;
        else factors[r] = factor;
        negative |= __any_sync(ALL_LANES, factor < 0);
      }
      if constexpr (ALIBI) {
        slopes[r] = LOG2E * load_if(attends, number_at(a.options.alibi_slopes, 0, item.request, row.q_head), 0.f);
        positions[r] = row_mask_of(a, item, row).position;
      }
    }
  }

  DEVICE PerRow factor(const Args& a) const {
    if constexpr (!ROW_FACTORS) return {a.score_factor, a.score_factor};
    return CONSUMERS == 3 ? PerRow{factor_in_smem(0), factor_in_smem(1)} : factors;
  }

  DEVICE PerRow multiplier(const Args& a) const {
    if constexpr (ALIBI) return {1, 1};
    if constexpr (SOFTCAP) return {a.cap_factor, a.cap_factor};
    const PerRow signed_factor = factor(a);
    return ROW_FACTORS ? PerRow{fabsf(signed_factor[0]), fabsf(signed_factor[1])} : signed_factor;
  }

  // These two are for the FP8 loop, which may have Int8Scores in this one's place.
  DEVICE void begin_tile(const KeyRing&) const {}
  DEVICE float in_base_2(const Args& a, float s, int r) const { return fmaxf(s * multiplier(a)[r], NO_MAX); }

  // Applies every score option but the mask.
  template <int N>
  DEVICE void apply(const Args& a, float (&s)[N], int first_key, u32 metadata) const {
    if constexpr (K_SCALE_PER_KEY) scale_columns(s, metadata + KeyMetadata::K_SCALES);
    if constexpr (SOFTCAP) {
      scale_rows(s, factor(a));
      UNROLL for (float& score : s) score = tanh_fast(score);
    }
    if constexpr (ALIBI) add_alibi(s, SOFTCAP ? PerRow{a.cap_factor, a.cap_factor} : factor(a), first_key, metadata);
    if (!SOFTCAP && !ALIBI && negative) {
      const PerRow signs = factor(a);
      UNROLL for (int i = 0; i < N; i++) s[i] = signs[row_of(i)] < 0 ? -s[i] : s[i];
    }
  }

  // s = s * pending - slope * |p - j|
  template <int N>
  DEVICE void add_alibi(float (&s)[N], PerRow pending, int first_key, u32 metadata) const {
    const int column = first_key + my_column();
    const PerRow ahead{float(positions[0] - column), float(positions[1] - column)};
    UNROLL for (int i = 0; i < N; i++) {
      const int r = row_of(i);
      const float distance = POSITION_PER_KEY
          ? float(positions[r] - in_shared<int>(metadata + KeyMetadata::POSITIONS + (column_of(i) + my_column()) * 4))
          : ahead[r] - column_of(i);
      s[i] = fmaf(-slopes[r], fabsf(distance), s[i] * pending[r]);
    }
  }
};

// Sets the scores of unseen keys to -inf. It selects, since they may be NaN.
template <int N>
DEVICE void apply_mask(const Args& a, float (&s)[N], const Item& item, auto id, int first_key) {
  UNROLL for (int r = 0; r < 2; r++) {
    const RowMask row_mask = row_mask_of(a, item, Row(item, 0, id.row(r)));
    const int remaining = row_mask.stop - first_key - int(my_column());
    u32 seen;
    UNROLL for (int i = 0; i < N; i++) {
      if (row_of(i) != r) continue;
      if constexpr (RULE == NONE && !WINDOW) {
        s[i] = column_of(i) < remaining ? s[i] : minus_infinity();
      } else {
        if (column_of(i) % 32 == 0) seen = seen_from<2 * N>(a, row_mask, first_key + column_of(i)) >> my_column();
        s[i] = seen & 1 << column_of(i) % 32 ? s[i] : minus_infinity();
      }
    }
  }
}
