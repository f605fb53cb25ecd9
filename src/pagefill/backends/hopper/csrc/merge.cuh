// The reduction of split-KV, once every item is done. All blocks share the work, and splits are added in key order,
// so a run repeats bit for bit.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

// Every block calls this once it has no more use for the counters. The last makes them ready for the next launch.
DEVICE int count_block(bool wanted, const Args& a) { return atomic_increment_if(wanted, &a.counters().blocks_done); }
DEVICE void reset_if_last(bool wanted, const Args& a, int blocks_before) {
  if (wanted && blocks_before == gridDim.x - 1) a.counters() = {};
}

// A task is CHUNKS chunks of four columns of one row. The loads of BATCH splits are in flight together.
template <int CHUNKS, int BATCH>
struct Merger {
  static constexpr u32 TASKS_PER_ROW = ceil_div(VALUE_SIZE, 4 * CHUNKS);
  static DEVICE u32 column(u32 task, int chunk) { return (chunk * TASKS_PER_ROW + task % TASKS_PER_ROW) * 4; }
  static DEVICE bool inside(u32 task, int chunk) {
    return VALUE_SIZE % (4 * CHUNKS) == 0 || column(task, chunk) < VALUE_SIZE;
  }

  // O = sum(exp(lse_i) O_i) / sum(exp(lse_i)) over the splits i, as an online softmax.
  static DEVICE void run_task(const Args& a, const Merge& merge, int head, int row_in_tile, u32 task) {
    const Row row(merge, head, row_in_tile);
    if (!row.real) return;
    float row_max = NO_MAX, row_sum = 0, o[CHUNKS][4] = {};
    ROLLED for (int first = 0; first < merge.parts; first += BATCH) {
      float lse[BATCH], new_max = row_max;
      float4 partial[BATCH][CHUNKS] = {};
      UNROLL for (int i = 0; i < BATCH; i++) {
        const i64 index = a.partial_row(merge.first_part + first + i, head, row_in_tile);
        const bool exists = first + i < merge.parts;
        lse[i] = exists ? __ldcg(a.partial_lse + index) : minus_infinity();
        UNROLL for (int c = 0; c < CHUNKS; c++)
          if (exists && inside(task, c))
            partial[i][c] = __ldcg(reinterpret_cast<const float4*>(a.partial_out + index * VALUE_SIZE + column(task, c)));
      }
      UNROLL for (int i = 0; i < BATCH; i++) new_max = fmaxf(new_max, lse[i]);
      const float correction = exp2_fast((row_max - new_max) * LOG2E);
      row_max = new_max;
      row_sum *= correction;
      UNROLL for (auto& chunk : o) UNROLL for (float& element : chunk) element *= correction;
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float weight = exp2_fast((lse[i] - row_max) * LOG2E);
        row_sum += weight;
        UNROLL for (int c = 0; c < CHUNKS; c++) {
          const float values[4] = {partial[i][c].x, partial[i][c].y, partial[i][c].z, partial[i][c].w};
          UNROLL for (int j = 0; j < 4; j++) o[c][j] = fmaf(weight, values[j], o[c][j]);
        }
      }
    }
    const float norm = row_sum == 0 ? 0 : reciprocal(row_sum);
    UNROLL for (int c = 0; c < CHUNKS; c++)
      if (inside(task, c)) store_four(a.out.data + offset_of(a.out, row) + column(task, c) * bytes_of(OUT_TYPE), o[c], norm);
    if (a.lse != nullptr && column(task, 0) == 0) *a.lse_of(row) = fmaf(log2_fast(row_sum), LN2, row_max);
  }

  static DEVICE void store_four(char* to, const float (&o)[4], float norm) {
    if constexpr (OUT_TYPE == FLOAT32) {
      reinterpret_cast<float2*>(to)[0] = {o[0] * norm, o[1] * norm};
      reinterpret_cast<float2*>(to)[1] = {o[2] * norm, o[3] * norm};
    } else {
      *reinterpret_cast<uint2*>(to) = {pack<OUT_TYPE>(o[0] * norm, o[1] * norm), pack<OUT_TYPE>(o[2] * norm, o[3] * norm)};
    }
  }

  // Warps are dealt across blocks, so that few rows still spread wide. A thread finds its first task before it waits.
  static DEVICE void run(const Args& a, u32 tiles, u32 rows, int items) {
    const u32 rank = threadIdx.x - 128;
    const auto merge_of = [&](u32 task) { return a.plan().merge(task / TASKS_PER_ROW % tiles / a.kv_heads); };
    u32 task = (rank / 32 * gridDim.x + blockIdx.x) * 32 + lane();
    Merge merge = merge_of(task);
    const int all_items = a.items();

    barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);
    if (rank == 0) {
      add_release(&a.counters().items_done, items);
      while (load_acquire(&a.counters().items_done) < all_items) {}
    }
    barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);
    const int blocks_before = count_block(rank == 0, a);

    ROLLED while (task < rows * tiles * TASKS_PER_ROW) {
      run_task(a, merge, task / TASKS_PER_ROW % tiles % a.kv_heads, task / TASKS_PER_ROW / tiles, task);
      task += gridDim.x * 128 * CONSUMERS;
      merge = merge_of(task);
    }
    reset_if_last(rank == 0, a, blocks_before);
  }
};

DEVICE bool has_merges(const Args& a) { return !INVARIANT && __ldg(&a.plan().merges) > 0; }

// Run by a block's consumers after the last of its `items`. Few rows have many splits, and many rows few.
DEVICE void merge_splits(const Args& a, int items) {
  const u32 tiles = __ldg(&a.plan().merges) * a.kv_heads, rows = __ldg(&a.plan().merge_rows);
  if (rows * tiles * (VALUE_SIZE / 4) <= gridDim.x * 128 * CONSUMERS) Merger<1, 16>::run(a, tiles, rows, items);
  else Merger<4, 4>::run(a, tiles, rows, items);
}
