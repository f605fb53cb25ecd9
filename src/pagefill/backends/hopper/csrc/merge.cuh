// The reduction of split-KV, once every item is done. All blocks share the work, and splits are added in key order,
// so a run repeats bit for bit.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

// Four columns of one row: O = sum(exp(lse_i) O_i) / sum(exp(lse_i)) over its splits i, as an online softmax.
DEVICE void merge_columns(const Args& a, const Merge& merge, int head, int row_in_tile, int column) {
  constexpr int BATCH = CONSUMER_REGISTERS / 10;  // splits whose loads are in flight together, at 5 registers each
  const Row row(merge, head, row_in_tile);
  if (!row.real) return;
  float row_max = NO_MAX, row_sum = 0, o[4] = {};
  ROLLED for (int first = 0; first < merge.parts; first += BATCH) {
    float lse[BATCH], new_max = row_max;
    float4 partial[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const i64 index = a.partial_row(merge.first_part + first + i, head, row_in_tile);
      lse[i] = minus_infinity();
      partial[i] = {};
      if (first + i < merge.parts) {
        lse[i] = __ldcg(a.partial_lse + index);
        partial[i] = __ldcg(reinterpret_cast<const float4*>(a.partial_out + index * VALUE_SIZE + column));
      }
    }
    UNROLL for (int i = 0; i < BATCH; i++) new_max = fmaxf(new_max, lse[i]);
    const float correction = exp2_fast((row_max - new_max) * LOG2E);
    row_max = new_max;
    row_sum *= correction;
    UNROLL for (float& element : o) element *= correction;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float weight = exp2_fast((lse[i] - row_max) * LOG2E);
      const float values[4] = {partial[i].x, partial[i].y, partial[i].z, partial[i].w};
      row_sum += weight;
      UNROLL for (int c = 0; c < 4; c++) o[c] = fmaf(weight, values[c], o[c]);
    }
  }
  UNROLL for (float& element : o) element *= row_sum == 0 ? 0 : reciprocal(row_sum);

  char* to = a.out.data + a.out.offset(row) + column * bytes_of(OUT_TYPE);
  if constexpr (OUT_TYPE == FLOAT32) {
    reinterpret_cast<float2*>(to)[0] = {o[0], o[1]};
    reinterpret_cast<float2*>(to)[1] = {o[2], o[3]};
  } else {
    *reinterpret_cast<uint2*>(to) = {pack<OUT_TYPE>(o[0], o[1]), pack<OUT_TYPE>(o[2], o[3])};
  }
  if (a.lse != nullptr && column == 0) *a.lse_of(row) = fmaf(log2_fast(row_sum), LN2, row_max);
}

// Run by a block's consumers after the last of its `items`.
DEVICE void merge_splits(const Args& a, int items) {
  const u32 tiles = a.plan->merges * a.kv_heads;
  const u32 rank = threadIdx.x - 128;
  if (tiles == 0) return;
  barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);
  if (rank == 0) {
    const int all_items = a.items();
    __threadfence();
    atomicAdd(&a.counters->items_done, items);
    while (load_acquire(&a.counters->items_done) < all_items) {}
  }
  barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);

  // Rows are outermost and warps are dealt across blocks, so the few real rows of short queries still spread wide.
  constexpr u32 TASKS_PER_ROW = VALUE_SIZE / 4;
  const u32 first = (rank / 32 * gridDim.x + blockIdx.x) * 32 + lane();
  ROLLED for (u32 task = first; task < TILE_ROWS * tiles * TASKS_PER_ROW; task += gridDim.x * 128 * CONSUMERS) {
    const u32 row = task / TASKS_PER_ROW / tiles;
    const u32 tile = task / TASKS_PER_ROW % tiles;
    merge_columns(a, a.plan->merge(tile / a.kv_heads), tile % a.kv_heads, row, task % TASKS_PER_ROW * 4);
  }
}
