// Joins the parts of split row tiles, once every item is done. All blocks share the work, and parts are added in
// key order, so a run repeats bit for bit.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

// Four columns of one row.
DEVICE void merge_columns(const Args& a, const Merge& merge, int head, int row_in_tile, int column) {
  constexpr int BATCH = CONSUMER_REGISTERS / 10;  // parts whose loads are in flight together, at 5 registers each
  const Row row(merge, head, row_in_tile);
  if (!row.real) return;
  float peak = NO_PEAK, total = 0, sum[4] = {};
  ROLLED for (int first = 0; first < merge.parts; first += BATCH) {
    float lse[BATCH], top = peak;
    float4 part[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const i64 index = a.partial_row(merge.first_part + first + i, head, row_in_tile);
      lse[i] = minus_infinity(), part[i] = {};
      if (first + i < merge.parts) {
        lse[i] = __ldcg(a.partial_lse + index);
        part[i] = __ldcg(reinterpret_cast<const float4*>(a.partial_out + index * VALUE_SIZE + column));
      }
    }
    UNROLL for (int i = 0; i < BATCH; i++) top = fmaxf(top, lse[i]);
    const float shrink = exp2_fast((peak - top) * LOG2E);
    peak = top, total *= shrink;
    UNROLL for (float& element : sum) element *= shrink;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float weight = exp2_fast((lse[i] - peak) * LOG2E), values[4] = {part[i].x, part[i].y, part[i].z, part[i].w};
      total += weight;
      UNROLL for (int c = 0; c < 4; c++) sum[c] = fmaf(weight, values[c], sum[c]);
    }
  }
  UNROLL for (float& element : sum) element *= total == 0 ? 0 : reciprocal(total);

  char* to = a.out.data + a.out.offset(row) + column * bytes_of(OUT_TYPE);
  if constexpr (OUT_TYPE == FLOAT32) {
    reinterpret_cast<float2*>(to)[0] = {sum[0], sum[1]}, reinterpret_cast<float2*>(to)[1] = {sum[2], sum[3]};
  } else {
    *reinterpret_cast<uint2*>(to) = {pack<OUT_TYPE>(sum[0], sum[1]), pack<OUT_TYPE>(sum[2], sum[3])};
  }
  if (a.lse != nullptr && column == 0) *a.lse_of(row) = fmaf(log2_fast(total), LN2, peak);
}

// Run by a block's consumers after the last of its `items`.
DEVICE void merge_parts(const Args& a, int items) {
  const u32 tiles = a.plan->merges * a.kv_heads, rank = threadIdx.x - 128;
  if (tiles == 0) return;
  meet(ALL_CONSUMERS, 128 * CONSUMERS);
  if (rank == 0) {
    const int all_items = a.items();
    __threadfence(), atomicAdd(&a.counters->items_done, items);
    while (load_acquire(&a.counters->items_done) < all_items) {}
  }
  meet(ALL_CONSUMERS, 128 * CONSUMERS);

  // Rows are outermost and warps are dealt across blocks, so the few real rows of short queries still spread wide.
  constexpr u32 TASKS_PER_ROW = VALUE_SIZE / 4;
  const u32 first = (rank / 32 * gridDim.x + blockIdx.x) * 32 + lane();
  ROLLED for (u32 task = first; task < TILE_ROWS * tiles * TASKS_PER_ROW; task += gridDim.x * 128 * CONSUMERS) {
    const u32 row = task / TASKS_PER_ROW / tiles, tile = task / TASKS_PER_ROW % tiles;
    merge_columns(a, a.plan->merge(tile / a.kv_heads), tile % a.kv_heads, row, task % TASKS_PER_ROW * 4);
  }
}
