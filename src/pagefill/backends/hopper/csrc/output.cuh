// Ends an item: normalises O and stores it, in `out` or as one part of a split row tile.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

// Stores the thread's row r of O, times `norm`, into the row that starts at `to`.
template <Type TYPE>
DEVICE void store_row(bool wanted, char* to, const OutputFragment& o, int r, float norm, Seat seat) {
  const u32 odd = lane() % 2;
  const u32 own = seat.first_column() + (TYPE == FLOAT32 ? my_column() : odd * 8 + lane() % 4 / 2 * 4);
  to += own * bytes_of(TYPE);
  UNROLL for (int i = 2 * r; i < OWN_WIDTH / 2; i += TYPE == FLOAT32 ? 4 : 8) {
    if (column_of(i) >= VALUE_SIZE) break;
    const bool inside = wanted && (VALUE_SIZE == VALUE_WIDTH || own + column_of(i) < VALUE_SIZE);
    char* at = to + column_of(i) * bytes_of(TYPE);
    if constexpr (TYPE == FLOAT32) {
      store_if(inside, at, __float_as_uint(o[i] * norm), __float_as_uint(o[i + 1] * norm));
    } else {  // neighbouring lanes swap pairs, so that a quad fills a whole 32-byte sector
      const u32 left = pack<TYPE>(o[i] * norm, o[i + 1] * norm), right = pack<TYPE>(o[i + 4] * norm, o[i + 5] * norm);
      const u32 got = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
      store_if(inside, at, odd ? got : left, odd ? right : got);
    }
  }
}

// Leaves O zero, for the next item.
DEVICE void finish(const Args& a, const Item& item, Seat seat, OutputFragment& o, const Softmax& softmax) {
  const int part = uniform(item.part);
  const bool keeps_lse = lane() % 4 == 0 && seat.first_column() == 0;
  UNROLL for (int r = 0; r < 2; r++) {
    const Row row(item, item.head, seat.row(r));
    float peak = softmax.peak[r], total = quad_sum(softmax.sum[r]), norm = a.value_factor;
    if constexpr (V_SCALE == HEAD) norm = __ldg(a.v_scale.at(0, 0, item.head));
    if constexpr (SINK_LOGITS) {  // a key with no value, which only the first part has
      const float sink = LOG2E * load_if(item.first_step == 0, a.sink_logits + row.q_head, minus_infinity());
      const float top = fmaxf(peak, sink), shrink = exp2_fast(peak - top);
      total = fmaf(total, shrink, exp2_fast(sink - top)), norm *= shrink, peak = top;
    }
    total = part == FLAGGED ? not_a_number() : total;
    norm = total == 0 ? 0 : norm * reciprocal(total);
    const u32 lse = __float_as_uint((peak + log2_fast(total)) * LN2);

    if (!INVARIANT && part >= 0) {
      const i64 index = a.partial_row(part, item.head, seat.row(r));
      store_row<FLOAT32>(row.real, reinterpret_cast<char*>(a.partial_out + index * VALUE_SIZE), o, r, norm, seat);
      store_if(row.real && keeps_lse, a.partial_lse + index, lse);
    } else {
      store_row<OUT_TYPE>(row.real, a.out.data + a.out.offset(row), o, r, norm, seat);
      store_if(row.real && keeps_lse && a.lse != nullptr, a.lse_of(row), lse);
    }
  }
  UNROLL for (float& element : o) element = 0;
}
