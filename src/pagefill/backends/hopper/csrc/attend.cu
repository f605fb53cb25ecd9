// Attention over a paged KV cache, for sm_90a: a persistent, warp-specialised kernel with one block on each SM.
// A producer warpgroup takes work items from the plan's queue and loads their tiles, and consumer warpgroups run
// a main loop over them. docs/hopper.md draws the pipeline.
#include "mainloop_16bit.cuh"
#include "mainloop_few_heads.cuh"
#include "mainloop_few_rows.cuh"
#include "mainloop_fp8.cuh"
#include "mainloop_wide.cuh"
#include "merge.cuh"
#include "prefetch.cuh"
#include "producer.cuh"
#include "rehearsal.cuh"

using Mainloop =
    Choose<FP8_LOOP, MainloopFp8, Choose<FEW_HEADS_LOOP, MainloopFewHeads, Choose<WIDE_LOOP, MainloopWide, Mainloop16Bit>>>;

// One consumer loads the queries, while the producer loads K.
DEVICE void start_first_item(const Args& a, ConsumerId id) {
  if (QueryRing queries; id.index == 0) {
    prefetch_queries(a, item_slot(0));
    load_queries<true>(a, item_slot(0), queries);
  }
  if (BOX && id.index == 1) prefetch_tiles(a, item_slot(0));
  wait_for_previous_kernel();
  if (id.index == 1 && has_merges()) note_start(a);
}

DEVICE void consume(const Args& a, ConsumerId id) {
  Mainloop mainloop(a, id);
  TileIterator iter = mainloop.next_item();
  while (!iter.done()) {
    if (mainloop.has_rows()) {
      mainloop.run(iter);
    } else {
      if (mainloop.has_few_rows()) MainloopFewRows(mainloop).run(iter);
      else mainloop.skip_item(iter);
      iter = mainloop.next_item();
    }
  }
}

struct Start { bool is_real, has_item; };

template <int ROLE>
DEVICE Start meet(const Args& a) {
  block_barrier<ROLE>();
  return {!is_idle(a), !REHEARSES || uniform(item_slot(0).steps) > 0};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Args a) {
  if (BOX && threadIdx.x == 32) {
    prefetch_tensor_map(a.k_map);
    prefetch_tensor_map(a.v_map);
  }
  // The kernel before may still be running. Unless it may be the planner, the plan and the table can be read already.
  if (!a.plan_is_ready) wait_for_previous_kernel();
  allow_next_kernel();
  if (uniform(threadIdx.x / 32) == 0) {
    copy_header(a);
    load_item(a, 0, first_item(a));
    __syncwarp();
    if (rehearses(a)) invent_item();
  }
  init_shared();

  // The warps meet in their roles, so that they fetch that code while the first one reads the plan.
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    const auto [is_real, has_item] = meet<0>(a);
    if (!is_real && !REHEARSES) return;
    shrink_registers<PRODUCER_REGISTERS>();
    if (!is_real) return has_item ? pretend_to_load() : void();
    produce(a);
    const bool counts = !has_merges() && threadIdx.x == 0;
    reset_if_last(counts, a, count_block(counts, a), a.busy_blocks());
  } else if (WIDENS && warpgroup == WARPGROUPS - 1) {
    const auto [is_real, has_item] = meet<1>(a);
    if (!is_real && !REHEARSES) return;
    shrink_registers<WIDENS ? WIDENER_REGISTERS : 24>();
    if (is_real) widen_tiles();
  } else {
    const auto [is_real, has_item] = meet<2>(a);
    if (!is_real && !REHEARSES) return;
    if (is_real) start_first_item(a, ConsumerId{warpgroup - 1});
    grow_registers<CONSUMER_REGISTERS>();
    if (has_item) consume(a, ConsumerId{warpgroup - 1});
    if (has_merges()) merge_parts(a);
  }
}
