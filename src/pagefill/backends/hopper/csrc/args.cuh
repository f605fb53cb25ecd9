// The kernel's one argument. backends/gpu.py declares its fields and fills them. Strides are in bytes.
#pragma once
#include "plan.cuh"

struct Args : Arguments {
  DEVICE const Plan& plan() const { return *reinterpret_cast<const Plan*>(Arguments::plan); }
  DEVICE Counters& counters() const { return reinterpret_cast<Plan*>(Arguments::plan)->counters; }
  DEVICE int items() const { return __ldg(&plan().records) * kv_heads; }
  DEVICE i64 partial_row(int part, int head, int row) const { return i64(part * kv_heads + head) * TILE_ROWS + row; }
  DEVICE float* lse_of(const Row& row) const { return lse + i64(row.token) * kv_heads * GROUP + row.q_head; }
};

DEVICE i64 offset_of(const Rows& rows, const Row& row) { return row.token * rows.token + row.q_head * rows.head; }

DEVICE const float* number_at(const Numbers& numbers, int outer, int inner, int head) {
  return numbers.data + outer * numbers.outer + inner * numbers.inner + head * numbers.head;
}
