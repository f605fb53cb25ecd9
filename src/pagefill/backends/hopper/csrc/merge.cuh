// Merges partial results, of split-KV and of shared prefixes, once every item is done. The blocks that finish last
// share the work, and the others make way for the next kernel. Parts are added in a fixed order, so a run repeats bit
// for bit.
#pragma once
#include "rehearsal.cuh"
#include "softmax.cuh"

// Called by each of `blocks` once it has no more use for the counters. The last readies them for the next launch.
DEVICE int count_block(bool wanted, const Args& a) { return atomic_increment_if(wanted, &a.counters().blocks_done); }
DEVICE void reset_if_last(bool wanted, const Args& a, int blocks_before, int blocks) {
  if (wanted && blocks_before == blocks - 1) a.counters() = {};
}

// Three counts of busy blocks in one word. A block may wait for the others only once all have started, since one that
// has not may need its SM. Those that finish before then are `early`.
struct Arrivals {
  static constexpr int STARTED = 1, FINISHED = 1 << 10, EARLY = 1 << 20;
  int word;

  DEVICE int started() const { return word & FINISHED - 1; }
  DEVICE int finished() const { return word / FINISHED & FINISHED - 1; }
  DEVICE int early() const { return word / EARLY; }
};

DEVICE bool is_first_consumer_thread() { return threadIdx.x == 128; }
DEVICE bool has_merges() { return !INVARIANT && uniform(header().partial_rows) > 0; }

DEVICE void note_start(const Args& a) {
  const Arrivals before{atomic_increment_if(thread() == 0, &a.counters().arrivals)};
  if (before.started() == a.busy_blocks() - 1 && before.finished() > 0)
    atomicAdd(&a.counters().arrivals, before.finished() * Arrivals::EARLY);
  __syncwarp();
}

// Which of the blocks that merge this one is. There are none if it is not one.
struct MergeShare {
  int index, blocks;
};

// From the plan alone. Fewer may turn up.
DEVICE int blocks_to_merge(const Args& a) {
  constexpr int ROWS_PER_BLOCK = ceil_div(16384, 4 * VALUE_SIZE);  // which it reads in about the time of a latency
  return min((header().partial_rows * a.kv_heads - 1) / ROWS_PER_BLOCK + 1, a.busy_blocks());
}

DEVICE MergeShare note_finish(const Args& a) {
  const int busy = a.busy_blocks(), wanted = blocks_to_merge(a);
  Arrivals arrivals{add_acquire_release(&a.counters().arrivals, Arrivals::FINISHED)};
  const int index = busy - 1 - arrivals.finished();
  if (arrivals.started() < busy || index >= wanted) return {};
  while (index > 0 && arrivals.finished() < busy) arrivals.word = load_acquire(&a.counters().arrivals);
  return {index, min(wanted, busy - arrivals.early())};
}

// What the merge needs of the plan. The wait empties L1, so before it the first merges are copied to the queries'
// stage, which is free by then.
struct Merges {
  static constexpr u32 COPIED = 128;
  u32 tiles, tile_rows, rows;
  const Merge* all;
  Merge* copies;
  const u32* sources;

  DEVICE explicit Merges(const Plan& plan)
      : tiles(header().merges), tile_rows(tiles * header().merge_rows),
        rows(tile_rows + header().row_merges * ROW_MERGE_ROWS), all(&plan.merge(0)),
        copies(&in_shared<Merge>(fresh(QueryRing().tile()))), sources(plan.sources()) {}

  DEVICE void copy_first(u32 number) const {
    if (number < min(tiles, COPIED)) copies[number] = all[number];
  }
};

// The rows that are merged: those of the split tiles, row by row, and then those of the row merges.
struct MergedRow {
  Merge merge;
  u32 offset;  // from the merge's first row
  bool of_tile;

  DEVICE MergedRow(const Merges& merges, u32 index) {
    of_tile = index < merges.tile_rows;
    const u32 later = index - merges.tile_rows;
    offset = of_tile ? index / merges.tiles : later % ROW_MERGE_ROWS;
    const u32 number = of_tile ? index - offset * merges.tiles : merges.tiles + later / ROW_MERGE_ROWS;
    merge = (of_tile && number < Merges::COPIED ? merges.copies : merges.all)[number];
  }
  DEVICE u32 partial_row(const Merges& merges, int part) const {
    const u32 number = merge.first_part + part;
    return load_if(!of_tile && part < merge.parts, merges.sources + number, number * TILE_ROWS) + offset;
  }
};

// A task is CHUNKS chunks of four columns of one row. Its parts are dealt to 2^`log_lanes` lanes, each of which has the
// loads of BATCH in flight together.
template <int CHUNKS>
struct Merger {
  static constexpr u32 BATCH = 4, TASKS_PER_ROW = ceil_div(VALUE_SIZE, 4 * CHUNKS);
  static DEVICE u32 column(u32 task, int chunk) { return (chunk * TASKS_PER_ROW + task % TASKS_PER_ROW) * 4; }
  static DEVICE bool inside(u32 task, int chunk) {
    return VALUE_SIZE % (4 * CHUNKS) == 0 || column(task, chunk) < VALUE_SIZE;
  }

