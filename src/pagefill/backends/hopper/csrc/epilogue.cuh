// Ends an item: normalises O and stores it, in `out` or as a partial result.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

// Stores the thread's row r of O, times `norm`, into the row that starts at `to`.
template <Type TYPE, bool PARTIAL = false, int N>
DEVICE void store_row(bool wanted, char* to, const float (&o)[N], int r, float norm, auto id) {
  const u32 odd = lane() % 2;
  const u32 own = id.first_column() + (TYPE == FLOAT32 ? my_column() : odd * 8 + lane() % 4 / 2 * 4);
  to += own * bytes_of(TYPE);
  UNROLL for (int i = 2 * r; i < N; i += TYPE == FLOAT32 ? 4 : 8) {
    if (column_of(i) >= VALUE_SIZE) break;
    const bool inside = wanted && (VALUE_SIZE == VALUE_WIDTH || own + column_of(i) < VALUE_SIZE);
    char* at = to + column_of(i) * bytes_of(TYPE);
    if constexpr (PARTIAL) {  // or the keys that stream through L2 would push it out before the merge
      store_to_keep_if(inside, at, __float_as_uint(o[i] * norm), __float_as_uint(o[i + 1] * norm));
    } else if constexpr (TYPE == FLOAT32) {
      store_if(inside, at, __float_as_uint(o[i] * norm), __float_as_uint(o[i + 1] * norm));
    } else {  // neighbouring lanes swap pairs, so that a quad fills a whole 32-byte sector
      const u32 left = pack<TYPE>(o[i] * norm, o[i + 1] * norm);
      const u32 right = pack<TYPE>(o[i + 4] * norm, o[i + 5] * norm);
      const u32 got = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
      store_if(inside, at, odd ? got : left, odd ? right : got);
    }
  }
}

// The distant keys' result is in `out` and lse already. It joins the softmax as one key with that score and value.
DEVICE void add_distant_keys(const Args& a, const Item& item, ConsumerId id, OutputFragment& o, Softmax& softmax) {
  UNROLL for (int r = 0; r < 2; r++) {
    const Row row(item, item.head, id.row(r));
    const float score = LOG2E * *a.lse_of(row), new_max = fmaxf(softmax.row_max[r], score);
    const float correction = exp2_fast(softmax.row_max[r] - new_max), weight = exp2_fast(score - new_max);
    softmax.row_max[r] = new_max;
    softmax.row_sum[r] = fmaf(softmax.row_sum[r], correction, weight / 4);  // each lane of a quad has a share
    const char* values = a.out.data + offset_of(a.out, row) + (id.first_column() + my_column()) * bytes_of(OUT_TYPE);
    UNROLL for (int i = 2 * r; i < OWN_WIDTH / 2; i += 4) {
      const char* at = values + column_of(i) * bytes_of(OUT_TYPE);
      const float2 value = OUT_TYPE == FLOAT32 ? *reinterpret_cast<const float2*>(at)
                                               : unpack_pair<OUT_TYPE>(*reinterpret_cast<const u32*>(at));
      o[i] = fmaf(o[i], correction, value.x * weight);
      o[i + 1] = fmaf(o[i + 1], correction, value.y * weight);
    }
  }
  __syncwarp();
}

// out = O / row_sum, and lse = row_max + log(row_sum). Leaves O zero, for the next item.
template <int N>
DEVICE void epilogue(const Args& a, const Item& item, auto id, float (&o)[N], Softmax softmax, bool both_rows = true) {
  if constexpr (MIXED_PRECISION && N == OWN_WIDTH / 2)
    if (uniform(item.gap > 0 && item.first_step == 0)) add_distant_keys(a, item, id, o, softmax);
  const int partial = uniform(item.partial);
  const bool keeps_lse = lane() % 4 == 0 && id.first_column() == 0;
  UNROLL for (int r = 0; r < 2; r++) {
    if (r == 1 && !both_rows) break;
    const Row row(item, item.head, id.row(r));
    float row_max = softmax.row_max[r];
    float row_sum = quad_sum(softmax.row_sum[r]);
    float norm = a.value_factor;
    if constexpr (V_SCALE == HEAD) norm = __ldg(number_at(a.options.v_scale, 0, 0, item.head));
    if constexpr (SINK_LOGITS) {  // a key with no value, which only the first part has
      const float sink = LOG2E * load_if(item.first_step == 0, number_at(a.options.sink_logits, 0, 0, row.q_head), minus_infinity());
      const float new_max = fmaxf(row_max, sink);
      const float correction = exp2_fast(row_max - new_max);
      row_sum = fmaf(row_sum, correction, exp2_fast(sink - new_max));
      norm *= correction;
      row_max = new_max;
    }
    row_sum = item.flagged ? not_a_number() : row_sum;
    norm = row_sum == 0 ? 0 : norm * reciprocal(row_sum);
    const u32 lse = __float_as_uint((row_max + log2_fast(row_sum)) * LN2);

    if (!INVARIANT && partial >= 0) {
      const i64 index = a.partial_index(partial + id.row(r), item.head);
      store_row<FLOAT32, true>(row.real, reinterpret_cast<char*>(a.partial_out + index * VALUE_SIZE), o, r, norm, id);
      store_if(row.real && keeps_lse, a.partial_lse + index, lse);
    } else {
      store_row<OUT_TYPE>(row.real, a.out.data + offset_of(a.out, row), o, r, norm, id);
      store_if(row.real && keeps_lse && a.lse != nullptr, a.lse_of(row), lse);
    }
  }
  UNROLL for (float& element : o) element = 0;
}
