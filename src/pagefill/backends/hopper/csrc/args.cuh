// The kernel's one argument. backends/gpu.py declares its fields and fills them. Strides are in bytes.
#pragma once
#include "smem.cuh"

struct Args : Arguments {
  DEVICE Plan plan() const { return {reinterpret_cast<const int*>(Arguments::plan), header()}; }
  DEVICE Counters& counters() const { return reinterpret_cast<Header*>(Arguments::plan)->counters; }
  DEVICE int items() const { return header().records * kv_heads; }
  DEVICE int busy_blocks() const { return min(items(), int(gridDim.x)); }  // the others have no item
  DEVICE u32 partial_index(u32 partial_row, u32 head) const { return partial_row * kv_heads + head; }
  DEVICE Row with_token(Row row, const Item& item) const {
    row.token = load_if(item.members > 0, plan().listed_token(row.token), u32(row.token));
    return row;
  }
  DEVICE float* lse_of(const Row& row) const { return lse + i64(row.token) * kv_heads * GROUP + row.q_head; }
};

DEVICE i64 offset_of(const Rows& rows, const Row& row) { return row.token * rows.token + row.q_head * rows.head; }

DEVICE const float* number_at(const Numbers& numbers, int outer, int inner, int head) {
  return numbers.data + outer * numbers.outer + inner * numbers.inner + head * numbers.head;
}
