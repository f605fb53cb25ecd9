// From INT8 products to scores, in place of scores.cuh. kv/quantise.py makes the operands:
//
//   q . k = q_scale[row] * k_scale[tile] * (q8 . k8) + (q . mean of K)[row]
#pragma once
#include "fragments.cuh"
#include "smem.cuh"

// A product is below 2^22 in size. Added to the bits of this number, it gives those of their sum.
constexpr float PRODUCT_BIAS = 0x1.8p23f;
DEVICE float biased_float(u32 product) { return __uint_as_float(product + __float_as_uint(PRODUCT_BIAS)); }

struct Int8Scores {
  PerRow factor, offset;  // of this tile: score = biased product * factor + offset

  // The scales of a quad's two rows, and their offsets. Registers are too few to keep them.
  static DEVICE u32 of_rows() { return shared_base() + FACTORS + (opaque(threadIdx.x) - 128) / 4 * 16; }

  DEVICE void begin_item(const Args& a, const Item& item, auto id) {
    UNROLL for (int r = 0; r < 2; r++) {
      const Row row(item, item.head, id.row(r));
      const float2 given = *reinterpret_cast<const float2*>(number_at(a.options.q_scale, 0, row.token, row.q_head));
      in_shared<float>(of_rows() + 4 * r) = a.score_factor * given.x;
      in_shared<float>(of_rows() + 4 * r + 8) = a.score_factor * given.y;
    }
  }

  DEVICE void begin_tile(const KeyRing& keys) {
    const float k_scale = in_shared<float>(scale_slot(KEY_SCALES, keys.stage));
    const float4 rows = in_shared<float4>(of_rows());
    factor = {rows.x * k_scale, rows.y * k_scale};
    offset = {fmaf(factor[0], -PRODUCT_BIAS, rows.z), fmaf(factor[1], -PRODUCT_BIAS, rows.w)};
  }

  template <int N>
  DEVICE void apply(const Args&, float (&s)[N], int, u32) const {
    if constexpr (SOFTCAP) UNROLL for (int i = 0; i < N; i++) s[i] = tanh_fast(fmaf(s[i], factor[row_of(i)], offset[row_of(i)]));
  }

  DEVICE PerRow multiplier(const Args& a) const { return SOFTCAP ? PerRow{a.cap_factor, a.cap_factor} : factor; }

  // No key is masked, so the NaN scale of a tile or a row may pass.
  DEVICE float in_base_2(const Args& a, float s, int r) const { return fmaf(s, multiplier(a)[r], SOFTCAP ? 0 : offset[r]); }
};