  // O = sum(exp(lse_i) O_i) / sum(exp(lse_i)) over the parts i, as an online softmax.
  static DEVICE void run_task(const Args& a, const Merges& merges, u32 task, bool wanted, u32 log_lanes) {
    const bool is_rehearsal = rehearses(a);
    const u32 head = task / TASKS_PER_ROW % a.kv_heads, own_part = lane() >> (5 - log_lanes);
    const MergedRow merged(merges, task / TASKS_PER_ROW / a.kv_heads);
    const Row row(merged.merge, head, merged.offset);
    const u32 parts = wanted && row.real ? merged.merge.parts : 0;
    float row_max = NO_MAX, row_sum = 0, o[CHUNKS][4] = {};
    const auto move_max = [&](float new_max) {
      const float correction = exp2_fast((row_max - new_max) * LOG2E);
      row_max = new_max;
      row_sum *= correction;
      UNROLL for (auto& chunk : o) UNROLL for (float& element : chunk) element *= correction;
    };
    ROLLED for (u32 first = own_part; first < parts; first += BATCH << log_lanes) {
      float lse[BATCH], new_max = row_max;
      float4 partial[BATCH][CHUNKS] = {};
      u32 rows[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) rows[i] = merged.partial_row(merges, first + (i << log_lanes));
      UNROLL for (int i = 0; i < BATCH; i++) {
        const i64 index = a.partial_index(rows[i], head);
        const bool exists = first + (i << log_lanes) < parts;
        lse[i] = exists ? __ldcg(a.partial_lse + index) : minus_infinity();
        UNROLL for (int c = 0; c < CHUNKS; c++)
          if (exists && inside(task, c)) partial[i][c] = load_last_time(a.partial_out + index * VALUE_SIZE + column(task, c));
      }
      UNROLL for (int i = 0; i < BATCH; i++) new_max = fmaxf(new_max, lse[i]);
      move_max(new_max);
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float weight = exp2_fast((lse[i] - row_max) * LOG2E);
        row_sum += weight;
        UNROLL for (int c = 0; c < CHUNKS; c++) {
          const float values[4] = {partial[i][c].x, partial[i][c].y, partial[i][c].z, partial[i][c].w};
          UNROLL for (int j = 0; j < 4; j++) o[c][j] = fmaf(weight, values[j], o[c][j]);
        }
      }
    }
    ROLLED for (u32 other = 32 >> log_lanes; other < 32; other *= 2) {
      move_max(fmaxf(row_max, __shfl_xor_sync(ALL_LANES, row_max, other)));
      row_sum += __shfl_xor_sync(ALL_LANES, row_sum, other);
      UNROLL for (auto& chunk : o) UNROLL for (float& element : chunk) element += __shfl_xor_sync(ALL_LANES, element, other);
    }
    if (own_part >= min(parts, 1) || is_rehearsal) return;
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

  // Warps are dealt across blocks, so that few rows still spread wide.
  static DEVICE void run(const Args& a, const Merges& merges, u32 rows, MergeShare share, u32 log_lanes) {
    const u32 tasks = rows * TASKS_PER_ROW, of_warp = 32 >> log_lanes;
    u32 first = (consumer_warp() * share.blocks + share.index) * of_warp;
    ROLLED for (; first < tasks; first += share.blocks * 4 * CONSUMERS * of_warp) {
      const u32 task = first + (lane() & of_warp - 1);
      run_task(a, merges, min(task, tasks - 1), task < tasks, log_lanes);
    }
  }
};

// Run by a block's consumers after its last item. Each turn of a task waits for memory, so tasks are sized for the
// fewest turns: few rows have many parts, which are dealt to lanes, and many rows take more columns at a time.
DEVICE void merge_parts(const Args& a) {
  const Merges merges(a.plan());
  const u32 rows = merges.rows * a.kv_heads, chunks = rows * (VALUE_SIZE / 4);
  const u32 threads = blocks_to_merge(a) * 128 * CONSUMERS;
  const u32 log_lanes = (chunks <= threads / 2) + (chunks <= threads / 4) + (chunks <= threads / 8);
  constexpr bool HAS_ROOM_FOR_EIGHT = CONSUMER_REGISTERS >= 208;
  const bool in_pairs = chunks <= 2 * threads && header().partial_rows > merges.rows * Merger<4>::BATCH;
  barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);
  merges.copy_first(threadIdx.x - 256);
  const bool is_rehearsal = rehearses(a);  // its share is as one of so many blocks that it has a single turn
  if (is_first_consumer_thread())
    in_shared<MergeShare>(shared_base() + MERGE_SHARE) = is_rehearsal ? MergeShare{0, 1 << 16} : note_finish(a);
  barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS);
  const MergeShare share = in_shared<MergeShare>(shared_base() + MERGE_SHARE);
  if (share.blocks == 0) return;

  const bool counts = !is_rehearsal && threadIdx.x == 128 * CONSUMERS + 127;  // whose warp is the last to get a task
  const int blocks_before = count_block(counts, a);
  if (chunks <= threads) Merger<1>::run(a, merges, rows, share, log_lanes);
  else if (chunks <= 4 * threads || !HAS_ROOM_FOR_EIGHT) Merger<4>::run(a, merges, rows, share, in_pairs);
  else Merger<8>::run(a, merges, rows, share, 0);
  reset_if_last(counts, a, blocks_before, share.blocks);
}
